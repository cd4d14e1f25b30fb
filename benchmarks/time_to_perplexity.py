"""How soon the default `tiny` model, with its noise, reaches the perplexity of a noise-free one trained with AdamW.

The peer is the `tiny` preset's whole run without noise under the paper's recipe, which was the default of 0.1.0. Our
schedule ends where its run does, so runs of growing length are tried, and the first to reach that perplexity counts.
Each time is that of a whole command: start-up, tokenizer, training, evaluation and saving.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from harness import DATA, machine

NOVELS = DATA / "text" / "novels"
EPOCHS = (0.4, 0.5, 0.7, 1.0)


class Outcome(NamedTuple):
    perplexity: float
    seconds: float


def train(*options: str) -> Outcome:
    data = ["--data", str(NOVELS / "train"), "--validation", str(NOVELS / "validation")]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "cogformers", "train", "lm", "--preset", "tiny", "--output", folder]
        start = time.perf_counter()
        subprocess.run([*command, *data, *options], check=True)
        seconds = time.perf_counter() - start
        return Outcome(json.loads(Path(folder, "all_results.json").read_bytes())["eval_perplexity"], seconds)


def main() -> None:
    print(machine(), end="\n\n")
    print("| Run | Perplexity | Seconds | Share of the peer's time |\n|---|---|---|---|")
    peer = train("--no-noise", "--recipe", "paper")
    print(f"| no noise, the paper's recipe, 1 epoch | {peer.perplexity:.1f} | {peer.seconds:.0f} | 1 |", flush=True)
    for epochs in EPOCHS:
        ours = train("--epochs", str(epochs))
        share = ours.seconds / peer.seconds
        print(
            f"| the default, {epochs} epochs | {ours.perplexity:.1f} | {ours.seconds:.0f} | {share:.2f} |", flush=True
        )
        if ours.perplexity <= peer.perplexity:
            return


if __name__ == "__main__":
    main()
