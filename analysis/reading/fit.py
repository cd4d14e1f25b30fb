"""How well models' surprisals predict human reading times."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...common.allocator import reusing_memory
from ...common.messages import log, progress
from ...common.options import suggestion, takes_keywords
from ...common.variants import Variant, as_variants, refuse_repeats
from ...errors import InputError, option
from ...tabular.reader import Source
from ...tabular.writer import with_columns
from ..options import LANGUAGE_MODEL_OPTIONS, ReadingTimeOptions
from .contest import Comparison, Contest
from .data import ReadingData
from .figure import save_fit_figure
from .predictors import Predictors

ALL_MODELS = "all"


@dataclass
class ReadingFit:
    """
    Attributes:
        results: for each model and time column, ΔLL per word with its interval, the slopes in ms per bit, and
            how the model was scored.
        comparisons: the paired test of ΔLL between each two models, or of each against the reference.
        selection: the gain when a model is chosen inside the training folds: among each sweep, and among all.
        exclusions: how many rows each exclusion removed.
        predictors: the input's rows with every predictor at every lag.
        variants: the models, by their names in `results`.
    """

    results: pd.DataFrame
    comparisons: pd.DataFrame
    exclusions: pd.DataFrame
    predictors: pd.DataFrame
    variants: dict[str, Variant]
    selection: pd.DataFrame

    def save_figure(self, path: str | Path) -> None:
        """Plot ΔLL, against the setting that the models sweep if there is one. The file is a PNG, PDF or SVG."""
        save_fit_figure(self.results, self.selection, self.variants, path)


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
    options = options.replace(reference=_reference_name(variants, options))
    variants = _with_reference(variants, options)
    _check_models(variants, options)
    reading = ReadingData(data, options, needs_context=bool(variants))
    predictors = Predictors(reading)
    methods = _score(reading, variants) if variants else {}
    predictors.add_surprisals()

    results = []
    comparisons = []
    selections = []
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
        contest = Contest(predictors, column, kept)
        unit = {"time_unit": "other"} if options.time_unit == "other" else {}
        results += [contest.results[name] | unit | methods.get(name, {}) for name in reading.surprisals]
        comparisons += contest.comparisons(options.reference)
        selections += contest.selections(_sweeps(variants, options), options.reference)

    rows_with_times = reading.table.typed(reading.frame).assign(**reading.times)
    return ReadingFit(
        results=pd.DataFrame(results),
        comparisons=pd.DataFrame(comparisons, columns=Comparison._fields),
        exclusions=pd.DataFrame(exclusions),
        predictors=with_columns(rows_with_times, {**predictors.all(), **included}),
        variants={variant.name: variant for variant in variants},
        selection=pd.DataFrame(selections, columns=None if selections else ["among", "time_column"]),
    )


def _reference_name(variants: list[Variant], options: ReadingTimeOptions) -> str | None:
    """The name of the model that the reference is, however its path or its settings are spelt."""
    if options.reference in (None, *options.surprisal_column, *(variant.name for variant in variants)):
        return options.reference

    def identity(variant: Variant) -> tuple[Path, dict[str, Any]]:
        return Path(variant.source).resolve(), replace(variant, label=None).settings()

    wanted = identity(Variant.of(options.reference))
    named = (variant for variant in variants if not variant.is_loaded)
    return next((variant.name for variant in named if identity(variant) == wanted), options.reference)


def _with_reference(variants: list[Variant], options: ReadingTimeOptions) -> list[Variant]:
    """The reference is scored too, unless it names one of the models or columns."""
    if options.reference in (None, *options.surprisal_column, *(variant.name for variant in variants)):
        return variants
    if not variants and options.surprisal_column and not Path(str(options.reference)).exists():
        close = suggestion(str(options.reference), options.surprisal_column)
        if close:
            raise InputError(f"The reference {options.reference!r} is not among the columns of surprisals.{close}")
    return [replace(Variant.of(options.reference), label=options.reference), *variants]


def _sweeps(variants: list[Variant], options: ReadingTimeOptions) -> dict[str, list[str]]:
    """The sets of models to choose among: the settings of one model and memory, and all but the reference."""
    rivals = [variant for variant in variants if variant.name != options.reference]
    sweeps = defaultdict(list)
    for variant in rivals:
        sweeps[Variant(variant.source, memory=variant.memory).name].append(variant.name)
    columns = [name for name in options.surprisal_column if name != options.reference]
    everything = [*columns, *(variant.name for variant in rivals)]
    parts = {among: names for among, names in sweeps.items() if 1 < len(names) < len(everything)}
    return parts | {ALL_MODELS: everything} if len(everything) > 1 else {}


def _check_models(variants: list[Variant], options: ReadingTimeOptions) -> None:
    names = [*options.surprisal_column, *(variant.name for variant in variants)]
    if not names:
        raise InputError(f"Name a model, or a column of ready surprisals with {option('surprisal_column')}.")
    refuse_repeats(names)
    if len(names) == 1:
        options.refuse(["reference"], "without another model")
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
            bits[variant.name], replicates = _word_bits(scorer, reading, bar)
            if replicates is not None:
                reading.replicates[variant.name] = replicates
            parameters = {key: value for key, value in variant.memory_settings().items() if key != "memory"}
            methods[variant.name] = scorer.method() | parameters
            del scorer  # or two models would be in memory at once
    for variant in variants:
        reading.add_surprisal(variant.name, bits[variant.name])
    return methods


def _word_bits(scorer: Any, reading: ReadingData, bar: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The surprisal of each word in turn, and its replicates if there are several noise samples."""
    corrected = reading.options.boundary_correction
    bits = []
    replicates = []
    for text, words in zip(
        scorer.score(reading.texts, reading.options.word_separator, bar), reading.texts, strict=True
    ):
        bits.append(text.word_bits(len(words), corrected))
        if scorer.samples > 1:
            replicates.append(text.word_bit_replicates(len(words), corrected))
    return np.concatenate(bits), np.hstack(replicates) if replicates else None
