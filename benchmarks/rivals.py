"""What a user with few labels would try instead of us. Each rival's settings are chosen on validation rows."""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from harness import run_script
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoTokenizer

from cogformers.classification.baseline import Baseline
from cogformers.common.files import atomic, digest
from cogformers.common.inference import batches_by_length, for_inference

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MAX_LENGTH = 512  # as ours


def _texts(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.drop(columns="label")


def tf_idf_accuracy(train: pd.DataFrame, validation: pd.DataFrame, test: pd.DataFrame) -> float:
    """The best of single words and word pairs, at three strengths of the SVM."""
    names = sorted(set(train.label) | set(validation.label) | set(test.label))

    def targets(rows: pd.DataFrame) -> np.ndarray:
        return rows.label.map(names.index).to_numpy()

    def accuracy(model: Baseline, rows: pd.DataFrame) -> float:
        return float(model.are_right(_texts(rows), targets(rows)).mean())

    models = [Baseline(_texts(train), targets(train), words, c) for words in (1, 2) for c in (0.1, 1, 10)]
    return accuracy(max(models, key=lambda model: accuracy(model, validation)), test)


def frozen_accuracy(train: pd.DataFrame, validation: pd.DataFrame, test: pd.DataFrame, cache: Path) -> float:
    """Logistic regression on MiniLM's sentence embeddings. A pair u, v has the features u, v, |u − v| and u · v."""

    def features(rows: pd.DataFrame) -> np.ndarray:
        u, *second = (_embeddings(rows[column].tolist(), cache) for column in _texts(rows))
        return np.hstack([u, *(part for v in second for part in (v, np.abs(u - v), u * v))])

    known = features(train)
    held_out = features(validation)
    models = [LogisticRegression(C=c, max_iter=1000).fit(known, train.label) for c in (0.1, 0.3, 1, 3, 10, 30, 100)]
    best = max(models, key=lambda model: model.score(held_out, validation.label))
    return float(best.score(features(test), test.label))


def setfit_run(train: pd.DataFrame, test: pd.DataFrame, seed: int, bf16: bool) -> dict[str, float]:
    """Its accuracy and its time, with our precision, threads and allocator setting, under $SETFIT_PYTHON."""
    job = {"model": MINILM, "train": train.to_dict("list"), "test": test.to_dict("list"), "seed": seed, "bf16": bf16}
    return run_script(os.environ.get("SETFIT_PYTHON", sys.executable), "setfit_side.py", job, {})


@torch.no_grad()
def _embeddings(texts: list[str], cache: Path) -> np.ndarray:
    """The mean of the last states, scaled to length 1, as sentence-transformers gives it."""
    stored = cache / f"{digest(texts)}.npy"
    if stored.exists():
        return np.load(stored)
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    model = for_inference(AutoModel.from_pretrained(MINILM))
    ids = tokenizer(texts, truncation=True, max_length=MAX_LENGTH).input_ids
    sums = torch.empty(len(texts), model.config.hidden_size)
    for indices in batches_by_length(list(map(len, ids)), 2048):
        batch = tokenizer.pad({"input_ids": [ids[index] for index in indices]}, return_tensors="pt")
        sums[indices] = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
    embeddings = torch.nn.functional.normalize(sums).numpy()
    with atomic(stored) as scratch, scratch.open("wb") as file:
        np.save(file, embeddings)
    return embeddings
