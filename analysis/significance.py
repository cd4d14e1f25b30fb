"""Paired contrasts between the conditions of a study, with Holm's correction."""

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.stats.multitest import multipletests

ALPHA = 0.05
EXACT_SEEDS = 18  # With more, the sign-flip test samples as many of the sign patterns as 18 seeds have.
COLUMNS = [
    *("dataset", "metric", "family", "treatment", "control", "seeds", "difference", "low", "high"),
    *("effect_size", "p_value", "p_holm", "note"),
]


class Contrast(NamedTuple):
    treatment: str
    control: str
    family: str


def holm(p_values: Sequence[float] | pd.Series) -> np.ndarray:
    """A NaN is a test that could not be made. It stays NaN, and still counts toward the family's size."""
    is_untested = np.isnan(np.asarray(p_values, float))
    if not len(p_values):
        return np.empty(0)
    # statsmodels collects garbage on every call, which takes a third of a second once torch is imported.
    gc.freeze()
    try:
        corrected = multipletests(np.where(is_untested, 1, p_values), method="holm")[1]
    finally:
        gc.unfreeze()
    return np.where(is_untested, np.nan, corrected)


def paired_test(differences: np.ndarray, test: str) -> dict[str, float]:
    """The mean paired difference, its 95% t interval, Cohen's dz and a two-sided p-value."""
    count = len(differences)
    if count < 2:
        return {"difference": differences.mean() if count else np.nan}
    mean = differences.mean()
    deviation = differences.std(ddof=1)
    margin = stats.t.ppf(1 - ALPHA / 2, count - 1) * deviation / np.sqrt(count)
    if not differences.any():
        p_value = 1.0
    elif test == "t":
        p_value = stats.ttest_1samp(differences, 0).pvalue if deviation else 0.0
    else:
        # Sums that are equal but for rounding must tie, so every other sign pattern gets a little slack.
        slack = 1e-9 * np.abs(differences).max()
        p_value = stats.permutation_test(
            (differences,),
            lambda signed, axis: np.abs(signed.sum(axis)) + slack * (signed != differences).any(axis),
            permutation_type="samples",
            n_resamples=2**EXACT_SEEDS,
            alternative="greater",
            rng=0,
        ).pvalue
    effect = mean / deviation if deviation else np.nan
    return {"difference": mean, "low": mean - margin, "high": mean + margin, "effect_size": effect, "p_value": p_value}


def contrast_table(runs: pd.DataFrame, planned: Sequence[Contrast], metrics: Sequence[str], test: str) -> pd.DataFrame:
    """Each planned contrast on each data set and metric. Holm corrects within a data set, a metric and a family."""
    rows: list[dict[str, Any]] = []
    for dataset, group in runs.groupby("dataset", sort=False):
        for metric in metrics:
            scores = group.pivot(index="seed", columns="condition", values=metric).astype(float)
            for contrast in planned:
                pairs = (scores[contrast.treatment] - scores[contrast.control]).dropna().to_numpy()
                lost = len(scores) - len(pairs)
                note = f"{lost} of {len(scores)} seeds lack a run. " if lost else ""
                head = {"dataset": dataset, "metric": metric, **contrast._asdict(), "seeds": len(pairs), "note": note}
                rows.append(head | paired_test(pairs, test))
    table = pd.DataFrame(rows, columns=COLUMNS)
    for _, family in table.groupby(["dataset", "metric", "family"]):
        table.loc[family.index, "p_holm"] = holm(family.p_value)
        hopeless = (family.seeds < 2) | ((test != "t") & (len(family) * 2.0 ** (1 - family.seeds) > ALPHA))
        table.loc[family.index[hopeless], "note"] += "Too few seeds to reach significance."
    return table.assign(note=[note.strip() for note in table.note])
