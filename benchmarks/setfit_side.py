"""SetFit's side of accuracy.py, for an environment of its own. It reads its job as JSON, and prints its figures."""

import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from typing import Any

import torch
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

# Pairs for each row, as in SetFit's paper. Its default is every pair, which at 300 rows is four to six times as many.
ITERATIONS = 20


def run(job: dict[str, Any]) -> dict[str, float]:
    start = time.perf_counter()
    model = SetFitModel.from_pretrained(job["model"], device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            output_dir=folder, num_iterations=ITERATIONS, seed=job["seed"], save_strategy="no", report_to="none"
        )
        with torch.autocast("cpu", torch.bfloat16, enabled=job["bf16"], cache_enabled=False):
            trainer = Trainer(model, args, train_dataset=Dataset.from_dict(job["train"]))
            trainer.train_embeddings(job["train"]["text"], job["train"]["label"], args=args)
        trainer.train_classifier(job["train"]["text"], job["train"]["label"], args=args)
    seconds = time.perf_counter() - start
    is_right = model.predict(job["test"]["text"], as_numpy=True) == job["test"]["label"]
    return {"accuracy": float(is_right.mean()), "seconds": seconds}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        figures = run(json.load(sys.stdin))
    print(json.dumps(figures))
