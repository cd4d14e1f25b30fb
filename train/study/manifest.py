"""A study's manifest, which locks its data and settings so that all its runs can be paired."""

import json
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from ...common.files import read_json, write_json
from ...common.messages import log
from ...errors import InputError
from ..run_folder import LOCK, SOURCE, differences, require_vacant
from .file import Study

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
_LIBRARIES = ("cogformers", "torch", "transformers", "accelerate", "tokenizers", "datasets")


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def is_format_1(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and read_json(folder / MANIFEST)["format_version"] == 1


def lock_manifest(folder: Path, study: Study, identities: dict[str, dict[str, Any]]) -> None:
    """Record each data set's identity, or refuse a change of one that is recorded."""
    present = json.loads(json.dumps(identities))  # as it would be read back
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK):
        manifest = _stored_or_new(folder, study.task)
        stored = manifest["datasets"]
        shared = [name for name in present if name in stored]
        if manifest["format_version"] == 1:
            is_finished = all(run.is_done(folder) for run in study.runs())
            if manifest["task"] == "lm" and not is_finished:
                raise InputError(
                    f"The language models in {folder} were trained with the recipe of cogformers 0.1.0, so new runs "
                    "would not pair with them. Choose another folder, or list only the runs that are done."
                )
            for name in shared:
                present[name] = _as_in_format_1(name, present[name], stored[name], is_finished)

        before = {"task": manifest["task"], **{name: stored[name] for name in shared}}
        now = {"task": study.task, **{name: present[name] for name in shared}}
        conditions = {name: condition.settings() for name, condition in study.lm_conditions().items()}
        stored_conditions = manifest.get("conditions", {})
        all_conditions = stored_conditions | conditions
        changes = differences(before, now) + differences(conditions | stored_conditions, all_conditions)
        if changes:
            raise InputError(f"{folder} holds another study: {'; '.join(changes)}. Choose another folder.")
        if stored != stored | present or stored_conditions != all_conditions:
            write_json(folder / MANIFEST, manifest | {"datasets": stored | present, "conditions": all_conditions})
        _warn_of_other_libraries(manifest)


def lock_scoring_manifest(
    folder: Path, shared: dict[str, Any], analyses: dict[str, dict[str, Any]], is_done: Callable[[str], bool]
) -> None:
    """Record a scoring study's plan, models and analyses. What has no result yet may still be corrected."""
    present = json.loads(json.dumps({"task": "scoring", **shared, "datasets": analyses}))
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK):
        manifest = present | _stored_or_new(folder, "scoring")
        stored = manifest["datasets"]
        if manifest["task"] == "scoring":
            stored = {name: identity for name, identity in stored.items() if is_done(name)}
            manifest = manifest if stored else manifest | present
        before = {name: manifest[name] for name in present} | {"datasets": present["datasets"] | stored}
        all_analyses = {"datasets": stored | present["datasets"]}
        changes = differences(before, present | all_analyses)
        if changes:
            raise InputError(f"{folder} holds another study: {'; '.join(changes)}. Choose another folder.")
        write_json(folder / MANIFEST, manifest | all_analyses)
        _warn_of_other_libraries(manifest)


def _warn_of_other_libraries(manifest: dict[str, Any]) -> None:
    changes = differences(manifest["libraries"], library_versions())
    if changes:
        log.warning("New runs may not pair exactly with the old ones: %s.", "; ".join(changes))


def _stored_or_new(folder: Path, task: str) -> dict[str, Any]:
    if not (folder / MANIFEST).exists():
        require_vacant(folder)
        return {"format_version": FORMAT_VERSION, "task": task, "libraries": library_versions(), "datasets": {}}
    manifest = read_json(folder / MANIFEST)
    if manifest["format_version"] not in (1, FORMAT_VERSION):
        raise InputError(f"{folder} has format version {manifest['format_version']}: upgrade cogformers.")
    return manifest


def _as_in_format_1(name: str, present: dict[str, Any], stored: dict[str, Any], is_finished: bool) -> dict[str, Any]:
    """Format 1 has no fingerprints, and read some files by other rules. A finished study opens all the same."""
    migrated = {part: value for part, value in present.items() if part != SOURCE or part in stored}
    for part in ("records", "reading_times"):
        if is_finished and stored[part] != present[part] and stored[part].keys() == present[part].keys():
            log.warning("The data of %s has changed, or 0.1.0 read it differently. The results are 0.1.0's.", name)
            migrated[part] = stored[part]
    return migrated
