"""The weights that a classifier's run ends with: the best evaluated ones, optionally of a moving average."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import TrainerCallback

FILE = "best_weights.safetensors"


class Score(NamedTuple):
    """Greater is better, and the second field breaks ties."""

    metric: float
    minus_loss: float


class BestWeights(TrainerCallback):
    """Keeps them in memory, so that it works whether or not checkpoints are saved.

    Args:
        horizon: the share of the run that the moving average spans, or 0 for no average.
    """

    def __init__(self, horizon: float) -> None:
        self.horizon = horizon
        self.clear()

    def clear(self) -> None:
        self.average: AveragedModel | None = None
        self.best: list[Tensor] = []
        self.best_score = Score(-math.inf, -math.inf)
        self.best_step = 0

    def on_step_end(self, args: Any, state: Any, control: Any, model: nn.Module, **kwargs: Any) -> None:
        if not self.horizon:
            return
        if self.average is None:
            self._start_average(list(model.parameters()))
            return
        # Early in the run the newest weights count for more, so that the random start is soon forgotten.
        share = min(max(1 / (self.horizon * state.max_steps), 2 / (state.global_step + 1)), 1)
        self.average.multi_avg_fn = get_ema_multi_avg_fn(decay=1 - share)
        self.average.update_parameters(nn.ParameterList(model.parameters()))

    @contextmanager
    def averaged(self, model: nn.Module) -> Iterator[None]:
        """Let the model have the average weights for a while."""
        own = _copies(model) if self.average is not None else []
        _assign(model, self._average_weights())
        try:
            yield
        finally:
            _assign(model, own)

    def offer(self, model: nn.Module, score: Score, step: int) -> None:
        if score > self.best_score and not any(map(math.isnan, score)):
            self.best = _copies(model)
            self.best_score = score
            self.best_step = step

    def finish(self, model: nn.Module) -> int | None:
        """Give the model the weights to keep, and return the step at which they were evaluated, if any."""
        step = self.best_step if self.best else None
        _assign(model, self.best or self._average_weights())
        self.clear()
        return step

    def save(self, checkpoint: Path) -> None:
        tensors = {f"average.{index}": weight for index, weight in enumerate(self._average_weights())}
        tensors |= {f"best.{index}": weight for index, weight in enumerate(self.best)}
        tensors["score"] = torch.tensor([*self.best_score, self.best_step], dtype=torch.float64)
        save_file(tensors, checkpoint / FILE)

    def load(self, checkpoint: Path, device: torch.device) -> None:
        if not (checkpoint / FILE).exists():
            return
        tensors = load_file(checkpoint / FILE)

        def stored(name: str) -> list[Tensor]:
            count = sum(key.startswith(name) for key in tensors)
            return [tensors[f"{name}.{index}"].to(device, copy=True) for index in range(count)]

        if stored("average"):
            self._start_average(stored("average"))
        self.best = stored("best")
        if self.best:
            metric, minus_loss, step = tensors["score"].tolist()
            self.best_score = Score(metric, minus_loss)
            self.best_step = int(step)

    def _start_average(self, weights: list[Any]) -> None:
        """An average of the weights alone, since a model under accelerate or FSDP cannot always be copied."""
        parameters = nn.ParameterList(weights)
        self.average = AveragedModel(parameters)
        self.average.update_parameters(parameters)  # The first update only copies.

    def _average_weights(self) -> list[Tensor]:
        return [] if self.average is None else [weight.detach() for weight in self.average.parameters()]


def _copies(model: nn.Module) -> list[Tensor]:
    return [weight.detach().clone() for weight in model.parameters()]


@torch.no_grad()
def _assign(model: nn.Module, values: list[Tensor]) -> None:
    if values:
        for weight, value in zip(model.parameters(), values, strict=True):
            weight.copy_(value)
