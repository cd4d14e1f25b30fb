"""Default noisy scoring against that of 0.1.0, at equal error: `python benchmarks/noisy_scoring.py FOLDER`.

Each side scores the same texts under several seeds, and its error is the spread between them. Squared error falls as
one over the time spent, so the ratio at equal error is that of seconds × squared error.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from harness import DATA, machine, run_script

from cogformers.train import train_lm

RELEASED = "1c662a5"
GPT2 = "openai-community/gpt2"
WINDOW = 127  # Ours by default. That of 0.1.0 ends in an untrained position, which would swell its error.


class Case(NamedTuple):
    name: str
    decay: float | None  # of GPT-2, or None for the trained model
    corpus: str
    texts: slice
    most_words: int | None
    seeds: int


CASES = (
    Case("GPT-2, θ = 0.05, 2 texts of Provo", 0.05, "provo", slice(10, 12), None, seeds=4),
    Case("GPT-2, θ = 0.05, 100 words of a story", 0.05, "natural_stories", slice(8, 9), 100, seeds=6),
    Case("Trained at λ = 0.01, 20 texts of Provo", None, "provo", slice(10, 30), None, seeds=6),
    Case("Trained at λ = 0.01, 2 Natural Stories", None, "natural_stories", slice(8, 10), None, seeds=4),
)


class Result(NamedTuple):
    seconds: float
    error: float  # between seeds, in bits: the root of the mean over words of the variance
    reported_error: float  # the same, of `surprisal_se`


def measure(case: Case, trained: Path, environment: dict[str, str]) -> Result:
    words = pd.read_csv(DATA / "reading" / f"{case.corpus}.tsv", sep="\t", keep_default_na=False)
    texts = [" ".join(text.word[: case.most_words]) for _, text in words.groupby("text_id")][case.texts]
    model = str(trained) if case.decay is None else GPT2
    job = {
        "model": model,
        "window": WINDOW if case.decay is None else 1024,
        "decay": case.decay,
        "texts": texts,
        "seeds": case.seeds,
    }
    found = run_script(sys.executable, "noisy_side.py", job, environment)
    variance = np.var(found["bits"], 0, ddof=1).mean()
    return Result(found["seconds"], variance**0.5, np.square(found["errors"]).mean() ** 0.5)


def unpack_release(folder: Path) -> None:
    archive = folder.absolute() / "released.zip"
    command = ["git", "archive", "--prefix=cogformers/", f"--output={archive}", RELEASED]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    shutil.unpack_archive(archive, folder / "released")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="For the released code, and for the trained model.")
    parser.add_argument("--only", default="", help="Time only the cases whose name holds this.")
    args = parser.parse_args()
    trained = args.folder / "tiny"
    if not (trained / "model.safetensors").exists():
        train_lm(DATA / "text" / "novels" / "train", trained, preset="tiny", penalty=0.01, max_steps=700)
    unpack_release(args.folder)
    print(machine(), end="\n\n")
    print("| Case | Seconds, ours / 0.1.0 | Error in bits | Ratio at equal error | Reported / true error |")
    print("|---|---|---|---|---|")
    for case in (case for case in CASES if args.only in case.name):
        ours = measure(case, trained, {})
        theirs = measure(case, trained, {"PYTHONPATH": str(args.folder.absolute() / "released")})
        ratio = theirs.seconds * theirs.error**2 / (ours.seconds * ours.error**2)
        print(
            f"| {case.name} | {ours.seconds:.1f} / {theirs.seconds:.1f} | {ours.error:.2g} / {theirs.error:.2g} "
            f"| {ratio:,.1f} | {ours.reported_error / ours.error:.2f} |",
            flush=True,
        )
