"""A study's data, and what a worker process does with it."""

import logging
import os
import pickle
import shutil
import signal
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.metadata import version
from itertools import combinations
from pathlib import Path
from typing import Any

import datasets
import psutil
import torch
import transformers
from filelock import FileLock

from ...analysis.options import ReadingTimeOptions
from ...analysis.reading.data import ReadingData
from ...classification.running import mean_budgets
from ...common.files import digest, read_json, write_json
from ...common.loading import TCAConfig, WMGPT2Model, fingerprint
from ...common.messages import log
from ...common.options import field_name
from ...errors import IdleOption, InputError
from ..classifier import training as classifier
from ..classifier.data import LabelledData
from ..lm import training as lm
from ..lm.learned import failure
from ..options import ADAPTIVE_TWINS, CONDITIONS, ClassifierOptions, LMOptions
from ..run import settings_identity, source_config
from ..run_folder import SOURCE
from .file import Run, Study, located, safe_name

_TIMING = ("runtime", "per_second", "preparation_time", "epoch", "total_flos", "train_loss")
_LIBRARIES = ("cogformers", "torch", "transformers", "accelerate", "tokenizers", "datasets")


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


@dataclass
class StudyData:
    """One data set of a study with its settings, read once for all its runs."""

    study: Study
    settings: dict[str, Any]
    data: Any
    reading: dict[str, dict[str, Any]]
    identity: dict[str, Any]

    @classmethod
    def read(cls, study: Study, name: str, base: Path, trust_remote_code: bool, is_stored: bool) -> "StudyData":
        """`is_stored` says that the folder is of format 1, whose locked settings may hold options that do not apply."""
        shared, own = (
            {field_name(key): value for key, value in part.items()} for part in (study.settings, study.datasets[name])
        )
        written = shared | own
        settings: dict[str, Any] = located(written, base) | {"trust_remote_code": trust_remote_code}
        splits = {split: settings.pop(split, None) for split in ("data", "validation", "test")}
        options = (LMOptions if study.task == "lm" else ClassifierOptions).parse(settings)
        for_other_data = shared.keys() - own.keys() if len(study.datasets) > 1 else ()
        data = _skipping_idle(settings, written if is_stored else for_other_data, partial(_open, study, name, splits))

        locked = settings_identity(options) | {key: written.get(key) for key in ("from_model", "tokenizer")}
        del locked["seed"]
        if "min_rows" in options.chosen():
            locked["min_rows"] = options.min_rows
        source = {SOURCE: fingerprint(options.from_model, options.revision)} if options.from_model else {}
        reading = {corpus: located(entry, base) for corpus, entry in study.reading_times.items()}
        corpora = {corpus: _reading_identity(entry, is_stored) for corpus, entry in reading.items()}
        identity = {"records": data.identity, "settings": locked, "reading_times": corpora} | source
        return cls(study, settings, data, reading, identity)

    def tokenise(self, cache: Path) -> None:
        _ = self.data.prepare(cache) if self.study.task == "lm" else self.data.tokenized

    def train(self, run: Run, folder: Path) -> dict[str, Any]:
        """Do a run, and return what the study keeps of it."""
        settings = self.settings | self.study.variants()[run.condition] | {"seed": run.seed}
        if self.study.task == "lm":
            if not settings["noise"]:
                settings.pop("decay_learning_rate", None)
            return self._train_lm(run, folder, lm.complete(LMOptions.parse(settings)))
        budgets = None
        if twin := ADAPTIVE_TWINS.get(run.condition):
            budgets = read_json(run._replace(condition=twin).result_file(folder)).get("budgets")
            if budgets is None:
                raise InputError(f"Its adaptive twin, {twin}, failed.")
        results = classifier.fit(self.data, run.folder(folder), ClassifierOptions.parse(settings), budgets)
        split, prefix = ("test", "test_") if "test" in self.data.splits else ("validation", "eval_")
        metrics = _metrics({name: value for name, value in results.items() if name not in self.data.counts}, prefix)
        return {"split": split, "metrics": metrics, "budgets": mean_budgets(results, "eval_")}

    def _train_lm(self, run: Run, folder: Path, options: LMOptions) -> dict[str, Any]:
        from ...analysis.reading.fit import reading_times

        results = lm.fit(self.data, run.folder(folder), options, cache_folder(folder, run.dataset))
        metrics = _metrics(results, "eval_")
        result: dict[str, Any] = {"split": "validation", "metrics": metrics, "warning": failure(results)}
        if options.noise:
            result["decay"] = WMGPT2Model.from_pretrained(run.folder(folder)).decay_rates().tolist()
        else:
            metrics |= {name: None for name in metrics if name.startswith(("decay_", "precision_"))}
        for corpus, entry in self.reading.items():
            fits = reading_times(run.folder(folder), **entry).results
            for fit in fits.itertuples():
                metrics[f"delta_ll_{corpus}" + f"_{fit.time_column}" * (len(fits) > 1)] = fit.delta_ll
        return result


def _skipping_idle(settings: dict[str, Any], excused: Collection[str], use: Callable[[dict[str, Any]], Any]) -> Any:
    """Use settings, and take out of them each excused option that turns out not to apply."""
    while True:
        try:
            return use(settings)
        except IdleOption as error:
            if error.option not in excused or error.option not in settings:
                raise
            log.info("%s It is left out here.", error)
            del settings[error.option]


def _open(study: Study, name: str, splits: dict[str, Any], settings: dict[str, Any]) -> Any:
    if study.task == "lm":
        if splits["test"] is not None:
            raise InputError("A study of task lm scores `validation`, and has no `test`.")
        return lm.LMData(splits["data"], splits["validation"] or (), lm.complete(LMOptions.parse(settings)))
    options = classifier.check(ClassifierOptions.parse(settings))
    _refuse_equal_conditions(study, options.config)
    if options.from_model and options.encoder is None and _mixes_encoders(study, options):
        raise InputError(
            f"Say `encoder: whole` or `embeddings` for {name}, or its conditions would differ in that too."
        )
    return LabelledData(splits["data"], splits["validation"], splits["test"], options)


def _refuse_equal_conditions(study: Study, config: dict[str, Any]) -> None:
    """A field in `config` overrides a condition's, which can make a contrast of a model with itself."""
    models = {name: classifier.switches(name, config) for name in study.variants()}
    for one, other in combinations(models, 2):
        if models[one] == models[other]:
            raise InputError(f"With this `config`, the conditions {one} and {other} are one model. Leave it to them.")


def _mixes_encoders(study: Study, options: ClassifierOptions) -> bool:
    """Whether by default some conditions would take a whole BERT, and others its embeddings."""
    kinds = {TCAConfig(**CONDITIONS[name]).is_bert_attention for name in study.conditions}
    return len(kinds) > 1 and source_config(options).model_type == "bert"


def _metrics(results: dict[str, float], prefix: str) -> dict[str, Any]:
    kept = (name for name in results if name.startswith(prefix) and not name.endswith(_TIMING))
    return {name.removeprefix(prefix): results[name] for name in kept}


def _reading_identity(entry: dict[str, Any], is_stored: bool) -> dict[str, Any]:
    def parse(settings: dict[str, Any]) -> ReadingTimeOptions:
        return ReadingTimeOptions.parse({name: value for name, value in settings.items() if name != "data"})

    options = parse(entry)
    reading = _skipping_idle(entry, entry if is_stored else (), lambda rest: ReadingData(rest["data"], parse(rest)))
    records = [
        reading.texts,
        reading.words.to_dict("list"),
        reading.word_of_row.tolist(),
        reading.participants.tolist(),
    ]
    times = [column.tolist() for column in reading.times.values()]
    return options.chosen() | {"stimuli": None, "records": digest([*records, times])}


def cache_folder(study: Path, dataset: str) -> Path:
    return study / ".cache" / safe_name(dataset)


def is_done(run: Run, folder: Path) -> bool:
    return run.result_file(folder).exists() and "metrics" in read_json(run.result_file(folder))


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
            if is_done(run, folder):  # by another command meanwhile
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
