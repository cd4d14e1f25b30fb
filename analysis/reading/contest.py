"""Every model's regression on one time column, on the same rows and folds, and the tests between them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...errors import InputError, option
from ..jackknife import jackknife_error
from ..significance import holm
from .predictors import Predictors
from .regression import CrossValidation, Regression, clustered_mean

# Each fold helps to choose the model of the others, so the folds' differences are correlated. Among equally good models
# that about doubles the variance, and the plain test is significant in one simulation of six.
CHOICE_VARIANCE = 2


class Comparison(NamedTuple):
    """ΔLL(model) − ΔLL(against), with its 95% interval and its two-sided test."""

    time_column: str
    model: str
    against: str
    difference: float
    low: float
    high: float
    p_value: float
    p_holm: float


class Contest:
    """
    Args:
        kept: whether each row of the table is fitted.
    """

    def __init__(self, predictors: Predictors, column: str, kept: np.ndarray) -> None:
        reading = predictors.reading
        options = reading.options
        self.predictors = predictors
        self.column = column
        self.kept = kept
        self.lags = reading.lags + 1  # counting lag 0
        times = reading.times[column][kept]
        words = reading.word_of_row[kept]
        self.baseline = predictors.baseline.to_numpy(float)[kept]
        distinct_words = len(set(words))
        if distinct_words < 2 * (self.baseline.shape[1] + self.lags + 1) or times.min() == times.max():
            raise InputError(
                f"The {distinct_words} words left after the exclusions are too few, or their times are all the same."
            )

        # The unit of the folds and of the tests: all the rows of a word, or of a text.
        self.units = _counted_from_0(reading.words.text[words] if options.fold_by == "text" else words)
        unit_count = self.units.max() + 1
        if unit_count < options.folds:
            raise InputError(
                f"{options.folds} folds need as many {options.fold_by}s, and there are {unit_count}. "
                f"Lower {option('folds')}."
            )
        self.folds = (np.random.default_rng(options.seed).permutation(unit_count) % options.folds)[self.units]

        self.participants = _counted_from_0(reading.participants[kept])
        self.outcome = np.log(times) if reading.log_times else times
        self.to_ms = times.mean() if reading.log_times else 1.0  # A slope on log times is taken at the mean time.
        self.base = Regression(self.baseline, self.outcome, self.participants).cross_validate(self.folds)
        self.fits: dict[str, CrossValidation] = {}
        self.results = {name: self._fit(name) for name in predictors.surprisals}

    def _regression(self, surprisals: pd.DataFrame, ratio: float | None = None) -> Regression:
        predictors = np.hstack([self.baseline, surprisals.to_numpy(float)[self.kept]])
        return Regression(predictors, self.outcome, self.participants, ratio)

    def _fit(self, name: str) -> dict[str, Any]:
        regression = self._regression(self.predictors.surprisals[name])
        self.fits[name] = regression.cross_validate(self.folds)
        slopes, error_of_sum = regression.slopes(self.lags, self.units)
        result = {"model": name, **self._gain(self.fits[name].held_out)}
        if self.predictors.reading.replicates:
            result["delta_ll_mc_se"] = self._monte_carlo_error(name, regression.ratio)
        return result | {
            "slope_sum": slopes.sum() * self.to_ms,
            "slope_sum_se": error_of_sum * self.to_ms,
            **{f"slope_lag{lag}": slope * self.to_ms for lag, slope in enumerate(slopes)},
        }

    def _gain(self, held_out: np.ndarray) -> dict[str, Any]:
        """A regression contains the baseline, so a loss is only the cost of fitting more slopes and shows no effect."""
        gain = clustered_mean(held_out - self.base.held_out, self.units)
        return {
            "time_column": self.column,
            "rows": len(self.units),
            "delta_ll": gain.mean,
            "delta_ll_low": gain.low,
            "delta_ll_high": gain.high,
            "p_value": gain.p_two_sided if gain.mean > 0 else 1.0,
        }

    def _monte_carlo_error(self, name: str, ratio: float) -> float:
        """How much ΔLL would vary with other noise, on these rows and folds."""
        likelihoods = [
            self._regression(surprisals, ratio).cross_validate(self.folds).held_out.mean()
            for surprisals in self.predictors.replicates(name)
        ]
        return float(jackknife_error(np.array(likelihoods))) if likelihoods else np.nan

    def comparisons(self, reference: str | None) -> list[Comparison]:
        """Each model against the reference, or without one against each other."""
        pairs = list(combinations(self.fits, 2))
        if reference is not None:
            pairs = [(name, reference) for name in self.fits if name != reference]
        tests = [
            clustered_mean(self.fits[model].held_out - self.fits[against].held_out, self.units)
            for model, against in pairs
        ]
        corrected = holm([test.p_two_sided for test in tests])
        return [
            Comparison(self.column, model, against, test.mean, test.low, test.high, test.p_two_sided, p_holm)
            for (model, against), test, p_holm in zip(pairs, tests, corrected, strict=True)
        ]

    def selections(self, sweeps: Mapping[str, Sequence[str]], reference: str | None) -> list[dict[str, Any]]:
        """For each set of models, the gain when each fold is predicted by the one that fits the other folds best."""
        rows = []
        for among, names in sweeps.items():
            best = np.argmax([self.fits[name].training for name in names], axis=0)  # for each fold
            held_out = np.empty(len(self.folds))
            for fold, index in enumerate(best):
                held_out[self.folds == fold] = self.fits[names[index]].held_out[self.folds == fold]
            chosen = "; ".join(f"{names[index]} ({folds})" for index, folds in Counter(best).most_common())
            row = {"among": among, "models": len(names), "chosen": chosen, **self._gain(held_out)}
            if reference is not None:
                test = clustered_mean(held_out - self.fits[reference].held_out, self.units, CHOICE_VARIANCE)
                row |= {"against": reference, "difference": test.mean}
                row |= {"difference_low": test.low, "difference_high": test.high, "difference_p": test.p_two_sided}
            rows.append(row)
        if reference is not None:
            for row, p_holm in zip(rows, holm([row["difference_p"] for row in rows]), strict=True):
                row["difference_p_holm"] = p_holm
        return rows


def _counted_from_0(values: np.ndarray | pd.Series) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]
