"""Time each interface beside its peer: `python benchmarks/run.py [GROUP ...]`. It prints a Markdown table."""

import argparse
import re
from importlib import import_module

from harness import BF16, compare, machine

GROUPS = {
    "attention": "language_model",
    "training_step": "language_model",
    "trainer": "language_model",
    "forward": "language_model",
    "compiling": "language_model",
    "generation": "language_model",
    "classifier_training": "classifier",
    "prediction": "classifier",
    "distilled": "classifier",
    "study": "classifier",
    "surprisal": "analyses",
    "memories": "analyses",
    "suites": "analyses",
    "reading_times": "analyses",
    "data_preparation": "setting_up",
    "loading": "setting_up",
    "start_up": "setting_up",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"All by default: {', '.join(GROUPS)}.")
    parser.add_argument("--only", default="", help="Time only the cases whose name holds this.")
    parser.add_argument("--peer", default="", help="Time only the peers whose name matches this pattern.")
    args = parser.parse_args()
    print(f"{machine()}, training in {'bf16' if BF16 else 'fp32'}\n")
    print("| Case | Ours | Peer | Its speed | Ratio (range) | Peak GB, ours / peer |\n|---|---|---|---|---|---|")
    for group in args.groups or GROUPS:
        for case in getattr(import_module(GROUPS[group]), group)():
            case.peers = {name: side for name, side in case.peers.items() if re.search(args.peer, name)}
            for row in compare(case) if args.only in case.name and case.peers else ():
                print(row, flush=True)
