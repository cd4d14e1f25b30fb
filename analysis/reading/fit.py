"""How well models' surprisals predict human reading times."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...common.messages import log
from ...errors import InputError
from ...tabular.reader import Source
from ...tabular.writer import with_columns
from ..options import LANGUAGE_MODEL_OPTIONS, ReadingTimeOptions
from ..significance import holm
from .data import ReadingData
from .regression import Regression, clustered_mean

_COMPARISON_COLUMNS = ["time_column", "model", "against", "difference", "low", "high", "p_value", "p_holm"]


@dataclass
class ReadingFit:
    """
    Attributes:
        results: for each model and time column, ΔLL per word with its interval, the slopes in ms per bit, and
            how the model was scored.
        comparisons: the paired test of ΔLL between each two models.
        exclusions: how many rows each exclusion removed.
        predictors: the input's rows with every predictor at every lag.
    """

    results: pd.DataFrame
    comparisons: pd.DataFrame
    exclusions: pd.DataFrame
    predictors: pd.DataFrame


def reading_times(
    models: str | Path | Sequence[str | Path] | Mapping[str, Any], data: Source, **options: Any
) -> ReadingFit:
    """Compare language models on a table of reading times, with word means or with a row a participant and word.

    `models` are names, or a mapping from labels to names or loaded models. The keywords are the fields of
    `ReadingTimeOptions`.
    """
    settings = ReadingTimeOptions.parse(options)
    models = [models] if isinstance(models, str | Path) else models
    named = list(models.items()) if isinstance(models, Mapping) else [(str(model), model) for model in models]
    if not named and not settings.surprisal_column:
        raise InputError("Name a model, or a column of ready surprisals with --surprisal-column.")
    if not named:
        settings.refuse([*LANGUAGE_MODEL_OPTIONS, "word_separator", "revision", "device", "dtype"], "without a model")
    names = [*settings.surprisal_column, *(name for name, _ in named)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{twice[0]} is given twice.")
    reading = ReadingData(data, settings, needs_context=bool(named))
    methods = _add_surprisals(reading, dict(named)) if named else {}

    baseline = reading.baseline()
    surprisals = {name: reading.lagged(f"surprisal_{name}") for name in reading.surprisals}
    predictors = pd.concat([baseline, *surprisals.values()], axis=1)
    results, comparisons, exclusions, included = [], [], [], {}
    for column, times in reading.times.items():
        kept = np.ones(len(times), bool)
        for reason, dropped in reading.exclusions(times, predictors):
            exclusions.append({"time_column": column, "reason": reason, "rows": int((kept & dropped).sum())})
            log.info("Excluded from %s, %s: %s rows.", column, reason, f"{exclusions[-1]['rows']:,}")
            kept &= ~dropped
        fits, tests = _fit(reading, times[kept], kept, baseline, surprisals)
        for fit in fits:
            name = fit.pop("model")
            results.append({"model": name, "time_column": column, **fit, **methods.get(name, {})})
        comparisons += [[column, *test] for test in tests]
        included[f"included_{column}"] = kept
    table = with_columns(reading.table.typed(reading.frame).assign(**reading.times), {**predictors, **included})
    return ReadingFit(
        pd.DataFrame(results), pd.DataFrame(comparisons, columns=_COMPARISON_COLUMNS), pd.DataFrame(exclusions), table
    )


def _add_surprisals(reading: ReadingData, models: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Score the texts with each model, and return how that was done."""
    from ..lm.surprisal_tables import load_scorer, with_one_window  # ready surprisals need no torch

    options, methods = with_one_window(models.values(), reading.options), {}
    for name, model in models.items():
        scorer = load_scorer(model, None, options)
        scores = zip(scorer.score(reading.texts, options.word_separator), reading.texts, strict=True)
        bits = [text.word_bits(len(words), options.boundary_correction) for text, words in scores]
        reading.add_surprisal(name, np.concatenate(bits))
        methods[name] = {field: value for field, value in scorer.method().items() if field != "model"}
        del scorer, scores  # or two models would be in memory at once
    return methods


def _fit(
    reading: ReadingData,
    times: np.ndarray,
    kept: np.ndarray,
    baseline: pd.DataFrame,
    surprisals: dict[str, pd.DataFrame],
) -> tuple[list[dict[str, Any]], list[list[Any]]]:
    """Each model's fit and each pair's test, all on the same rows and folds."""
    options, words, lags = reading.options, reading.word_of_row[kept], reading.lags + 1
    units = np.unique(reading.words.text[words] if options.fold_by == "text" else words, return_inverse=True)[1]
    count, distinct = len(set(units)), len(set(words))
    if distinct < 2 * (baseline.shape[1] + lags + 1) or times.min() == times.max():
        raise InputError(
            f"The {distinct} words left after the exclusions are too few, or their times are all the same."
        )
    if count < options.folds:
        raise InputError(
            f"{options.folds} folds need as many {options.fold_by}s, and there are {count}. Lower --folds."
        )
    folds = (np.random.default_rng(options.seed).permutation(count) % options.folds)[units]
    participants = np.unique(reading.participants[kept], return_inverse=True)[1]
    outcome, to_ms = (np.log(times), times.mean()) if reading.log_times else (times, 1.0)

    base = baseline.to_numpy(float)[kept]
    base_likelihood = Regression(base, outcome, participants).held_out_likelihood(folds)
    fits, gains = [], {}
    for name, columns in surprisals.items():
        regression = Regression(np.hstack([base, columns.to_numpy(float)[kept]]), outcome, participants)
        gains[name] = regression.held_out_likelihood(folds) - base_likelihood
        gain, (slopes, error) = clustered_mean(gains[name], units), regression.slopes(lags, units)
        fits.append(
            {"model": name, "rows": len(times), "delta_ll": gain.mean, "delta_ll_low": gain.low}
            | {"delta_ll_high": gain.high, "p_value": gain.p_greater}
            | {"slope_sum": slopes.sum() * to_ms, "slope_sum_se": error * to_ms}
            | {f"slope_lag{lag}": slope * to_ms for lag, slope in enumerate(slopes)}
        )
    pairs = {pair: clustered_mean(gains[pair[0]] - gains[pair[1]], units) for pair in combinations(gains, 2)}
    corrected = holm([test.p_two_sided for test in pairs.values()])
    tests = [[*pair, *test[:3], test.p_two_sided, p] for (pair, test), p in zip(pairs.items(), corrected, strict=True)]
    return fits, tests
