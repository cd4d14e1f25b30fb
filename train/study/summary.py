"""From the results of a study's runs to its tables and its report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ...analysis.report.study import write_study_report
from ...analysis.significance import Contrast, contrast_table
from ...classification.metric_names import GREATER_IS_BETTER
from ...common.files import read_json
from ...common.messages import log
from ...errors import InputError
from .analyses import METRIC_PREFIXES
from .file import Run, Study

_TESTED_BY_DEFAULT = (*GREATER_IS_BETTER, "perplexity")


@dataclass
class StudyResults:
    runs: pd.DataFrame
    contrasts: pd.DataFrame
    report: Path


def summarise(study: Study, folder: Path, file: str | Path) -> StudyResults:
    results = {run: read_json(run.result_file(folder)) for run in study.runs()}
    for run, result in results.items():
        if result.get("warning"):
            log.warning("Warning: %s, %s, seed %d: %s", *run, result["warning"])
    runs = pd.DataFrame(_row(study, run, result) for run, result in results.items())
    runs["error"] = [result.get("error") for result in results.values()]

    known = dict.fromkeys(metric for result in results.values() for metric in result.get("metrics", {}))
    named = study.metrics if known else []  # If every run failed, the report gives their errors.
    for name in named:
        if name not in runs:
            raise InputError(f"The runs are saved, but have no metric {name!r}, only {', '.join(known)}.")
    metrics = named or [name for name in runs if name in _TESTED_BY_DEFAULT or name.startswith(METRIC_PREFIXES)]
    contrasts = contrast_table(runs, [Contrast(*planned) for planned in study.planned_contrasts()], metrics, study.test)
    decay = {run: result["decay"] for run, result in results.items() if "decay" in result}
    report = write_study_report(folder, runs, contrasts, metrics, decay, study.test, study.plan, [file])
    return StudyResults(runs, contrasts, report)


def _row(study: Study, run: Run, result: dict[str, Any]) -> dict[str, Any]:
    row = run._asdict()
    if study.task == "lm":
        variant = study.variants()[run.condition]
        row["penalty"] = variant.get("penalty") if variant.get("noise", True) else None
    row["status"] = "failed" if "error" in result else "done"
    row["split"] = result.get("split")
    return row | result.get("metrics", {})
