"""Each command at a usual input and at ten times that: `python benchmarks/scaling.py FOLDER [COMMAND ...]`.

The models are tiny, so that what surrounds them shows. Times include start-up.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import yaml
from harness import DATA, machine


class Case(NamedTuple):
    size: int
    unit: str
    table: Callable[[int], pd.DataFrame]  # of that size, which is saved as in.csv
    command: str


def news(rows: int) -> pd.DataFrame:
    """Past the set's 20,000 rows, it repeats."""
    table = pd.read_json(DATA / "classification" / "ag_news" / "train.jsonl.gz", lines=True)
    return table.iloc[np.arange(rows) % len(table)]


def words(count: int) -> pd.DataFrame:
    """A word a row, with made-up reading times."""
    table = news(count // 20).reset_index(drop=True).text.str.split().explode().head(count).rename("word")
    times = np.random.default_rng(0).lognormal(5.7, 0.3, count)
    return table.rename_axis("text_id").reset_index().assign(time=times)


def _openings(count: int) -> list[list[str]]:
    texts = (text.split() for text in news(2 * count).text)
    return [text[:10] for text in ([word for word in text if word.isalpha()] for text in texts) if len(text) > 9][
        :count
    ]


def pairs(count: int) -> pd.DataFrame:
    rows = [(" ".join(good), " ".join([*good[:5], "the", *good[5:]])) for good in _openings(count)]
    return pd.DataFrame(rows, columns=["sentence_good", "sentence_bad"])


def items(count: int) -> pd.DataFrame:
    rows = [
        (item, condition, " ".join([*text[:3], *extra, *text[3:6], f"*{text[6]}*", *text[7:]]))
        for item, text in enumerate(_openings(count))
        for condition, extra in (("short", []), ("long", ["that", "was"]))
    ]
    return pd.DataFrame(rows, columns=["item", "condition", "sentence"])


CASES = {
    "surprisal": Case(20_000, "words", words, "surprisal {lm} in.csv --output out.tsv"),
    "reading-times": Case(10_000, "words", words, "reading-times {lm} --data in.csv --language en"),
    "effects": Case(500, "items", items, "effects {lm} --data in.csv --contrast long short"),
    "suites": Case(2000, "pairs", pairs, "suites {lm} --data in.csv"),
    "predict": Case(5000, "rows", news, "predict {classifier} in.csv --output out.tsv"),
    "evaluate": Case(2000, "rows", news, "evaluate {classifier} in.csv --report out"),
    "inspect": Case(300, "prompts", news, "inspect {lm} --prompts in.csv --output out"),
    "train lm": Case(1000, "texts", news, "train lm --preset tiny --data in.csv --output out"),
    "train classifier": Case(1000, "rows", news, "train classifier --epochs 1 --data in.csv --output out"),
    "study": Case(300, "rows", news, "study study.yaml --output out"),
}
STUDY = {
    "task": "classifier",
    "datasets": {"news": {"data": "in.csv"}},
    "conditions": ["tca", "tca-rms"],
    "seeds": [0, 1],
    "settings": {"epochs": 1},
}


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def run(command: str, table: pd.DataFrame) -> Cost:
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        table.to_csv(Path(folder, "in.csv"), index=False)
        Path(folder, "study.yaml").write_text(yaml.safe_dump(STUDY))
        start = time.perf_counter()
        program = [sys.executable, "-m", "cogformers", *shlex.split(command)]
        _, status, usage = os.wait4(subprocess.Popen(program, cwd=folder, stdout=log, stderr=log).pid, 0)
        if status:
            raise RuntimeError(Path(log.name).read_text())
        return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="For the two models.")
    parser.add_argument("commands", nargs="*", metavar="COMMAND", help=f"All by default: {', '.join(CASES)}.")
    args = parser.parse_args()
    models = {name: shlex.quote(str(args.folder.absolute() / name)) for name in ("lm", "classifier")}
    if not (args.folder / "classifier").exists():
        run(f"train lm --preset tiny --no-noise --data in.csv --max-steps 20 --output {models['lm']}", news(3000))
        run(f"train classifier --data in.csv --max-steps 20 --output {models['classifier']}", news(3000))
    print(f"{machine()}\n\n| Command | Input | Seconds | At ten times | Peak GB | At ten times |\n{'|---' * 6}|")
    for name in args.commands or CASES:
        case = CASES[name]
        usual, tenfold = (run(case.command.format(**models), case.table(case.size * times)) for times in (1, 10))
        print(
            f"| `{name}` | {case.size:,} {case.unit} | {usual.seconds:.1f} | {tenfold.seconds:.1f} "
            f"| {usual.gigabytes:.2f} | {tenfold.gigabytes:.2f} |",
            flush=True,
        )
