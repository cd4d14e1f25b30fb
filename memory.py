"""The memory limit: the forgetting curve, its parameters and its cost. This file is copied into checkpoints.

A value at distance n is remembered with precision τ(n). Attention sees only the tables that a curve makes of that, so
a new curve is a subclass of `Curve`, an entry in `CURVES`, and its name in the config.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ExponentialForm(NamedTuple):
    """The paper's curve as a formula, which the fused kernel evaluates faster than it could read a table."""

    decay: Tensor  # θ, [heads]
    base_precision: float
    precision_floor: float


class Tables(NamedTuple):
    """What one layer's attention needs to know of its memory."""

    variance: Tensor  # w(n), [heads, distances]
    exponential_form: ExponentialForm | None = None


@dataclass(frozen=True)
class Curve:
    """A forgetting curve. In each method, `decay` is θ for any number of heads."""

    base_precision: float  # τ0
    precision_floor: float

    def retention(self, decay: Tensor, distance: Tensor) -> Tensor:
        """τ(n) / τ0, which falls from 1 at distance 0."""
        raise NotImplementedError

    def precision(self, decay: Tensor, length: int) -> Tensor:
        """τ(n) for each head and each distance below `length`."""
        distance = torch.arange(length, device=decay.device, dtype=decay.dtype)
        return self.base_precision * self.retention(decay[..., None], distance)

    def tables(self, decay: Tensor, length: int) -> Tables:
        return Tables(variance=1 / (self.precision(decay, length) + self.precision_floor))

    def cost(self, decay: Tensor, length: int) -> Tensor:
        """The mean of τ over the heads, and over all pairs of different positions in a text of that length."""
        distance = torch.arange(1, length, device=decay.device, dtype=decay.dtype)
        share_of_pairs = (length - distance) / (length * (length - 1) / 2)
        precision = self.precision(decay, length)[..., 1:]
        return (share_of_pairs * precision).sum(-1).mean()

    def span(self, decay: Tensor, variance: Tensor, longest: int) -> Tensor:
        """The distance, up to `longest`, at which each head's noise reaches that variance. It is found by bisection."""
        near = torch.zeros_like(decay)
        far = torch.full_like(decay, longest)
        for _ in range(50):
            middle = (near + far) / 2
            precision = self.base_precision * self.retention(decay, middle) + self.precision_floor
            is_remembered = precision > 1 / variance
            near = torch.where(is_remembered, middle, near)
            far = torch.where(is_remembered, far, middle)
        return far


class Exponential(Curve):
    """The paper's curve: τ(n) = τ0 · exp(−θ n)."""

    def retention(self, decay: Tensor, distance: Tensor) -> Tensor:
        return torch.exp(-decay * distance)

    def tables(self, decay: Tensor, length: int) -> Tables:
        form = ExponentialForm(decay, self.base_precision, self.precision_floor)
        return Tables(super().tables(decay, length).variance, form)


class PowerLaw(Curve):
    """Ours: τ(n) = τ0 · (1 + n)^−θ."""

    def retention(self, decay: Tensor, distance: Tensor) -> Tensor:
        return (1 + distance) ** -decay


CURVES = {"exponential": Exponential, "power": PowerLaw}


def forgetting_curve(config: Any) -> Curve:
    name = getattr(config, "curve", "exponential")  # The code in a checkpoint of format 1 knows no other.
    return CURVES[name](config.base_precision, config.precision_floor)


class Abilities(NamedTuple):
    """What a model's memory asks of the code that runs it."""

    is_sampled: bool  # Each pass draws noise, so predictions must be averaged.
    is_trainable: bool  # It has a θ that changes the predictions.
    is_penalised: bool  # λ · cost belongs in the loss.


def abilities(config: Any) -> Abilities:
    """Those of any model, by its config. A model of another kind has none of them."""
    is_sampled = bool(getattr(config, "memory_noise", False))
    is_trainable = is_sampled and hasattr(config, "initial_decay")
    is_penalised = is_trainable and config.precision_penalty > 0
    return Abilities(is_sampled, is_trainable, is_penalised)


class MemoryDecay(nn.Module):
    """θ = softplus(raw) for every layer and head. It is frozen until the model's `learn_decay`."""

    def __init__(self, layers: int, heads: int) -> None:
        super().__init__()
        self.raw_decay = nn.Parameter(torch.empty(layers, heads), requires_grad=False)

    def forward(self) -> Tensor:
        return decay_from_raw(self.raw_decay)

    @torch.no_grad()
    def set(self, decay: Tensor) -> None:
        self.raw_decay.copy_(raw_from_decay(decay))


def decay_from_raw(raw: Tensor) -> Tensor:
    return F.softplus(raw.to(torch.promote_types(raw.dtype, torch.float32)))


def raw_from_decay(decay: Tensor) -> Tensor:
    return decay + torch.log(-torch.expm1(-decay))
