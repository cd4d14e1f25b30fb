"""Causal attention over values remembered with noise: the literal equations, and a fast form of them.

Queries, values and noise are [batch, heads, length, head size]. The queries are the last of the keys, so that a
cache needs no special case. This file is copied into checkpoints.
"""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.utils import logging

from .memory import Tables
from .modeling_common import Layout, at_least_fp32, masked_attention, visibility

logger = logging.get_logger("transformers.cogformers")


def attention_weights(q: Tensor, k: Tensor, scale: float, layout: Layout | None = None) -> tuple[Tensor, Tensor]:
    """The causal softmax a, and the distance from each query to each key."""
    visible, distance = visibility(k.shape[2] - q.shape[2], k.shape[2], layout, q.device)
    scores = (q * scale) @ k.mT
    return scores.masked_fill(~visible, -torch.inf).softmax(-1), distance


def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, noise: Tensor, tables: Tables, scale: float, layout: Layout | None = None
) -> Tensor:
    """The equations as written, with their T×T matrices: z = Σ a v + σ ε, where σ² = Σ a² w(n)."""
    weights, distance = attention_weights(q, k, scale, layout)
    variance = (weights**2 * _look_up(tables.variance, distance)).sum(-1, keepdim=True)
    return weights @ v + variance.sqrt() * noise


def noisy_attention(
    q: Tensor, k: Tensor, v: Tensor, noise: Tensor, tables: Tables, scale: float, layout: Layout | None = None
) -> Tensor:
    """`reference_attention` without T×T matrices, by the fastest path that the device has."""
    if _Kernel.may_work and tables.exponential_form is not None and _suits_kernel(q):
        return _fused_if_it_builds(q, k, v, noise, tables, scale, layout)
    return blocked_attention(q, k, v, noise, tables, scale, layout)


def plain_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, layout: Layout | None = None) -> Tensor:
    """Causal attention with a perfect memory."""
    queries, keys = q.shape[2], k.shape[2]
    if layout is None and queries in (1, keys):
        return F.scaled_dot_product_attention(q, k, v, is_causal=queries > 1, scale=scale)
    visible, _ = visibility(keys - queries, keys, layout, q.device)
    return masked_attention(q, k, v, visible, scale=scale)


def draw_noise(q: Tensor) -> Tensor:
    """ε for each query, head and dimension. It comes from the global generator, which checkpointing replays."""
    batch, heads, length, width = q.shape
    dtype = torch.float32 if q.device.type == "cpu" else q.dtype  # A CPU draws fp32 fastest.
    return torch.randn((batch, length, heads, width), dtype=dtype, device=q.device).transpose(1, 2)


def _look_up(table: Tensor, distance: Tensor) -> Tensor:
    """A table of [heads, distances] at distances of [batch, 1, queries, keys], as [batch, heads, queries, keys]."""
    return table[:, distance[:, 0]].transpose(0, 1)


class _Kernel:
    """What this process knows of the fused kernel."""

    may_work = find_spec("triton") is not None
    has_run = False


def _suits_kernel(q: Tensor) -> bool:
    is_half = q.dtype in (torch.bfloat16, torch.float16)
    return q.is_cuda and is_half and q.shape[-1] <= 128 and torch.cuda.get_device_capability(q.device)[0] >= 8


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
        logger.warning(f"Triton cannot build its kernel, so attention takes a slower path: {error}")
        return blocked_attention(*inputs)
    _Kernel.has_run = True
    return output


def blocked_attention(
    q: Tensor, k: Tensor, v: Tensor, noise: Tensor, tables: Tables, scale: float, layout: Layout | None = None
) -> Tensor:
    """The portable path: a block of queries at a time, skipping later keys and recomputing in the backward pass."""
    with torch.autocast(q.device.type, enabled=False):
        q = (q * scale).contiguous()
        k = k.to(q.dtype).contiguous()
        v = v.to(q.dtype).contiguous()
        mean, deviation = _BlockedAttention.apply(q, k, v, tables.variance, layout)
        return torch.addcmul(mean, deviation, noise.to(q.dtype))


class _Block(NamedTuple):
    rows: slice  # its queries
    seen: int  # how many keys the last of them sees
    weights: Tensor  # a, [batch, heads, rows, seen]
    table: Tensor  # the table at each weight's distance
    distance: Tensor | None  # only in a padded or packed batch


def _blocks(q: Tensor, k: Tensor, table: Tensor, layout: Layout | None) -> Iterator[_Block]:
    queries, keys = q.shape[2], k.shape[2]
    size = min(queries, _block_size(q, keys))
    table = table.to(q.dtype)
    if layout is None:
        # Distances repeat along the diagonals, so each block's table is a corner of the last block's.
        last_table = F.pad(table, (size - 1, 0)).unfold(-1, keys, 1).contiguous().flip(-1)
        future = q.new_full((size, size), -torch.inf).triu(1)
    for start in range(0, queries, size):
        rows = slice(start, min(start + size, queries))
        count = rows.stop - start
        seen = keys - queries + rows.stop
        scores = q[:, :, rows] @ k[:, :, :seen].mT
        if layout is None:
            scores[..., -count:] += future[:count, :count]
            yield _Block(rows, seen, scores.softmax(-1), last_table[:, -count:, -seen:], None)
        else:
            visible, distance = visibility(seen - count, seen, layout, q.device)
            scores.masked_fill_(~visible, -torch.inf)
            yield _Block(rows, seen, scores.softmax(-1), _look_up(table, distance), distance)


def _block_size(q: Tensor, keys: int) -> int:
    if q.is_cuda:
        return 256
    return 64 if keys <= 512 else 128


def _sum_by_distance(terms: Tensor, block: _Block) -> Tensor:
    """Terms of [batch, heads, rows, seen], summed for each head and distance. Those of hidden keys must be 0."""
    batch, heads, rows, seen = terms.shape
    if block.distance is not None:
        terms = at_least_fp32(terms).flatten(2)
        index = block.distance.flatten(2).expand_as(terms)
        return terms.new_zeros(batch, heads, seen).scatter_add_(2, index, terms).sum(0)
    # Read with one more column in each row, the diagonals become columns.
    flat = F.pad((terms.sum(0) if batch > 1 else terms[0]).flatten(1), (rows - 1, 1))
    diagonals = flat.view(heads, rows, seen + 1)[..., :seen]
    return at_least_fp32(diagonals.sum(1)).flip(-1)


class _BlockedAttention(torch.autograd.Function):
    """The mean Σ a v and the deviation σ = ‖a √w‖. As a norm, σ needs no a², which underflows in fp16."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, variance: Tensor, layout: Layout | None
    ) -> tuple[Tensor, Tensor]:
        batch, heads, length, width = q.shape
        mean = q.new_empty(batch, length, heads, width).transpose(1, 2)  # as the output projection reads it
        deviation = q.new_empty(batch, heads, length, 1)
        for block in _blocks(q, k, variance.sqrt(), layout):
            mean[:, :, block.rows] = block.weights @ v[:, :, : block.seen]
            deviation[:, :, block.rows] = torch.linalg.vector_norm(
                block.weights.mul_(block.table), dim=-1, keepdim=True
            )
        ctx.save_for_backward(q, k, v, variance, deviation)
        ctx.layout = layout
        return mean, deviation

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor, d_deviation: Tensor) -> tuple[Tensor | None, ...]:
        """With g = ∂loss/∂σ², a weight's gradient is ∂z·v + 2 g a w, and that of log w(n) is Σ g a² w."""
        q, k, v, variance, deviation = ctx.saved_tensors
        variance_is_trained = ctx.needs_input_grad[3]
        twice_g = d_deviation / deviation
        d_mean = d_mean.contiguous()
        dq = torch.empty_like(q)
        dk = torch.zeros_like(k, dtype=torch.promote_types(k.dtype, torch.float32))
        dv = torch.zeros_like(dk)
        twice_d_log_variance = torch.zeros_like(variance)
        with torch.autocast(q.device.type, enabled=False):
            for block in _blocks(q, k, variance, ctx.layout):
                rows, seen, weights = block.rows, block.seen, block.weights
                through_noise = (weights * block.table).mul_(twice_g[:, :, rows]).mul_(weights)
                if variance_is_trained:
                    twice_d_log_variance[:, :seen] += _sum_by_distance(through_noise, block)

                # The softmax's gradient, from each weight times its own gradient.
                d_scores = through_noise.addcmul_(weights, d_mean[:, :, rows] @ v[:, :, :seen].mT)
                d_scores.addcmul_(weights, d_scores.sum(-1, keepdim=True), value=-1)

                dq[:, :, rows] = d_scores @ k[:, :, :seen]
                dk[:, :, :seen] += d_scores.mT @ q[:, :, rows]
                dv[:, :, :seen] += weights.mT @ d_mean[:, :, rows]
        return dq, dk.to(k.dtype), dv.to(v.dtype), twice_d_log_variance / (2 * variance), None
