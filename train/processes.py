"""This process among those that `torchrun` or `accelerate launch` started."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache
from itertools import count
from typing import Any, TypeVar

from accelerate import PartialState
from torch import distributed
from transformers import TrainingArguments

from ..errors import InputError
from .recipe import Recipe

# For waits on honest work, such as an upload. If a process dies, the launcher ends the others.
PATIENCE = timedelta(days=7)
Result = TypeVar("Result")
_waits = count()


def start_processes(recipe: Recipe) -> None:
    """Join the other processes. The first to do so fixes the timeout, and that would not be Trainer."""
    seconds = recipe.arguments.get("ddp_timeout", TrainingArguments.ddp_timeout)
    if not isinstance(seconds, int | float) or seconds <= 0:
        raise InputError(f"ddp_timeout must be a number of seconds, not {seconds!r}.")
    PartialState(cpu=recipe.device.type == "cpu", timeout=timedelta(seconds=seconds))


def process_count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


@lru_cache(maxsize=1)
def _patient_group(world: Any) -> Any:
    group = distributed.new_group(timeout=PATIENCE)
    distributed.barrier(group)  # NCCL connects at first use, under the shorter timeout.
    return group


def on_main_process(work: Callable[[], Result]) -> Result:
    """Do work once, however long it takes, and give every process its result or its InputError."""
    if process_count() == 1:
        return work()
    group = _patient_group(distributed.group.WORLD)
    outcome: list[Any] = [None]
    if distributed.get_rank() == 0:
        try:
            outcome = [work()]
        except InputError as error:
            outcome = [error]
    distributed.broadcast_object_list(outcome, src=0, group=group)
    if isinstance(outcome[0], InputError):
        raise outcome[0]
    return outcome[0]


def leave_processes() -> None:
    """End the process group together. Left to the interpreter's exit, it sometimes aborts."""
    if distributed.is_initialized():
        distributed.barrier(_patient_group(distributed.group.WORLD))
        _patient_group.cache_clear()
        distributed.destroy_process_group()


def wait_for_other_nodes() -> None:
    """Once all the processes of one node have ended, torchrun gives the other nodes only five minutes."""
    store, rank, processes = next(distributed.rendezvous("env://", timeout=PATIENCE))
    store = distributed.PrefixStore(f"cogformers/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_waits)}", store)
    store.set(f"done/{rank}", "")
    store.wait([f"done/{other}" for other in range(processes)], PATIENCE)
    store.set(f"leaving/{rank}", "")
    if rank == 0:  # It may be the one that holds the store.
        store.wait([f"leaving/{other}" for other in range(processes)], PATIENCE)
