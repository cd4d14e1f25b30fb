"""Regressions of reading times: held-out likelihood, slopes, and tests whose unit is the word or the text."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats
from statsmodels.regression.linear_model import OLS
from statsmodels.regression.mixed_linear_model import MixedLM


class Estimate(NamedTuple):
    mean: float
    low: float  # of the 95% interval
    high: float
    p_two_sided: float


class CrossValidation(NamedTuple):
    """Gaussian log-likelihoods under the fits that each leave out one fold."""

    held_out: np.ndarray  # of each row, under the fit without its fold, given the fitted intercepts
    training: np.ndarray  # for each fold, of the rows that the fit has seen, up to a constant


def clustered_mean(values: np.ndarray, units: np.ndarray, variance_factor: float = 1) -> Estimate:
    """The mean over rows, with the error that comes from the units. With a row a unit this is the t test."""
    mean = values.mean()
    count = units.max() + 1
    error = np.sqrt((np.bincount(units, values - mean) ** 2).sum() * variance_factor * count / (count - 1)) / len(
        values
    )
    t = mean / error if error else 0.0
    margin = error * stats.t.ppf(0.975, count - 1)
    return Estimate(mean, mean - margin, mean + margin, 2 * stats.t.sf(abs(t), count - 1))


class Regression:
    """Least squares, with a random intercept for each participant if there are several.

    Args:
        ratio: the intercepts' variance over the residual variance, if it need not be estimated.
    """

    def __init__(
        self, predictors: np.ndarray, times: np.ndarray, participants: np.ndarray, ratio: float | None = None
    ) -> None:
        spread = predictors.std(0)
        self.varies = spread > 1e-12
        self.scales = spread[self.varies]
        standard = (predictors - predictors.mean(0))[:, self.varies] / self.scales
        self.data = np.column_stack([np.ones(len(times)), standard, times - times.mean()])  # [X, y]
        self.participants = participants
        self.members = sparse.csc_array((np.ones(len(times)), (participants, np.arange(len(times)))))
        if ratio is None:
            ratio = self._variance_ratio() if participants.max() > 0 else 0.0
        self.ratio = ratio

    def _variance_ratio(self) -> float:
        """It only sets the intercepts' shrinkage, so all folds share it."""
        x = self.data[:, :-1]
        y = self.data[:, -1]
        weights, basis = np.linalg.eigh(x.T @ x)
        independent = x @ basis[:, weights > 1e-9 * weights.max()]  # predictors may be collinear
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # statsmodels warns of any variance below 0.01, which log times often have
            model = MixedLM(y / y.std(), independent, self.participants)
            return float(np.asarray(model.fit(reml=False, method="powell").cov_re_unscaled)[0, 0])

    def cross_validate(self, folds: np.ndarray) -> CrossValidation:
        """A fit needs only sums of products, so each fold's are those of all rows minus those of its own."""
        gram = self.data.T @ self.data
        sums = self.members @ self.data
        likelihood = np.empty(len(folds))
        training = np.empty(folds.max() + 1)
        for fold in range(folds.max() + 1):
            rows = np.flatnonzero(folds == fold)
            test = self.data[rows]
            totals = sums - self.members[:, rows] @ test  # of each participant; column 0 counts their rows
            shrinkage = self.ratio / (1 + self.ratio * totals[:, 0])
            products = gram - test.T @ test - totals.T @ (shrinkage[:, None] * totals)  # [X, y]ᵀ V⁻¹ [X, y]
            slopes = np.linalg.lstsq(products[:-1, :-1], products[:-1, -1], rcond=1e-10)[0]
            residual = np.append(-slopes, 1)  # [X, y] times this is y − Xβ
            variance = residual @ products @ residual / totals[:, 0].sum()
            errors = test @ residual - (shrinkage * (totals @ residual))[self.participants[rows]]
            likelihood[rows] = -(errors**2 / variance + np.log(2 * np.pi * variance)) / 2
            training[fold] = -(totals[:, 0].sum() * np.log(variance) + np.log1p(self.ratio * totals[:, 0]).sum()) / 2
        return CrossValidation(likelihood, training)

    def slopes(self, count: int, units: np.ndarray) -> tuple[np.ndarray, float]:
        """The slopes of the last `count` predictors on all rows, and the standard error of their sum."""
        if not self.varies[-count:].all():
            return np.full(count, np.nan), np.nan
        sums = self.members @ self.data
        # Taking this much of each participant's sums from their rows leaves independent errors.
        pull = (1 - (1 + self.ratio * sums[:, :1]) ** -0.5) / sums[:, :1]
        whitened = self.data - (pull * sums)[self.participants]
        fit = OLS(whitened[:, -1], whitened[:, :-1]).fit(cov_type="cluster", cov_kwds={"groups": units})
        weights = 1 / self.scales[-count:]
        return fit.params[-count:] * weights, float(np.sqrt(weights @ fit.cov_params()[-count:, -count:] @ weights))
