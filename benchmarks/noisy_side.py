"""One side of noisy_scoring.py, under whichever cogformers is first on the path. It reads and prints JSON."""

import json
import sys
import time
from functools import partial
from typing import Any

from transformers import AutoTokenizer

from cogformers import WMGPT2ForCausalLM
from cogformers.analysis import surprisal


def run(job: dict[str, Any]) -> dict[str, Any]:
    if job["decay"] is None:
        model = WMGPT2ForCausalLM.from_pretrained(job["model"])
    else:
        model = WMGPT2ForCausalLM.from_gpt2(job["model"], initial_decay=job["decay"])
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    score = partial(surprisal, model, tokenizer=tokenizer, window=job["window"])
    score(["Warm up."], samples=2)
    start = time.perf_counter()
    tables = [score(job["texts"], seed=seed) for seed in range(job["seeds"])]
    return {
        "seconds": (time.perf_counter() - start) / job["seeds"],
        "bits": [table.surprisal.tolist() for table in tables],
        "errors": [table.surprisal_se.tolist() for table in tables],
    }


if __name__ == "__main__":
    print(json.dumps(run(json.load(sys.stdin))))
