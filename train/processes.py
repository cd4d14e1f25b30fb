"""This process among those that `torchrun` or `accelerate launch` started."""

from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
from accelerate import PartialState
from torch import distributed
from transformers import TrainingArguments

from ..errors import InputError
from .options import TrainOptions

# For waits on honest work, such as an upload. A process that dies ends the wait at once.
PATIENCE = timedelta(days=7)


def start_processes(options: TrainOptions) -> None:
    """Join the other processes. The first to do so fixes the timeout, and that would not be Trainer."""
    seconds = options.arguments.get("ddp_timeout", TrainingArguments.ddp_timeout)
    if not isinstance(seconds, int | float) or seconds <= 0:
        raise InputError(f"ddp_timeout must be a number of seconds, not {seconds!r}.")
    PartialState(
        cpu=options.device == "cpu" or not torch.accelerator.is_available(), timeout=timedelta(seconds=seconds)
    )


def process_count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


@lru_cache(maxsize=1)
def _patient_group(world: Any) -> Any:
    return distributed.new_group(backend="gloo", timeout=PATIENCE)


def on_main_process(work: Callable[[], Any]) -> Any:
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
    distributed.init_process_group("gloo", timeout=PATIENCE)
    distributed.barrier()
    distributed.destroy_process_group()
