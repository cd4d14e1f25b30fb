"""What a worker process of a study does."""

import logging
import os
import pickle
import shutil
import signal
import threading
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import datasets
import psutil
import torch
import transformers
from filelock import FileLock

from ...common.files import write_json
from ...common.messages import log
from ...errors import InputError
from .data import StudyData
from .file import Run
from .manifest import library_versions


def start_worker(threads: int, study_process: int) -> None:
    torch.set_num_threads(threads)
    log.setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the study stops its workers itself
    threading.Thread(target=_end_with, args=(study_process,), daemon=True).start()


def _end_with(study_process: int) -> None:
    """A killed study must not leave its workers running."""
    with suppress(psutil.NoSuchProcess):
        study = psutil.Process(study_process)
        while study.is_running() and study.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


@lru_cache(maxsize=1)
def _unpickled(path: Path) -> StudyData:
    return pickle.loads(path.read_bytes())  # written moments ago by the study that started this worker


def work(data: Path, runs: list[Run], folder: Path, keep_weights: bool) -> list[Run]:
    """Do runs in turn. Each leaves its metrics, or else its error, in a file of its own."""
    for run in runs:
        run.folder(folder).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(run.folder(folder).with_suffix(".lock")):
            if run.is_done(folder):  # by another command meanwhile
                continue
            start = time.perf_counter()
            try:
                result = _unpickled(data).train(run, folder)
            except OSError:  # a full disk is no result of the run
                raise
            except Exception as error:
                result = {"error": str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"}
            notes = {"seconds": time.perf_counter() - start, "threads": torch.get_num_threads()}
            write_json(run.result_file(folder), result | notes | {"libraries": library_versions()})
            if "metrics" in result and not keep_weights:
                shutil.rmtree(run.folder(folder))
    return runs
