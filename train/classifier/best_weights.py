"""The weights that a classifier's run ends with: the best evaluated ones, optionally of a moving average."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import TrainerCallback

FILE = "best_weights.safetensors"


class BestWeights(TrainerCallback):
    """Keeps them in memory, so that it works whether or not checkpoints are saved.

    Args:
        horizon: the share of the run that the moving average spans, or 0 for no average.
    """

    def __init__(self, horizon: float) -> None:
        self.horizon = horizon
        self.clear()

    def clear(self) -> None:
        self.average: list[Tensor] = []
        self.best: list[Tensor] = []
        self.score = [-math.inf, 0.0]  # of the best weights, and last their step

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, model: nn.Module, **kwargs: Any) -> None:
        if self.horizon:
            self.average = self.average or _copies(model)
            share = min(max(1 / (self.horizon * state.max_steps), 2 / (state.global_step + 1)), 1)
            torch._foreach_lerp_(self.average, [*model.parameters()], share)

    @contextmanager
    def averaged(self, model: nn.Module) -> Iterator[None]:
        """Let the model have the average weights for a while."""
        own = _copies(model) if self.average else []
        _assign(model, self.average)
        try:
            yield
        finally:
            _assign(model, own)

    def offer(self, model: nn.Module, score: list[float], step: int) -> None:
        if score > self.score[:-1] and not any(map(math.isnan, score)):
            self.best, self.score = _copies(model), [*score, step]

    def finish(self, model: nn.Module) -> int | None:
        """Give the model the weights to keep, and return the step at which they were evaluated."""
        step = int(self.score[-1]) if self.best else None
        _assign(model, self.best or self.average)
        self.clear()
        return step

    def save(self, checkpoint: Path) -> None:
        tensors = {f"{name}.{i}": t for name in ("average", "best") for i, t in enumerate(getattr(self, name))}
        save_file(tensors | {"score": torch.tensor(self.score, dtype=torch.float64)}, checkpoint / FILE)

    def load(self, checkpoint: Path, device: torch.device) -> None:
        if (checkpoint / FILE).exists():
            tensors = load_file(checkpoint / FILE)
            for name in ("average", "best"):
                count = sum(key.startswith(name) for key in tensors)
                setattr(self, name, [tensors[f"{name}.{index}"].to(device, copy=True) for index in range(count)])
            self.score = tensors["score"].tolist()


def _copies(model: nn.Module) -> list[Tensor]:
    return [weight.detach().clone() for weight in model.parameters()]


@torch.no_grad()
def _assign(model: nn.Module, values: list[Tensor]) -> None:
    for weight, value in zip(model.parameters(), values, strict=bool(values)):
        weight.copy_(value)
