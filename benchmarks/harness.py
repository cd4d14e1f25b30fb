"""Timing our code beside its peers. Each side has a process of its own, and the two take turns."""

import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from cogformers.common.allocator import reusing_memory
from cogformers.common.hardware import fast_at_bf16

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BF16 = fast_at_bf16(DEVICE)  # Training is timed in the precision that the commands would take, on both sides.
DATA = Path(os.environ.get("COGFORMERS_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}  # as `reusing_memory` does

Job = Callable[[], Any]
Side = Callable[[], Job]  # sets up, untimed, and returns the job to time


def machine() -> str:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def run_script(python: str, script: str, job: dict[str, Any], environment: dict[str, str]) -> dict[str, Any]:
    """For a side that needs other packages than ours. It gets our threads and allocator setting, and speaks JSON."""
    alike = {"OMP_NUM_THREADS": str(torch.get_num_threads())} | KEEPING_MEMORY
    done = subprocess.run(
        [python, Path(__file__).with_name(script)],
        input=json.dumps(job),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | alike | environment,
        check=True,
    )
    return json.loads(done.stdout)


@dataclass
class Case:
    name: str
    amount: float  # of `unit` in one job
    unit: str
    ours: Side
    peers: dict[str, Side]
    warm_up: int = 1
    rounds: int = 3


@reusing_memory()  # for every side alike
def _serve(side: Side, connection: Connection) -> None:
    import transformers

    os.dup2(2, 1)  # Trainer prints its logs
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    connection.send("imported")
    connection.recv()
    job = side()
    connection.send("ready")
    while connection.recv():
        start = time.perf_counter()
        job()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        resident = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        connection.send((seconds, torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resident * 1024))


class Worker:
    def __init__(self, side: Side) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process, self.peak = context.Process(target=_serve, args=(side, theirs)), 0
        self.process.start()
        theirs.close()

    def set_up(self, warm_up: int) -> None:
        self.connection.send("set up")
        self.connection.recv()
        for _ in range(warm_up):
            self.time()

    def time(self) -> float:
        self.connection.send(True)
        seconds, self.peak = self.connection.recv()
        return seconds

    def stop(self) -> None:
        self.connection.send(False)
        self.process.join()


def compare(case: Case) -> Iterator[str]:
    """A row of a Markdown table for each peer: both speeds, the median of their ratios, and both peaks of memory."""
    ours, *peers = workers = [Worker(side) for side in (case.ours, *case.peers.values())]
    for worker in workers:  # nothing is timed while another process imports
        worker.connection.recv()
    ours.set_up(case.warm_up)
    for name, peer in zip(case.peers, peers, strict=True):
        peer.set_up(case.warm_up)
        times = [(ours.time(), peer.time()) for _ in range(case.rounds)]
        speeds = [case.amount / statistics.median(column) for column in zip(*times, strict=True)]
        ratios = sorted(theirs / mine for mine, theirs in times)
        shown = [f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}" for speed in speeds]
        yield (
            f"| {case.name} | {shown[0]} {case.unit}/s | {name} | {shown[1]} | {statistics.median(ratios):.2f} "
            f"({ratios[0]:.2f}–{ratios[-1]:.2f}) | {ours.peak / 1e9:.2f} / {peer.peak / 1e9:.2f} |"
        )
        peer.stop()
    ours.stop()
