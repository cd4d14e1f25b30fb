"""What comes before the work: preparing data, loading from remote code, and starting the command."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from harness import DATA, Case, Job
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from cogformers import WMGPT2Config, WMGPT2ForCausalLM

GPT2 = "openai-community/gpt2"


def _prepare(ours: bool, files: list[str]) -> Job:
    import datasets

    from cogformers.train.lm.data import LMData
    from cogformers.train.lm.options import LMOptions
    from cogformers.train.lm.recipe import resolve

    datasets.disable_progress_bars()

    def blocks(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        ids = list(chain.from_iterable(batch["input_ids"]))
        return {"input_ids": [ids[start : start + 512] for start in range(0, len(ids) - 511, 512)]}

    def job() -> None:
        with tempfile.TemporaryDirectory() as cache:
            if ours:
                LMData(files, (), resolve(LMOptions(tokenizer=GPT2, context=512))).prepare(Path(cache))
                return
            tokenizer, lines = AutoTokenizer.from_pretrained(GPT2), datasets.Dataset.from_text(files, cache_dir=cache)
            tokens = lines.map(
                lambda rows: {"input_ids": tokenizer(rows["text"]).input_ids}, batched=True, remove_columns="text"
            )
            tokens.map(blocks, batched=True)

    return job


def data_preparation() -> Iterator[Case]:
    files = [str(path) for path in sorted((DATA / "text" / "novels" / "train").iterdir())]
    for count in (3, 30):
        peers: Any = {"`datasets`, two `map` calls": partial(_prepare, False, files[:count])}
        yield Case(
            f"data preparation, {count} novels", count, "novels", partial(_prepare, True, files[:count]), peers, 0, 2
        )


def _load(ours: bool) -> Job:
    folder = tempfile.TemporaryDirectory()
    (WMGPT2ForCausalLM(WMGPT2Config()) if ours else GPT2LMHeadModel(GPT2Config())).save_pretrained(folder.name)
    code = "import sys, transformers as t; t.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)"
    return lambda: subprocess.run([sys.executable, "-c", code, folder.name], check=True, capture_output=True)


def loading() -> Iterator[Case]:
    peers: Any = {"built-in GPT-2": partial(_load, False)}
    yield Case("loading remote code in a new process", 1, "loads", partial(_load, True), peers, rounds=2)


def _start(program: str, *arguments: str) -> Job:
    return partial(subprocess.run, [Path(sys.executable).with_name(program), *arguments], capture_output=True)


def start_up() -> Iterator[Case]:
    peers: Any = {"`hf --help`": partial(_start, "hf", "--help")}
    for name, line in (("`--help`", "--help"), ("a mistyped path", "train lm --data absent.txt --output unused")):
        yield Case(name, 1, "starts", partial(_start, "cogformers", *line.split()), peers, rounds=5)
