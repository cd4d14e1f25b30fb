"""The memory limits: their equations, parameters and cost. This file is copied into checkpoints.

With s the attention scores and n the distance from query to key, each memory is three tables over distance for each
head: a bias b, a gain r and a variance w.

    a = softmax(s + b(n))        z = μ + Σ a r(n) (v − μ) + σ ε        σ² = Σ a² w(n)

The paper's noisy memory has only w = 1 / (τ(n) + floor), where τ is a forgetting curve. A new curve is a subclass of
`Curve`, an entry in `CURVES`, and its name in the config.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Cache
from transformers import initialization as init
from transformers.utils import logging

from .fast_ops import fusing
from .modeling_common import CogformersModel, Layout, at_least_fp32, find_layout, none_if_unpadded, sharing_weights

logger = logging.get_logger("transformers.cogformers")

UNSET = -1.0  # fills the values' variances until they are measured


class ExponentialForm(NamedTuple):
    """The paper's curve as a formula, which the fused kernel evaluates faster than it could read a table."""

    decay: Tensor  # θ, [heads]
    base_precision: float
    precision_floor: float
    noise_scale: Tensor | None = None  # a factor on each head's σ


class Tables(NamedTuple):
    """What one layer's attention needs to know of its memory. A table is [heads, distances], and None has no effect."""

    variance: Tensor | None = None  # w(n)
    bias: Tensor | None = None  # b(n)
    gain: Tensor | None = None  # r(n)
    mean: Tensor | None = None  # μ, [heads, head size]
    keep_first: bool = False  # whether a text's first token counts as at distance 0
    reach: int | None = None  # a family's own sliding window: how many keys a query sees
    exponential_form: ExponentialForm | None = None


class ValueStatistics(NamedTuple):
    """Of each head's values over the tokens of a text, for one layer or with a first dimension for all."""

    mean: Tensor  # μ, [heads, head size]
    variance: Tensor  # S², [heads], as the mean over a head's dimensions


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
        return super().tables(decay, length)._replace(exponential_form=form)


class PowerLaw(Curve):
    """Ours: τ(n) = τ0 · (1 + n)^−θ."""

    def retention(self, decay: Tensor, distance: Tensor) -> Tensor:
        return (1 + distance) ** -decay


CURVES = {"exponential": Exponential, "power": PowerLaw}


def forgetting_curve(config: Any) -> Curve:
    name = getattr(config, "curve", "exponential")  # The code in a checkpoint of format 1 knows no other.
    return CURVES[name](config.base_precision, config.precision_floor)


def _noisy(config: Any, decay: Tensor, values: Any, distance: Tensor) -> Tables:
    """The paper's memory. With `relative_noise` (ours), precision is in units of the head's own 1 / S²."""
    tables = forgetting_curve(config).tables(decay, len(distance))
    if not config.relative_noise:
        return tables
    form = tables.exponential_form and tables.exponential_form._replace(noise_scale=values.variance.sqrt())
    return Tables(variance=tables.variance * values.variance[:, None], exponential_form=form)


def _fading(config: Any, decay: Tensor, values: Any, distance: Tensor) -> Tables:
    """Ours: the best linear guess of a value from a noisy trace. What is forgotten falls back on the mean."""
    gain = (1 / (1 + distance / config.half_life)).expand(len(decay), -1)
    variance = gain * (1 - gain) * values.variance[:, None] if config.memory_noise else None
    return Tables(variance=variance, gain=gain, mean=values.mean)


def _alibi(config: Any, decay: Tensor, values: Any, distance: Tensor) -> Tables:
    """Press et al. 2022; Clark, Oh and Schuler 2025. Each head has its own linear bias toward recent tokens."""
    heads = len(decay)
    head_number = torch.arange(1, heads + 1, device=decay.device, dtype=decay.dtype)
    slopes = config.alibi_slope * 2 ** (-8 * head_number / heads)
    return Tables(bias=-slopes[:, None] * distance)


def _fleeting(config: Any, decay: Tensor, values: Any, distance: Tensor) -> Tables:
    """Thamma and Heilbron 2025. A few tokens are kept in full, and the others fade to nothing at distance L."""
    echoic = config.echoic_span
    faded = ((distance - echoic + 1) / (config.fleeting_length - echoic)).clamp(0, 1)
    gain = 1 - faded ** (1 / (math.e * config.fleeting_alpha))
    return Tables(gain=gain.expand(len(decay), -1))


MEMORIES = {"noisy": _noisy, "fading": _fading, "alibi": _alibi, "fleeting": _fleeting}


def memory_kind(config: Any) -> str:
    """That of any model, by its config: a name in `MEMORIES`, or "none"."""
    if not hasattr(config, "initial_decay"):
        return "none"
    kind = getattr(config, "memory", "noisy")  # The code in a checkpoint of format 1 knows no other.
    return "none" if kind == "noisy" and not config.memory_noise else kind


class Abilities(NamedTuple):
    """What a model's memory asks of the code that runs it."""

    is_sampled: bool  # Each pass draws noise, so predictions must be averaged.
    is_trainable: bool  # It has a θ that changes the predictions.
    is_penalised: bool  # λ · cost belongs in the loss.
    needs_calibration: bool  # It needs the mean and the variance of the values.


def abilities(config: Any) -> Abilities:
    """Those of any model, by its config. A model of another kind has none of them."""
    kind = memory_kind(config)
    return Abilities(
        is_sampled=kind in ("noisy", "fading") and config.memory_noise,
        is_trainable=kind == "noisy",
        is_penalised=kind == "noisy" and config.precision_penalty > 0,
        needs_calibration=kind == "fading" or (kind == "noisy" and getattr(config, "relative_noise", False)),
    )


class MemoryParameters(nn.Module):
    """θ = softplus(raw) for every layer and head, which is frozen until `learn_decay`, and the values' statistics."""

    value_mean: Tensor
    value_variance: Tensor

    def __init__(self, config: Any, layers: int, heads: int, value_size: int) -> None:
        super().__init__()
        self.raw_decay = nn.Parameter(torch.empty(layers, heads), requires_grad=False)
        self.has_statistics = abilities(config).needs_calibration
        self.was_checked = False
        if self.has_statistics:
            self.register_buffer("value_mean", torch.zeros(layers, heads, value_size))
            self.register_buffer("value_variance", torch.full((layers, heads), UNSET))

    def forward(self) -> Tensor:
        return decay_from_raw(self.raw_decay)

    @torch.no_grad()
    def set(self, decay: Tensor) -> None:
        self.raw_decay.copy_(raw_from_decay(decay))

    def set_statistics(self, values: ValueStatistics) -> None:
        self.value_mean.copy_(values.mean)
        self.value_variance.copy_(values.variance)

    def is_calibrated(self) -> bool:
        return self.has_statistics and bool(self.value_variance.min() >= 0)

    @torch.compiler.assume_constant_result
    def require_calibration(self) -> None:
        if not self.was_checked and not self.is_calibrated():
            raise ValueError("This memory needs the size of the values. Call `calibrate_memory(token ids of a text)`.")
        self.was_checked = True  # Looking stalls a GPU, so it is done once.


def layer_tables(config: Any, memory: MemoryParameters, layer: int, length: int, device: torch.device) -> Tables:
    """A layer's tables, for the distances below `length`."""
    kind = memory_kind(config)
    if kind == "none":
        return Tables()
    decay = memory()[layer].to(device)
    values = None
    if abilities(config).needs_calibration:
        memory.require_calibration()
        values = ValueStatistics(memory.value_mean[layer].to(decay), memory.value_variance[layer].to(decay))
    distance = torch.arange(length, device=device, dtype=decay.dtype)
    return MEMORIES[kind](config, decay, values, distance)._replace(keep_first=config.keep_first)


def decay_from_raw(raw: Tensor) -> Tensor:
    return F.softplus(raw.to(torch.promote_types(raw.dtype, torch.float32)))


def raw_from_decay(decay: Tensor) -> Tensor:
    return decay + torch.log(-torch.expm1(-decay))


class ValueProbe:
    """Measures the values of one forward pass, at the tokens that are `counted`, [batch, length]."""

    def __init__(self, counted: Tensor, lifts_limit: bool) -> None:
        self.counted = counted
        self.lifts_limit = lifts_limit  # whether the pass has a perfect memory
        self.layers: list[ValueStatistics] = []

    def see(self, v: Tensor) -> None:
        values = at_least_fp32(v).transpose(1, 2)[self.counted.to(v.device)]  # [tokens, heads, head size]
        variance, mean = torch.var_mean(values, 0, correction=0)
        self.layers.append(ValueStatistics(mean.to(self.counted.device), variance.mean(-1).to(self.counted.device)))

    def statistics(self) -> ValueStatistics:
        return ValueStatistics(*map(torch.stack, zip(*self.layers, strict=True)))


class Placement(NamedTuple):
    keys: int  # the new tokens and the cached ones
    layout: Layout | None
    position_ids: Tensor


class MemoryModel(CogformersModel):
    """What WMGPT2 and the wrapper of other families have in common."""

    returns_attentions = True  # whatever `attn_implementation` is
    fusing = staticmethod(fusing)  # A checkpoint's own code has its own switch.
    was_loaded = False  # `name_or_path` cannot tell, since a new model takes it from a loaded config
    _skip_keys_device_placement = ["cache", "past_key_values"]
    _keep_in_fp32_modules_strict = ["raw_decay", "value_mean", "value_variance"]

    def memory_owner(self) -> Any:
        """The module whose `memory` is the `MemoryParameters`."""
        raise NotImplementedError

    def probe_values(self, input_ids: Tensor, probe: ValueProbe, **inputs: Any) -> None:
        """Run the backbone, and show the probe each layer's values."""
        raise NotImplementedError

    def decay_rates(self) -> Tensor:
        """θ, as [layers, heads]."""
        return self.memory_owner().memory()

    def precision_cost(self) -> Tensor:
        """The mean precision τ over layers, heads and all pairs of different positions in the training context."""
        return forgetting_curve(self.config).cost(self.decay_rates(), self.config.context)

    def learn_decay(self, learn: bool = True) -> None:
        """Let θ train. Add λ · `precision_cost()` to the loss as well, or θ only drifts toward perfect memory."""
        self.memory_owner().memory.requires_grad_(learn)

    def is_calibrated(self) -> bool:
        return self.memory_owner().memory.is_calibrated()

    def calibrate_memory(self, input_ids: Tensor, position_ids: Tensor | None = None) -> None:
        """Fix μ and S² at those of a text's tokens, [batch, length]. It must not be a text that you will score."""
        self.memory_owner().memory.set_statistics(self.value_statistics(input_ids, position_ids))

    @torch.no_grad()
    def value_statistics(self, input_ids: Tensor, position_ids: Tensor | None = None) -> ValueStatistics:
        """Under a perfect memory, and without the first token, whose values are unlike the others'."""
        counted = torch.ones_like(input_ids, dtype=torch.bool, device=self.device)
        counted[:, 0] = False
        if counted.sum() < 2:
            raise ValueError("Calibrating needs a text of at least three tokens.")
        probe = ValueProbe(counted, lifts_limit=True)
        was_training = self.training
        positions = None if position_ids is None else position_ids.to(self.device)
        one_text = torch.ones_like(counted)  # or a gap in the positions would start another
        self.eval().probe_values(input_ids.to(self.device), probe, attention_mask=one_text, position_ids=positions)
        self.train(was_training)
        return probe.statistics()

    def with_memory(self, **fields: Any) -> Any:
        """A model that shares this one's weights, with these fields of the config changed. `initial_decay` sets θ."""
        old = self.memory_owner().memory
        model = sharing_weights(self)
        model.config.change(**fields)
        model.reset_memory()
        new = model.memory_owner().memory
        if "initial_decay" not in fields:
            new.raw_decay.data.copy_(old.raw_decay)
        if new.has_statistics and old.is_calibrated():
            new.set_statistics(ValueStatistics(old.value_mean, old.value_variance))
        return model

    def reset_memory(self) -> None:
        """Give the model new parameters of its memory, as its config describes them."""
        owner = self.memory_owner()
        weight = self.get_input_embeddings().weight
        layers, heads = owner.memory.raw_decay.shape
        memory = MemoryParameters(self.config, layers, heads, self.config.value_size)
        owner.memory = memory.to(weight.device, torch.promote_types(weight.dtype, torch.float32))
        owner.memory.set(torch.tensor(self.config.initial_decay, dtype=torch.float64))

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor | None:
        """Keep the mask two-dimensional under a static cache too: distances are counted from it."""
        return attention_mask

    def _after_loading(self) -> None:
        self.was_loaded = True
        self.learn_decay(False)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if not isinstance(module, MemoryParameters):
            super()._init_weights(module)
            return
        decay = torch.tensor(self.config.initial_decay, dtype=torch.float64, device="cpu")
        init.constant_(module.raw_decay, raw_from_decay(decay).item())
        if module.has_statistics:
            init.zeros_(module.value_mean)
            init.constant_(module.value_variance, UNSET)

    def _check_samples(self, samples: int | None, tokens: Tensor, cache: Cache | None) -> None:
        if samples is not None and not (abilities(self.config).is_sampled and len(tokens) == 1 and cache is None):
            raise ValueError("`samples` needs a model with noise, a batch of one text, and use_cache=False.")

    def _lay_out(
        self, tokens: Tensor, cache: Cache | None, attention_mask: Tensor | None, position_ids: Tensor | None
    ) -> Placement:
        """Where the new tokens stand, given as ids or as embeddings."""
        batch, length = tokens.shape[:2]
        if length == 0:
            raise ValueError("The input holds no tokens.")
        keys = length if cache is None else length + int(cache.get_seq_length())
        layout = find_layout(batch, keys, attention_mask, position_ids)
        if position_ids is None:
            positions = torch.arange(keys, device=tokens.device)[None] if layout is None else layout.positions
            position_ids = positions[:, -length:]

        config = self.config
        if keys > config.max_positions and position_ids.max() >= config.max_positions:
            raise ValueError(
                f"A sequence of {int(position_ids.max()) + 1} tokens is past the model's context of "
                f"{config.max_positions}. Shorten it, or score long texts with cogformers' `surprisal`, which uses "
                "overlapping windows."
            )
        is_past_training = config.training_context is not None and keys > config.training_context
        if is_past_training and abilities(config).is_sampled and not torch.compiler.is_compiling():
            logger.warning_once(
                f"This model was trained on {config.context} tokens at a time. Nothing restrains its noise at "
                "longer distances, so its predictions there may be far worse."
            )
        return Placement(keys, none_if_unpadded(layout), position_ids)
