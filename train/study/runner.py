"""Running a study: sharing its runs among processes and workers."""

import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import loky
import torch
from filelock import FileLock
from tqdm import tqdm

from ...common.files import read_json
from ...common.messages import log
from ...common.options import takes_keywords
from ...errors import InputError, naming_flags, option
from ..classifier.conditions import CALIBRATED_BY
from ..processes import wait_for_other_nodes
from ..run_folder import LOCK
from .data import StudyData
from .file import CACHE, Run, ScoringStudy, Study, read_study
from .manifest import is_format_1, lock_manifest
from .options import StudyOptions
from .scoring import ScoringResults, run_scoring_study
from .summary import StudyResults, summarise
from .worker import start_worker, work

_LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

Job = list[Run]  # runs that one worker does in turn


class Place(NamedTuple):
    """This process among those that a launcher started."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


@takes_keywords(StudyOptions)
def run_study(file: str | Path, output: str | Path, *, options: StudyOptions) -> StudyResults | ScoringResults | None:
    """Do the runs of a study file that `output` lacks, and write the tables and the report.

    Under a launcher each process takes a share of the runs. One writes the report once all are done, and the
    others return None.
    """
    study = read_study(file)
    folder = Path(output)
    if isinstance(study, ScoringStudy):
        return run_scoring_study(study, Path(file), folder, options)
    with _without_launcher() as place:
        data = _read_data(study, Path(file).resolve().parent, folder, options)
        lock_manifest(folder, study, {name: entry.identity for name, entry in data.items()})
        share = _jobs(study)[place.rank :: place.world_size]
        pending = [[run for run in job if not run.is_done(folder)] for job in share]
        if any(pending):
            _do([job for job in pending if job], data, folder, options, place)

    if "TORCHELASTIC_RUN_ID" in os.environ and place.world_size > place.local_world_size:
        log.info("Waiting for the other nodes.")
        wait_for_other_nodes()
        if place.rank > 0:
            return None
    with FileLock(folder / LOCK):
        if not all(run.result_file(folder).exists() for run in study.runs()):
            log.info("This process has done its share. The last one to finish writes the report.")
            return None
        if all(run.is_done(folder) for run in study.runs()):
            shutil.rmtree(folder / CACHE, ignore_errors=True)
        return summarise(study, folder, file)


@contextmanager
def _without_launcher() -> Iterator[Place]:
    """Hide the launcher, so that each run trains by itself."""
    names = [name for name in os.environ if name in _LAUNCHER or name.startswith("ACCELERATE_")]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield Place(
            rank=int(hidden.get("RANK", 0)),
            world_size=int(hidden.get("WORLD_SIZE", 1)),
            local_rank=int(hidden.get("LOCAL_RANK", 0)),
            local_world_size=int(hidden.get("LOCAL_WORLD_SIZE", 1)),
        )
    finally:
        os.environ.update(hidden)


@naming_flags(False)  # A study's settings are keywords.
def _read_data(study: Study, base: Path, folder: Path, options: StudyOptions) -> dict[str, StudyData]:
    is_older = is_format_1(folder)
    data = {name: StudyData(study, name, base, options.trust_remote_code, is_older) for name in study.datasets}
    for name, entry in data.items():
        for keyword, error in entry.idle.items():
            if is_older:
                continue
            if all(keyword in other.idle for other in data.values()):
                raise error
            log.info("%s It is left out for %s.", error, name)
    return data


def _jobs(study: Study) -> list[Job]:
    """A fixed gate follows the adaptive model that calibrates it, in one job. Every other run is a job of its own."""
    jobs = {run: [run] for run in study.runs() if run.condition not in CALIBRATED_BY}
    for run in study.runs():
        if run.condition in CALIBRATED_BY:
            jobs[run._replace(condition=CALIBRATED_BY[run.condition])].append(run)
    return list(jobs.values())


def _start_pool(task: str, jobs: int, options: StudyOptions, place: Place) -> tuple[loky.ProcessPoolExecutor, int]:
    """The pool, and its number of workers."""
    cores = max(1, loky.cpu_count() // place.local_world_size)
    threads = options.threads or (max(1, cores // (options.workers or 1)) if task == "lm" else 1)
    filling = 1 if torch.accelerator.is_available() else max(1, cores // threads)
    workers = min(options.workers or filling, jobs)

    environment = {"OMP_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": "false"}
    gpus = torch.cuda.device_count()
    if gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        environment["CUDA_VISIBLE_DEVICES"] = visible[place.local_rank % gpus]
    pool = loky.ProcessPoolExecutor(workers, initializer=start_worker, initargs=(threads, os.getpid()), env=environment)
    return pool, workers


def _do(jobs: list[Job], data: dict[str, StudyData], folder: Path, options: StudyOptions, place: Place) -> None:
    pool, workers = _start_pool(next(iter(data.values())).study.task, len(jobs), options, place)
    total = sum(map(len, jobs))
    done = 0
    start = time.perf_counter()
    log.info("%d runs to do, %d at a time.", total, workers)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            futures = []
            for index, (name, entry) in enumerate(data.items()):
                own = [job for job in jobs if job[0].dataset == name]
                if own:
                    entry.tokenise(folder)
                    pickled = Path(scratch, str(index))
                    pickled.write_bytes(pickle.dumps(entry))
                    futures += [pool.submit(work, pickled, job, folder, options.keep_weights) for job in own]
            for future in as_completed(futures):
                for run in future.result():
                    done += 1
                    left = tqdm.format_interval((time.perf_counter() - start) / done * (total - done))
                    outcome = read_json(run.result_file(folder)).get("error", "done")
                    log.info("[%d/%d, %s left] %s, %s, seed %d: %s", done, total, left, *run, outcome)
        except loky.BrokenProcessPool as error:
            raise InputError(
                f"A run was killed, perhaps for memory. Run again, with fewer {option('workers')}."
            ) from error
        finally:
            pool.shutdown(kill_workers=done < total)
