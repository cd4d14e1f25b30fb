"""The accuracy of the classifier on MiniLM, beside its rivals: `python benchmarks/accuracy.py FOLDER [--only PATTERN]`.

Each job adds a line to RESULTS, and a job that has one is skipped. Several processes may share the work.
"""

import argparse
import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import transformers
from filelock import FileLock, Timeout
from harness import BF16, DATA
from rivals import MINILM, frozen_accuracy, setfit_run, tf_idf_accuracy

from cogformers.analysis import explain, predict
from cogformers.analysis.report.explanation import words_in
from cogformers.train import train_classifier

RESULTS = Path(__file__).parents[1] / "examples" / "results" / "encoder.jsonl"
SETS = ("sst2", "ag_news", "dbpedia14", "snli", "imdb")
SEEDS = (0, 1, 2)
ALL_ROWS = 0
IMDB_TEST_ROWS = 2000  # Its texts are five times as long as any other set's.
RIVALS_VALIDATION_ROWS = 1000
OUR_VALIDATION_ROWS = 200
EXPLAINED_ROWS = 50
DELETED_WORDS = 3

Figures = dict[str, float]


class Job(NamedTuple):
    kind: str
    data: str
    rows: int
    seed: int

    def name(self) -> str:
        return "-".join(map(str, self))

    def split(self, name: str) -> pd.DataFrame:
        """The sets are shuffled, and each seed takes other training rows."""
        rows = pd.read_json(DATA / "classification" / self.data / f"{name}.jsonl.gz", lines=True, dtype=False)
        if name == "train" and self.rows != ALL_ROWS:
            return rows[self.seed * self.rows : (self.seed + 1) * self.rows]
        return rows[:IMDB_TEST_ROWS] if (self.data, name) == ("imdb", "test") else rows

    def train(
        self, output: Path, validation: pd.DataFrame | None, test: pd.DataFrame | None, **options: Any
    ) -> Figures:
        return train_classifier(
            self.split("train"), output, validation, test, from_model=MINILM, seed=self.seed, **options
        )


def few_labels(job: Job, folder: Path) -> Figures:
    train, validation, test = map(job.split, ("train", "validation", "test"))
    output = folder / job.name()
    metrics = job.train(output, validation[:OUR_VALIDATION_ROWS] if job.rows > 1000 else None, test)
    validation = validation[:RIVALS_VALIDATION_ROWS]
    figures = {
        "ours": metrics["test_accuracy"],
        "tf_idf": tf_idf_accuracy(train, validation, test),
        "frozen": frozen_accuracy(train, validation, test, folder / "embeddings"),
        "calibration_error": metrics["test_calibration_error"],
    }
    is_explained = job.rows > 1000 and job.data in ("sst2", "ag_news")
    return figures | (deletion_test(output, test.text[:EXPLAINED_ROWS].tolist()) if is_explained else {})


def deletion_test(model: Path, texts: list[str]) -> Figures:
    """How far the label's probability falls when three words are deleted together, and the text is read anew."""
    random = np.random.default_rng(0)
    rows = [tokens for _, tokens in explain(model, texts, rows=len(texts)).groupby("row")]
    worded = [words_in(tokens).assign(random=lambda words: random.random(len(words))) for tokens in rows]
    figures = {}
    for ranking in ("importance", "budget", "random"):
        shortened = [" ".join(words.drop(words[ranking].nlargest(DELETED_WORDS).index).word) for words in worded]
        after = predict(model, shortened, all_scores=True)
        falls = [tokens.score.iloc[0] - after[f"score_{tokens.label.iloc[0]}"][row] for row, tokens in enumerate(rows)]
        figures[f"fall_by_{ranking}"] = float(np.mean(falls))
    return figures


def distilled(job: Job, folder: Path) -> Figures:
    """With some of the rows labelled, all the others serve as unlabelled texts."""
    unlabelled = None if job.rows == ALL_ROWS else job._replace(rows=ALL_ROWS).split("train")[["text"]]
    validation = job.split("validation")[:500]
    metrics = job.train(folder / job.name(), validation, job.split("test"), distil=True, unlabelled=unlabelled)
    return {"ours": metrics["test_teacher_accuracy"], "student": metrics["test_accuracy"]}


def against_setfit(job: Job, folder: Path) -> Figures:
    """Each side's time runs from loading the encoder to the trained model. Ours includes saving and scoring it.

    Only seed 0 keeps its times, so only that job needs the machine to itself.
    """
    test = job.split("test")
    start = time.perf_counter()
    job.train(folder / job.name(), None, None)
    seconds = time.perf_counter() - start
    predicted = predict(folder / job.name(), test.text.tolist()).label
    theirs = setfit_run(job.split("train"), test, job.seed, BF16)
    accuracies = {"ours": float((predicted == test.label).mean()), "setfit": theirs["accuracy"]}
    return accuracies | ({"seconds": seconds, "setfit_seconds": theirs["seconds"]} if job.seed == 0 else {})


KINDS: dict[str, Callable[[Job, Path], Figures]] = {"few": few_labels, "distil": distilled, "setfit": against_setfit}


def jobs() -> Iterator[Job]:
    for seed in SEEDS:
        yield from (Job("few", data, rows, seed) for rows in (300, 2000) for data in SETS)
        yield Job("distil", "ag_news", ALL_ROWS, seed)
        yield Job("distil", "dbpedia14", 2000, seed)
        yield from (Job("setfit", data, 300, seed) for data in ("sst2", "ag_news"))


def results() -> list[dict[str, Any]]:
    return [json.loads(line) for line in RESULTS.read_text().splitlines()] if RESULTS.exists() else []


def do(job: Job, folder: Path) -> None:
    if job in {Job(*(row[name] for name in Job._fields)) for row in results()}:
        return
    figures = {name: round(value, 4) for name, value in KINDS[job.kind](job, folder).items()}
    machine = {"cpu": torch.cpu.get_capabilities()["cpu_name"], "threads": torch.get_num_threads(), "bf16": BF16}
    with RESULTS.open("a") as file:
        print(json.dumps(job._asdict() | figures | machine), file=file)
    print(job.name(), figures, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="For the models, whose runs resume, and for cached embeddings.")
    parser.add_argument("--only", default="", help="Do only the jobs that match, whose names are like few-sst2-300-0.")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    args.folder.mkdir(parents=True, exist_ok=True)
    for job in (job for job in jobs() if re.search(args.only, job.name())):
        try:
            with FileLock(args.folder / f"{job.name()}.lock", timeout=0):
                do(job, args.folder)
        except Timeout:  # Another process is at it.
            continue
    groups = pd.DataFrame(results()).drop(columns=["seed", "cpu", "threads", "bf16"]).groupby(["kind", "rows", "data"])
    print(groups.mean().assign(seeds=groups.size()).round(4).to_string(na_rep=""))
