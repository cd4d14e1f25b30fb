"""Causal attention over values remembered with noise: the literal equations, and the fast form of them.

Queries, values and noise are [batch, heads, length, head size]. The queries are the last of the keys, so that a
cache needs no special case. This file travels with every checkpoint.
"""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils import logging

logger = logging.get_logger("transformers.cogformers")


class _Kernel:
    """What this process knows of the fused kernel."""

    may_work = find_spec("triton") is not None
    has_run = False


class Memory(NamedTuple):
    """The forgetting curves of one layer."""

    decay: Tensor  # θ, [heads]
    base: float  # τ0
    floor: float


class Layout(NamedTuple):
    """Where the tokens of padded or packed rows stand. Both fields are [batch, keys]."""

    groups: Tensor  # A token sees its own group only. Padding is a group too, so that no softmax is empty.
    positions: Tensor  # Distances are differences of these.


def visibility(start: int, stop: int, layout: Layout | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """Which keys the queries at `start:stop` see, and how far back they lie. Both are [batch or 1, 1, q, stop]."""
    index = torch.arange(stop, device=device)
    distance = (index[start:, None] - index)[None, None]
    visible = distance >= 0
    if layout is not None:
        groups, positions = (field[:, None, :stop] for field in layout)
        visible = visible & (groups[..., start:, None] == groups[..., None, :])
        distance = positions[..., start:, None] - positions[..., None, :]
    return visible, distance.clamp(min=0)


def attention_weights(q: Tensor, k: Tensor, scale: float, layout: Layout | None = None) -> tuple[Tensor, Tensor]:
    """The causal softmax a_qk, and the distances q − k."""
    visible, distance = visibility(k.shape[2] - q.shape[2], k.shape[2], layout, q.device)
    return ((q * scale) @ k.mT).masked_fill(~visible, -torch.inf).softmax(-1), distance


def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, noise: Tensor, memory: Memory, scale: float, layout: Layout | None = None
) -> Tensor:
    """The equations as written, with their T×T matrices."""
    weights, distance = attention_weights(q, k, scale, layout)
    precision = memory.base * torch.exp(-memory.decay[:, None, None] * distance)
    variance = (weights**2 / (precision + memory.floor)).sum(-1, keepdim=True)
    return weights @ v + variance.sqrt() * noise


def noisy_attention(
    q: Tensor, k: Tensor, v: Tensor, noise: Tensor, memory: Memory, scale: float, layout: Layout | None = None
) -> Tensor:
    """`reference_attention` in memory linear in T, by the fastest path that the device has."""
    attention = _fused_if_it_builds if _Kernel.may_work and _suits_kernel(q) else blocked_attention
    return attention(q, k, v, noise, memory, scale, layout)


def _suits_kernel(q: Tensor) -> bool:
    half = q.dtype in (torch.bfloat16, torch.float16)
    return q.is_cuda and half and q.shape[-1] <= 128 and torch.cuda.get_device_capability(q.device)[0] >= 8


@torch.compiler.disable
def _fused_if_it_builds(*inputs: Any) -> Tensor:
    """Triton needs a C compiler and Python's headers at its first use, and fails in many ways without them."""
    try:
        from .noisy_attention_triton import fused_attention

        output = fused_attention(*inputs)
    except Exception as error:
        if _Kernel.has_run or isinstance(error, torch.OutOfMemoryError):
            raise
        _Kernel.may_work = False
        logger.warning(
            f"Triton cannot build its kernel, so attention takes a slower path with the same results: {error}"
        )
        return blocked_attention(*inputs)
    _Kernel.has_run = True
    return output


def blocked_attention(
    q: Tensor, k: Tensor, v: Tensor, noise: Tensor, memory: Memory, scale: float, layout: Layout | None = None
) -> Tensor:
    """The portable path: a block of queries at a time, skipping later keys and recomputing in the backward pass."""
    with torch.autocast(q.device.type, enabled=False):
        inputs = (q * scale).contiguous(), k.to(q.dtype).contiguous(), v.to(q.dtype).contiguous()
        mean, deviation = _BlockedAttention.apply(*inputs, *memory, layout)
        return torch.addcmul(mean, deviation, noise.to(q.dtype))


def _curves(memory: Memory, length: int) -> tuple[Tensor, Tensor]:
    """The variance w = 1 / (τ + floor) at each distance, and ∂w/∂θ. Both are [heads, length]."""
    distance = torch.arange(length, device=memory.decay.device)
    precision = memory.base * torch.exp(-memory.decay[:, None] * distance)
    variance = 1 / (precision + memory.floor)
    return variance, distance * precision * variance**2


def _blocks(
    q: Tensor, k: Tensor, layout: Layout | None, *curves: Tensor
) -> Iterator[tuple[slice, int, Tensor, list[Tensor]]]:
    """For each block: its rows, how many keys it sees, its attention weights, and each curve at its distances."""
    queries, keys = q.shape[2], k.shape[2]
    size = min(queries, 256 if q.is_cuda else 64 if keys <= 512 else 128)
    curves = tuple(curve.to(q.dtype) for curve in curves)
    if layout is None:
        # Distances repeat along the diagonals, so each block's are a corner of the last block's.
        strips = [torch.nn.functional.pad(c, (size - 1, 0)).unfold(-1, keys, 1).contiguous().flip(-1) for c in curves]
        future = q.new_full((size, size), -torch.inf).triu(1)
    for start in range(0, queries, size):
        rows = slice(start, min(start + size, queries))
        count, seen = rows.stop - start, keys - queries + rows.stop
        scores = q[:, :, rows] @ k[:, :, :seen].mT
        if layout is None:
            scores[..., -count:] += future[:count, :count]
            tables = [strip[:, -count:, -seen:] for strip in strips]
        else:
            visible, distance = visibility(seen - count, seen, layout, q.device)
            scores.masked_fill_(~visible, -torch.inf)
            tables = [curve[:, distance[:, 0]].transpose(0, 1) for curve in curves]
        yield rows, seen, scores.softmax(-1), tables


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True)


class _BlockedAttention(torch.autograd.Function):
    """The mean Σ a v and the deviation σ = ‖a √w‖. As a norm, σ needs no a², which underflows in fp16."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, base: float, floor: float, layout: Layout | None
    ) -> tuple[Tensor, Tensor]:
        variance, _ = _curves(Memory(decay, base, floor), k.shape[2])
        batch, heads, length, width = q.shape
        mean = q.new_empty(batch, length, heads, width).transpose(1, 2)  # as the output projection reads it
        deviation = q.new_empty(batch, heads, length, 1)
        for rows, seen, weights, (root_variance,) in _blocks(q, k, layout, variance.sqrt()):
            mean[:, :, rows] = weights @ v[:, :, :seen]
            deviation[:, :, rows] = _norm(weights.mul_(root_variance))
        ctx.save_for_backward(q, k, v, decay, deviation)
        ctx.constants = base, floor, layout
        return mean, deviation

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor, d_deviation: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, decay, deviation = ctx.saved_tensors
        base, floor, layout = ctx.constants
        variance, slope = _curves(Memory(decay, base, floor), k.shape[2])
        twice_d_variance = d_deviation / deviation
        d_mean = d_mean.contiguous()
        exact = torch.promote_types(q.dtype, torch.float32)
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k, dtype=exact), torch.zeros_like(v, dtype=exact)
        root_sensitivity = torch.empty_like(deviation, dtype=exact)  # √(∂σ²/∂θ)
        with torch.autocast(q.device.type, enabled=False):
            for rows, seen, weights, (table, root_slope) in _blocks(q, k, layout, variance, slope.sqrt()):
                d_weights = d_mean[:, :, rows] @ v[:, :, :seen].mT
                d_weights.addcmul_(weights * table, twice_d_variance[:, :, rows])
                d_scores = torch.ops.aten._softmax_backward_data(d_weights, weights, -1, weights.dtype)
                dq[:, :, rows] = d_scores @ k[:, :, :seen]
                dk[:, :, :seen] += d_scores.mT @ q[:, :, rows]
                dv[:, :, :seen] += weights.mT @ d_mean[:, :, rows]
                root_sensitivity[:, :, rows] = _norm(weights.mul_(root_slope))
        d_decay = (root_sensitivity**2 * twice_d_variance).sum((0, 2, 3)) / 2
        return dq, dk.to(k.dtype), dv.to(v.dtype), d_decay.to(decay.dtype), None, None, None
