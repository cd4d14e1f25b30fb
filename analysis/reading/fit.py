"""How well models' surprisals predict human reading times."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...common.allocator import reusing_memory
from ...common.messages import log, progress
from ...common.options import takes_keywords
from ...common.variants import Variant, as_variants, refuse_repeats
from ...errors import InputError, option
from ...tabular.reader import Source
from ...tabular.writer import with_columns
from ..options import LANGUAGE_MODEL_OPTIONS, ReadingTimeOptions
from ..significance import holm
from .data import ReadingData
from .figure import save_fit_figure
from .predictors import Predictors
from .regression import Regression, clustered_mean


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


@dataclass
class ReadingFit:
    """
    Attributes:
        results: for each model and time column, ΔLL per word with its interval, the slopes in ms per bit, and
            how the model was scored.
        comparisons: the paired test of ΔLL between each two models.
        exclusions: how many rows each exclusion removed.
        predictors: the input's rows with every predictor at every lag.
        variants: the models, by their names in `results`.
    """

    results: pd.DataFrame
    comparisons: pd.DataFrame
    exclusions: pd.DataFrame
    predictors: pd.DataFrame
    variants: dict[str, Variant]

    def save_figure(self, path: str | Path) -> None:
        """Plot ΔLL, against the setting that the models sweep if there is one. The file is a PNG, PDF or SVG."""
        save_fit_figure(self.results, self.variants, path)


@takes_keywords(ReadingTimeOptions)
def reading_times(
    models: str | Path | Variant | Sequence[str | Path | Variant] | Mapping[str, Any],
    data: Source,
    *,
    options: ReadingTimeOptions,
) -> ReadingFit:
    """Compare language models on a table of reading times, with word means or with a row a participant and word.

    `models` are names with any settings, `Variant`s, or a mapping from labels to those or to loaded models.
    """
    variants = as_variants(models)
    _check_models(variants, options)
    reading = ReadingData(data, options, needs_context=bool(variants))
    predictors = Predictors(reading)
    methods = _score(reading, variants) if variants else {}
    predictors.add_surprisals()

    results = []
    comparisons = []
    exclusions = []
    included = {}
    for column, times in reading.times.items():
        kept = np.ones(len(times), bool)
        for reason, drops in predictors.exclusions(times):
            rows = int((kept & drops).sum())
            exclusions.append({"time_column": column, "reason": reason, "rows": rows})
            if rows:
                log.info("Excluded from %s, %s: %s rows.", column, reason, f"{rows:,}")
            kept &= ~drops
        included[f"included_{column}"] = kept
        contest = _Contest(predictors, column, kept)
        results += [contest.result(name) | methods.get(name, {}) for name in reading.surprisals]
        comparisons += contest.comparisons()

    rows_with_times = reading.table.typed(reading.frame).assign(**reading.times)
    return ReadingFit(
        results=pd.DataFrame(results),
        comparisons=pd.DataFrame(comparisons, columns=Comparison._fields),
        exclusions=pd.DataFrame(exclusions),
        predictors=with_columns(rows_with_times, {**predictors.all(), **included}),
        variants={variant.name: variant for variant in variants},
    )


def _check_models(variants: list[Variant], options: ReadingTimeOptions) -> None:
    names = [*options.surprisal_column, *(variant.name for variant in variants)]
    if not names:
        raise InputError(f"Name a model, or a column of ready surprisals with {option('surprisal_column')}.")
    refuse_repeats(names)
    if not variants:
        options.refuse([*LANGUAGE_MODEL_OPTIONS, "word_separator", "revision", "device", "dtype"], "without a model")


@reusing_memory()
def _score(reading: ReadingData, variants: list[Variant]) -> dict[str, dict[str, Any]]:
    """Add each model's surprisals to the reading data, and return how each was scored."""
    from ..lm.models import say_method, scorers  # Ready surprisals need no torch.

    options = reading.options
    bits = {}
    methods = {}
    with progress(sum(map(len, reading.texts)) * len(variants), "word") as bar:
        for variant, scorer in scorers(variants, None, options):
            bar.clear()
            say_method(scorer, scorer.method())
            scores = zip(scorer.score(reading.texts, options.word_separator, bar), reading.texts, strict=True)
            bits[variant.name] = [text.word_bits(len(words), options.boundary_correction) for text, words in scores]
            parameters = {key: value for key, value in variant.memory_settings().items() if key != "memory"}
            methods[variant.name] = scorer.method() | parameters
            del scorer, scores  # or two models would be in memory at once
    for variant in variants:
        reading.add_surprisal(variant.name, np.concatenate(bits[variant.name]))
    return methods


class _Contest:
    """Every model's regression on one time column, all on the same rows and folds."""

    def __init__(self, predictors: Predictors, column: str, kept: np.ndarray) -> None:
        reading = predictors.reading
        options = reading.options
        self.column = column
        self.lags = reading.lags + 1  # counting lag 0
        times = reading.times[column][kept]
        words = reading.word_of_row[kept]
        baseline = predictors.baseline.to_numpy(float)[kept]
        distinct_words = len(set(words))
        if distinct_words < 2 * (baseline.shape[1] + self.lags + 1) or times.min() == times.max():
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
        folds = (np.random.default_rng(options.seed).permutation(unit_count) % options.folds)[self.units]

        participants = _counted_from_0(reading.participants[kept])
        outcome = np.log(times) if reading.log_times else times
        self.to_ms = times.mean() if reading.log_times else 1.0  # A slope on log times is taken at the mean time.
        base_likelihood = Regression(baseline, outcome, participants).held_out_likelihood(folds)
        self.gains = {}  # in log-likelihood, for each row
        self.slopes = {}
        for name, surprisals in predictors.surprisals.items():
            regression = Regression(np.hstack([baseline, surprisals.to_numpy(float)[kept]]), outcome, participants)
            self.gains[name] = regression.held_out_likelihood(folds) - base_likelihood
            self.slopes[name] = regression.slopes(self.lags, self.units)

    def result(self, name: str) -> dict[str, Any]:
        gain = clustered_mean(self.gains[name], self.units)
        slopes, error_of_sum = self.slopes[name]
        return {
            "model": name,
            "time_column": self.column,
            "rows": len(self.units),
            "delta_ll": gain.mean,
            "delta_ll_low": gain.low,
            "delta_ll_high": gain.high,
            "p_value": gain.p_greater,
            "slope_sum": slopes.sum() * self.to_ms,
            "slope_sum_se": error_of_sum * self.to_ms,
            **{f"slope_lag{lag}": slope * self.to_ms for lag, slope in enumerate(slopes)},
        }

    def comparisons(self) -> list[Comparison]:
        pairs = list(combinations(self.gains, 2))
        tests = [clustered_mean(self.gains[model] - self.gains[against], self.units) for model, against in pairs]
        corrected = holm([test.p_two_sided for test in tests])
        return [
            Comparison(self.column, model, against, test.mean, test.low, test.high, test.p_two_sided, p_holm)
            for (model, against), test, p_holm in zip(pairs, tests, corrected, strict=True)
        ]


def _counted_from_0(values: np.ndarray | pd.Series) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]
