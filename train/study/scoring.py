"""A study that trains nothing: it gives each of its analyses all of its models, and gathers the results."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...analysis.figures import FORMATS
from ...analysis.report.analyses import write_analyses_report
from ...common.files import write_json
from ...common.loading import fingerprint
from ...common.messages import log
from ...common.variants import Variant
from ...errors import naming_flags
from ...tabular.writer import write_table
from ..run_folder import LOCK
from .analyses import Analysis, read_analyses, table_path
from .file import ScoringStudy, locate
from .manifest import library_versions, lock_scoring_manifest
from .options import StudyOptions

DONE = "done.json"  # written last, with the versions of the libraries


@dataclass
class ScoringResults:
    report: Path


@naming_flags(False)  # A study's settings are keywords.
def run_scoring_study(study: ScoringStudy, file: Path, folder: Path, options: StudyOptions) -> ScoringResults:
    options.refuse(["workers", "threads", "keep_weights"], "to a study that trains nothing")
    base = file.resolve().parent
    analyses = read_analyses(study, base)
    models = [_located(model, base) for model in study.variants()]
    locked = {
        "plan": study.plan,
        "reference": study.reference,
        "models": {model.name: _identity(model) for model in models},
    }
    identities = {f"{entry.kind}.{entry.name}": entry.identity for entry in analyses}
    lock_scoring_manifest(folder, locked, identities, partial(_is_done, folder))

    with FileLock(folder / LOCK):
        for entry in analyses:
            if not (_folder(folder, entry) / DONE).exists():
                log.info("%s: %s.", entry.kind, entry.name)
                reference = {"reference": study.reference} if entry.kind == "reading_times" else {}
                found = entry.run(models, folder, trust_remote_code=options.trust_remote_code, **reference)
                _save(found, entry, folder)
        saved = {(entry.kind, entry.name): _folder(folder, entry) for entry in analyses}
        return ScoringResults(write_analyses_report(folder, study.plan, saved, [file]))


def _is_done(folder: Path, analysis: str) -> bool:
    kind, _, name = analysis.partition(".")
    return table_path(folder, kind, name).with_name(DONE).exists()


def _located(model: Variant, base: Path) -> Variant:
    """It keeps the name that the file gives it."""
    return dataclasses.replace(model, model=locate(model.source, base), label=model.name)


def _identity(model: Variant) -> dict[str, Any]:
    return model.settings() | {"fingerprint": fingerprint(model.source, model.revision)}


def _folder(study: Path, entry: Analysis) -> Path:
    return table_path(study, entry.kind, entry.name).parent


def _save(found: Any, entry: Analysis, study: Path) -> None:
    for name in ("results", "comparisons", "selection", "exclusions", "items"):
        if len(getattr(found, name, ())):
            write_table(getattr(found, name), table_path(study, entry.kind, entry.name, name))
    for suffix in FORMATS:
        found.save_figure(_folder(study, entry) / f"figure.{suffix}")
    write_json(_folder(study, entry) / DONE, library_versions())
