"""The analyses that a study gives its language models: fits to reading times, predicted effects, and suites."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ...analysis.experiments import items as effect_items
from ...analysis.experiments import suite_files
from ...analysis.experiments.accuracy import suites
from ...analysis.experiments.options import EffectOptions, SuiteOptions
from ...analysis.experiments.predicted import effects
from ...analysis.options import ReadingTimeOptions
from ...analysis.reading.data import ReadingData
from ...analysis.reading.fit import reading_times
from ...analysis.reading.predictors import Predictors
from ...common.files import digest
from ...common.variants import Variant
from ...errors import InputError
from ...tabular.writer import write_table
from .file import AnalysisPlan, located, safe_name
from .settings import skipping_idle

FUNCTIONS: dict[str, Callable[..., Any]] = {"reading_times": reading_times, "effects": effects, "suites": suites}
METRIC_PREFIXES = ("delta_ll_", "effect_", "accuracy_")
FORMAT_1_SAMPLES = 100  # the default of that format, which its manifests therefore leave out


@dataclass
class Analysis:
    """One entry of a study file, whose data has been read and checked."""

    kind: str  # its field in the file
    name: str
    data: Any
    options: Any
    identity: dict[str, Any]  # what the manifest locks
    calibrated_by: str | None = None  # an entry of reading_times, whose slopes turn these effects into ms

    def run(self, models: list[Variant], folder: Path, **options: Any) -> Any:
        """`folder` has the results of the analyses before it."""
        if self.calibrated_by is not None:
            options["calibrate"] = str(table_path(folder, "reading_times", self.calibrated_by))
        return FUNCTIONS[self.kind](models, self.data, options=self.options.replace(**options))


def table_path(folder: Path, kind: str, name: str, table: str = "results") -> Path:
    return folder / kind / safe_name(name) / f"{table}.tsv"


def read_analyses(plan: AnalysisPlan, base: Path, is_format_1: bool = False) -> list[Analysis]:
    """Reading times come first, since effects may be calibrated on them. Any fault shows before a model is run."""
    found = [_reading_times(name, located(entry, base), is_format_1) for name, entry in plan.reading_times.items()]
    for name, entry in plan.effects.items():
        calibrated_by = entry["calibrate"] if str(entry.get("calibrate")) in plan.reading_times else None
        for fit in found:
            is_its_fit = (fit.kind, fit.name) == ("reading_times", calibrated_by)
            if is_its_fit and (len(fit.options.time_column) > 1 or fit.options.time_unit == "other"):
                raise InputError(f"To calibrate {name}, {calibrated_by} must fit one column of times, in ms or s.")
        own = entry | {"calibrate": None} if calibrated_by else entry
        found.append(_effects(name, located(own, base), calibrated_by))
    return found + [_suites(name, located(entry, base)) for name, entry in plan.suites.items()]


def _options(entry: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entry.items() if name != "data"}


def _reading_times(name: str, entry: dict[str, Any], is_format_1: bool) -> Analysis:
    given = ReadingTimeOptions.parse(_options(entry))
    applied = skipping_idle(given, entry if is_format_1 else (), lambda options: ReadingData(entry["data"], options))
    reading = applied.result
    predictors = Predictors(reading)
    baseline = predictors.baseline
    records = [
        reading.texts,
        reading.words.to_dict("list"),
        reading.word_of_row.tolist(),
        reading.participants.tolist(),
        [column.tolist() for column in reading.times.values()],
        *(is_met.tolist() for is_met in reading.meets.values()),
        *(exclusion.drops.tolist() for exclusion in predictors.before_lags),
        *(baseline[column].tolist() for column in baseline.filter(like="covariate_")),
    ]
    identity = given.chosen() | {"stimuli": None, "records": digest(records)}
    if is_format_1 and given.samples == FORMAT_1_SAMPLES:
        del identity["samples"]
    return Analysis("reading_times", name, entry["data"], applied.options, identity)


def _effects(name: str, entry: dict[str, Any], calibrated_by: str | None) -> Analysis:
    options = EffectOptions.parse(_options(entry))
    if options.calibrate is not None:
        raise InputError(f"In a study, calibrate names an entry of reading_times, unlike {options.calibrate!r}.")
    found = effect_items.read_items(entry["data"], effect_items.planned_contrasts(options), options)
    records = [
        [key, condition, stimulus.words, stimulus.critical.start, stimulus.critical.stop]
        for key, conditions in found.items()
        for condition, stimulus in conditions.items()
    ]
    identity = options.chosen() | {"calibrate": calibrated_by, "records": digest(records)}
    return Analysis("effects", name, entry["data"], options, identity, calibrated_by)


def _suites(name: str, entry: dict[str, Any]) -> Analysis:
    options = SuiteOptions.parse(_options(entry))
    records = [
        [item.suite, item.name, repr(item.conditions), [formula.text for formula in item.predictions]]
        for item in suite_files.read_items(entry["data"], options)
    ]
    return Analysis("suites", name, entry["data"], options, options.chosen() | {"records": digest(records)})


def analysis_metrics(analyses: list[Analysis], model: Variant) -> dict[str, float]:
    """One model's results, as the metrics of a run."""
    metrics: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for entry in analyses:
            results = entry.run([model], Path(scratch)).results
            write_table(results, table_path(Path(scratch), entry.kind, entry.name))
            metrics |= dict(_metrics(entry, results))
    return metrics


def _metrics(entry: Analysis, results: pd.DataFrame) -> Iterator[tuple[str, float]]:
    """A name says only what tells its row from the entry's others."""
    for row in results.to_dict("records"):
        if entry.kind == "reading_times":
            yield _name("delta_ll", entry, row, results, ["time_column"]), row["delta_ll"]
        elif entry.kind == "effects":
            for measure in ("effect", "effect_ms"):
                if measure in row:
                    yield _name(measure, entry, row, results, ["contrast", "group", "region"]), row[measure]
        else:
            is_overall = row["suite"] == suite_files.OVERALL
            yield _name("accuracy", entry, row, results, [] if is_overall else ["suite"]), row["accuracy"]


def _name(measure: str, entry: Analysis, row: dict[Any, Any], results: pd.DataFrame, keys: list[str]) -> str:
    telling = [str(row[key]).replace(" ", "") for key in keys if key in row and results[key].nunique() > 1]
    return "_".join([measure, entry.name, *telling])
