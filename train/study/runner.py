"""Running a study: a grid of data sets, conditions and seeds, locked by a manifest."""

import json
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import loky
import msgspec
import pandas as pd
import torch
from filelock import FileLock
from tqdm import tqdm

from ...analysis.options import METRICS
from ...analysis.report.study import write_study_report
from ...analysis.significance import Contrast, contrast_table
from ...common.files import read_json, write_json
from ...common.messages import log
from ...errors import InputError
from ..options import ADAPTIVE_TWINS, StudyOptions
from ..processes import wait_for_other_nodes
from ..run_folder import LOCK, SOURCE, differences, require_vacant
from .file import Run, Study, read_study
from .runs import StudyData, cache_folder, is_done, library_versions, start_worker, work

FORMAT_VERSION, MANIFEST = 2, "manifest.json"
_METRICS = (*METRICS, "perplexity")
_LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass
class StudyResults:
    runs: pd.DataFrame
    contrasts: pd.DataFrame
    report: Path


def run_study(file: str | Path, output: str | Path, **options: Any) -> StudyResults | None:
    """Do the runs of a study file that `output` lacks, and write the tables and the report.

    Under a launcher each process takes a share of the runs. One writes the report once all are done, and the
    others return None. The keywords are the fields of `StudyOptions`.
    """
    settings, study, folder = StudyOptions.parse(options), read_study(file), Path(output)
    with _alone() as place:
        base = Path(file).resolve().parent
        is_format_1 = (folder / MANIFEST).exists() and read_json(folder / MANIFEST)["format_version"] == 1
        data = {
            name: StudyData.read(study, name, base, settings.trust_remote_code, is_format_1) for name in study.datasets
        }
        _lock_manifest(folder, study, data)
        if is_format_1:
            for entry in data.values():  # New runs must pair with the stored ones, whose tokenizer kept every token.
                entry.data.options = msgspec.structs.replace(entry.data.options, min_rows=1)
        # A fixed gate follows its twin in one job.
        jobs: dict[Run, list[Run]] = {}
        for run in sorted(study.runs(), key=lambda run: run.condition in ADAPTIVE_TWINS):
            jobs.setdefault(run._replace(condition=ADAPTIVE_TWINS.get(run.condition, run.condition)), []).append(run)
        share = list(jobs.values())[place.get("RANK", 0) :: place.get("WORLD_SIZE", 1)]
        if pending := [runs for job in share if (runs := [run for run in job if not is_done(run, folder)])]:
            _do(pending, data, folder, settings, place)
    if "TORCHELASTIC_RUN_ID" in os.environ and place.get("WORLD_SIZE", 1) > place.get("LOCAL_WORLD_SIZE", 1):
        log.info("Waiting for the other nodes.")
        wait_for_other_nodes()
        if place["RANK"] > 0:
            return None
    with FileLock(folder / LOCK):
        if not all(run.result_file(folder).exists() for run in study.runs()):
            log.info("This process has done its share. The last one to finish writes the report.")
            return None
        if all(is_done(run, folder) for run in study.runs()):
            shutil.rmtree(folder / ".cache", ignore_errors=True)
        return _summarise(study, folder, [file])


@contextmanager
def _alone() -> Iterator[dict[str, int]]:
    """Hide the launcher, so that each run trains by itself, and yield this process's place in it."""
    hidden = {
        name: os.environ.pop(name) for name in list(os.environ) if name in _LAUNCHER or name.startswith("ACCELERATE_")
    }
    try:
        yield {name: int(hidden[name]) for name in _LAUNCHER[:4] if name in hidden}
    finally:
        os.environ.update(hidden)


def _lock_manifest(folder: Path, study: Study, data: dict[str, StudyData]) -> None:
    """Record the data and settings, or refuse a change of them."""
    datasets = json.loads(json.dumps({name: entry.identity for name, entry in data.items()}))
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK):
        manifest = {
            "format_version": FORMAT_VERSION,
            "task": study.task,
            "libraries": library_versions(),
            "datasets": {},
        }
        if (folder / MANIFEST).exists():
            manifest = read_json(folder / MANIFEST)
        else:
            require_vacant(folder)
        if manifest["format_version"] not in (1, FORMAT_VERSION):
            raise InputError(f"{folder} has format version {manifest['format_version']}: upgrade cogformers.")
        is_older = manifest["format_version"] == 1
        is_finished = all(is_done(run, folder) for run in study.runs())
        if is_older and manifest["task"] == "lm" and not is_finished:
            raise InputError(
                f"The language models in {folder} were trained with the recipe of cogformers 0.1.0, so new runs would "
                "not pair with them. Choose another folder, or list only the runs that are done."
            )
        known: Any = manifest["datasets"]
        for name in datasets.keys() & known.keys():
            if SOURCE not in known[name]:  # as in format 1
                datasets[name].pop(SOURCE, None)
            if is_older and is_finished:
                _accept_stored_records(name, known[name], datasets[name])
        before = {"task": manifest["task"], **{name: known[name] for name in datasets if name in known}}
        now = {"task": study.task, **{name: datasets[name] for name in datasets if name in known}}
        if changes := differences(before, now):
            raise InputError(f"{folder} holds another study: {'; '.join(changes)}. Choose another folder.")
        if known != known | datasets:
            write_json(folder / MANIFEST, manifest | {"datasets": known | datasets})
        if changed := differences(manifest["libraries"], library_versions()):  # type: ignore[arg-type]
            log.warning("New runs may not pair exactly with the old ones: %s.", "; ".join(changed))


def _accept_stored_records(name: str, stored: dict[str, Any], present: dict[str, Any]) -> None:
    """Format 1 read some files by other rules. A finished study has no runs to mix, so it opens all the same."""
    for part in ("records", "reading_times"):
        if stored[part] != present[part] and stored[part].keys() == present[part].keys():
            log.warning("The data of %s has changed, or 0.1.0 read it differently. The results are 0.1.0's.", name)
            present[part] = stored[part]


def _do(
    jobs: list[list[Run]], data: dict[str, StudyData], folder: Path, options: StudyOptions, place: dict[str, int]
) -> None:
    cores = max(1, loky.cpu_count() // place.get("LOCAL_WORLD_SIZE", 1))
    is_lm = next(iter(data.values())).study.task == "lm"
    threads = options.threads or (max(1, cores // (options.workers or 1)) if is_lm else 1)
    workers = min(options.workers or (1 if torch.accelerator.is_available() else max(1, cores // threads)), len(jobs))
    environment = {"OMP_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": "false"}
    if count := torch.cuda.device_count():
        devices = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        environment["CUDA_VISIBLE_DEVICES"] = devices[place.get("LOCAL_RANK", 0) % count]

    total, done, start = sum(map(len, jobs)), 0, time.perf_counter()
    log.info("%d runs to do, %d at a time.", total, workers)
    pool = loky.ProcessPoolExecutor(workers, initializer=start_worker, initargs=(threads, os.getpid()), env=environment)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            futures = []
            for index, (name, entry) in enumerate(data.items()):
                if own := [job for job in jobs if job[0].dataset == name]:
                    entry.tokenise(cache_folder(folder, name))
                    (path := Path(scratch, str(index))).write_bytes(pickle.dumps(entry))
                    futures += [pool.submit(work, path, job, folder, options.keep_weights) for job in own]
            for future in as_completed(futures):
                for run in future.result():
                    done += 1
                    left = tqdm.format_interval((time.perf_counter() - start) / done * (total - done))
                    outcome = read_json(run.result_file(folder)).get("error", "done")
                    log.info("[%d/%d, %s left] %s, %s, seed %d: %s", done, total, left, *run, outcome)
        except loky.BrokenProcessPool as error:
            raise InputError("A run was killed, perhaps for memory. Run again, with fewer --workers.") from error
        finally:
            pool.shutdown(kill_workers=done < total)


def _summarise(study: Study, folder: Path, inputs: list[Any]) -> StudyResults:
    results = {run: read_json(run.result_file(folder)) for run in study.runs()}
    rows = []
    for run, result in results.items():
        variant = study.variants()[run.condition]
        penalty = {"penalty": variant["penalty"] if variant.get("noise", True) else None} if study.task == "lm" else {}
        state = {"status": "failed" if "error" in result else "done", "split": result.get("split")}
        rows.append(run._asdict() | penalty | state | result.get("metrics", {}) | {"error": result.get("error")})
    runs = pd.DataFrame(rows)
    runs["error"] = runs.pop("error")
    for run, result in results.items():
        if problem := result.get("warning"):
            log.warning("Warning: %s, %s, seed %d: %s", *run, problem)
    if unknown := [name for name in study.metrics if name not in runs]:
        raise InputError(
            f"The runs are saved, but have no metric {unknown[0]!r}, only {', '.join(runs.columns[5:-1])}."
        )
    metrics = study.metrics or [name for name in runs if name in _METRICS or name.startswith("delta_ll_")]
    contrasts = contrast_table(runs, [Contrast(*planned) for planned in study.planned_contrasts()], metrics, study.test)
    decay = {run: result["decay"] for run, result in results.items() if "decay" in result}
    return StudyResults(
        runs, contrasts, write_study_report(folder, runs, contrasts, metrics, decay, study.test, inputs)
    )
