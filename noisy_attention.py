"""Causal attention under a limited memory: the literal equations, and a fast form of them.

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

from .fast_ops import accumulate, fusable
from .memory import MemoryParameters, Tables, ValueProbe, layer_tables
from .modeling_common import Layout, at_least_fp32, masked_attention, plain_layout, visibility

logger = logging.get_logger("transformers.cogformers")

FAR_AHEAD = 2**30  # a position
MOST_KEYS_KEPT = 512  # Up to here a CPU keeps the weights for the backward pass, and beyond it makes them again.
NEGLIGIBLE_SCORE = 50  # below a query's highest: a weight of 2·10⁻²²


class Remembering:
    """The attention of every layer during one forward pass.

    Args:
        keys: how many tokens there are, cached ones included.
        keeps_weights: whether to make the T×T weights too.
        samples: how many rows of noise a single text gets, in opposite pairs.
    """

    def __init__(
        self,
        config: Any,
        memory: MemoryParameters,
        keys: int,
        layout: Layout | None,
        keeps_weights: bool = False,
        probe: ValueProbe | None = None,
        samples: int | None = None,
    ) -> None:
        self.config = config
        self.memory = memory
        self.keys = keys
        self.layout = layout
        self.probe = probe
        self.samples = samples
        self._weights: dict[int, Tensor] | None = {} if keeps_weights else None

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, reach: int | None = None) -> Tensor:
        """`reach` is the layer's sliding window, if it has one."""
        k = k[:, :, : self.keys]  # A static cache returns its unused room too.
        v = v[:, :, : self.keys]
        if self.probe is not None:
            self.probe.see(v)
        if self.probe is not None and self.probe.lifts_limit:
            tables = Tables()
        else:
            tables = layer_tables(self.config, self.memory, layer, k.shape[2], q.device)

        layout = self.layout and Layout(*(field.to(q.device).expand(len(q), -1) for field in self.layout))
        if reach is not None and self.keys >= reach:
            tables = tables._replace(reach=reach)
            layout = layout or plain_layout(len(q), self.keys, q.device)
            layout = Layout(*(field[:, -k.shape[2] :] for field in layout))  # The cache drops what no query sees.

        if self._weights is not None:
            self._weights[layer] = attention_weights(q, k, tables, scale, layout)[0]
        if tables.variance is None and tables.bias is None and tables.gain is None:
            return plain_attention(q, k, v, scale, layout, tables.reach)
        noise = None if tables.variance is None else draw_noise(q, v.shape[-1], self.samples)
        return noisy_attention(q, k, v, noise, tables, scale, layout)

    def weights(self) -> tuple[Tensor, ...] | None:
        return None if self._weights is None else tuple(self._weights.values())


def attention_weights(
    q: Tensor, k: Tensor, tables: Tables, scale: float, layout: Layout | None = None
) -> tuple[Tensor, Tensor]:
    """The causal softmax a, and the distance from each query to each key."""
    keys = k.shape[2]
    if tables.keep_first:
        layout = _first_at_distance_0(layout or plain_layout(1, keys, q.device))
    visible, distance = visibility(keys - q.shape[2], keys, layout, q.device, tables.reach)
    scores = (q * scale) @ k.mT
    if tables.bias is not None:
        scores = scores + _look_up(tables.bias, distance).to(scores.dtype)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1), distance


def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, noise: Tensor | None, tables: Tables, scale: float, layout: Layout | None = None
) -> Tensor:
    """The equations as written, with their T×T matrices: z = μ + Σ a r(n) (v − μ) + σ ε, where σ² = Σ a² w(n)."""
    weights, distance = attention_weights(q, k, tables, scale, layout)
    gain = 1 if tables.gain is None else _look_up(tables.gain, distance)
    mean = 0 if tables.mean is None else tables.mean[:, None]
    z = (weights * gain) @ v if tables.mean is None else mean + (weights * gain) @ (v - mean)
    if tables.variance is None or noise is None:
        return z
    variance = (weights**2 * _look_up(tables.variance, distance)).sum(-1, keepdim=True)
    return z + variance.clamp(min=torch.finfo(variance.dtype).tiny).sqrt() * noise


def noisy_attention(
    q: Tensor, k: Tensor, v: Tensor, noise: Tensor | None, tables: Tables, scale: float, layout: Layout | None = None
) -> Tensor:
    """`reference_attention` without T×T matrices, by the fastest path that the device has."""
    is_the_kernels_form = tables.exponential_form is not None and tables.reach is None and v.shape[-1] == q.shape[-1]
    has_one_noise_a_row = noise is None or len(noise) == len(q)
    if _Kernel.may_work and is_the_kernels_form and has_one_noise_a_row and _suits_kernel(v):
        return _fused_if_it_builds(q, k, v, noise, tables, scale, layout)
    if q.shape[2] == 1 and v.dtype == torch.float32 and not torch.is_autocast_enabled(q.device.type):
        return reference_attention(q, k, v, noise, tables, scale, layout)  # One query makes no T×T matrix.
    return blocked_attention(q, k, v, noise, tables, scale, layout)


def plain_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, layout: Layout | None, reach: int | None) -> Tensor:
    """Causal attention with a perfect memory."""
    queries = q.shape[2]
    keys = k.shape[2]
    q, k = q.to(v.dtype), k.to(v.dtype)  # Rotary positions may have left them in fp32.
    if layout is None and queries in (1, keys):
        return F.scaled_dot_product_attention(q, k, v, is_causal=queries > 1, scale=scale)
    visible, _ = visibility(keys - queries, keys, layout, q.device, reach)
    return masked_attention(q, k, v, visible, scale=scale)


def _first_at_distance_0(layout: Layout) -> Layout:
    """Distances are never negative, so a first token that stands far ahead is at distance 0 from every query."""
    return layout._replace(positions=layout.positions.masked_fill(layout.positions == 0, FAR_AHEAD))


def draw_noise(q: Tensor, width: int, samples: int | None = None) -> Tensor:
    """ε for each query, head and dimension. It comes from the global generator, which checkpointing replays."""
    batch, heads, length, _ = q.shape
    dtype = torch.float32 if q.device.type == "cpu" else q.dtype  # A CPU draws fp32 fastest.
    rows = batch if samples is None else (samples + 1) // 2
    noise = torch.randn((rows, length, heads, width), dtype=dtype, device=q.device)
    if samples is not None:
        noise = torch.stack([noise, -noise], 1).flatten(0, 1)[:samples]
    return noise.transpose(1, 2)


def _look_up(table: Tensor, distance: Tensor) -> Tensor:
    """A table of [heads, distances] at distances of [batch, 1, queries, keys], as [batch, heads, queries, keys]."""
    return table[:, distance[:, 0]].transpose(0, 1)


class _Kernel:
    """What this process knows of the fused kernel."""

    may_work = find_spec("triton") is not None
    has_run = False


def _suits_kernel(v: Tensor) -> bool:
    is_half = v.dtype in (torch.bfloat16, torch.float16)
    return v.is_cuda and is_half and v.shape[-1] <= 128 and torch.cuda.get_device_capability(v.device)[0] >= 8


@torch.compiler.disable
def _fused_if_it_builds(
    q: Tensor, k: Tensor, v: Tensor, noise: Any, tables: Tables, scale: float, layout: Layout | None
) -> Tensor:
    """Triton needs a C compiler and Python's headers at its first use, and fails in many ways without them."""
    kernel_layout = layout
    if tables.keep_first:
        kernel_layout = _first_at_distance_0(layout or plain_layout(len(q), k.shape[2], q.device))
    try:
        from .noisy_attention_triton import fused_attention

        output = fused_attention(q.to(v.dtype), k, v, noise, tables, scale, kernel_layout)
    except Exception as error:
        if _Kernel.has_run or isinstance(error, torch.OutOfMemoryError):
            raise
        _Kernel.may_work = False
        logger.warning(f"Triton cannot build its kernel, so attention takes a slower path: {error}")
        return blocked_attention(q, k, v, noise, tables, scale, layout)
    _Kernel.has_run = True
    return output


def blocked_attention(
    q: Tensor, k: Tensor, v: Tensor, noise: Tensor | None, tables: Tables, scale: float, layout: Layout | None = None
) -> Tensor:
    """The portable path: a block of queries at a time, skipping later keys."""
    if tables.keep_first and layout is not None:
        layout = _first_at_distance_0(layout)
    with torch.autocast(q.device.type, enabled=False):
        q = (q * scale).to(v.dtype).contiguous()
        k = k.to(v.dtype).contiguous()
        mean = None if tables.mean is None else tables.mean[:, None].to(v.dtype)
        v = v.contiguous() if mean is None else (v - mean).contiguous()
        fixed = _FixedTables(
            tables.bias, tables.gain, tables.keep_first, tables.reach, layout, _block_size(q, k.shape[2])
        )
        z, deviation = _BlockedAttention.apply(q, k, v, tables.variance, fixed)
        if mean is not None:
            z = z + mean
        return z if noise is None else torch.addcmul(z, deviation, noise.to(z.dtype))


class _FixedTables(NamedTuple):
    """What no gradient reaches."""

    bias: Tensor | None
    gain: Tensor | None
    keep_first: bool
    reach: int | None  # only with a layout
    layout: Layout | None
    block_size: int


class _Block(NamedTuple):
    rows: slice  # its queries
    seen: int  # how many keys the last of them sees
    bias: Tensor | None  # b at the distance of each weight, which is [batch, heads, rows, seen]
    gain: Tensor | None  # r, likewise
    noise_table: Tensor | None  # w or √w, likewise
    visible: Tensor | None  # only with a layout
    distance: Tensor | None  # likewise


class _Spread:
    """Spreads a table over the weights of each block."""

    def __init__(self, table: Tensor | None, block_size: int, dtype: torch.dtype, fixed: _FixedTables) -> None:
        self.table = None if table is None else table.to(dtype)
        self.keep_first = fixed.keep_first
        if self.table is not None and fixed.layout is None:
            # Distances repeat along the diagonals, so each block's values are a corner of the last block's.
            padded = F.pad(self.table, (block_size - 1, 0))
            self.last_block = padded.unfold(-1, self.table.shape[-1], 1).contiguous().flip(-1)

    def over(self, rows: int, seen: int, distance: Tensor | None) -> Tensor | None:
        if self.table is None:
            return None
        if distance is not None:
            return _look_up(self.table, distance)
        corner = self.last_block[:, -rows:, -seen:]
        if self.keep_first:
            corner = corner.clone()
            corner[..., 0] = self.table[:, :1]
        return corner


def _blocks(q: Tensor, k: Tensor, noise_table: Tensor | None, fixed: _FixedTables) -> Iterator[_Block]:
    queries = q.shape[2]
    keys = k.shape[2]
    size = min(queries, fixed.block_size)
    biases, gains, noises = (_Spread(table, size, q.dtype, fixed) for table in (fixed.bias, fixed.gain, noise_table))
    for start in range(0, queries, size):
        rows = slice(start, min(start + size, queries))
        count = rows.stop - start
        seen = keys - queries + rows.stop
        visible = distance = None
        if fixed.layout is not None:
            visible, distance = visibility(seen - count, seen, fixed.layout, q.device, fixed.reach)
        bias, gain, noise = (spread.over(count, seen, distance) for spread in (biases, gains, noises))
        yield _Block(rows, seen, bias, gain, noise, visible, distance)


def _scores(q: Tensor, k: Tensor, block: _Block) -> Tensor:
    """With the mask and the bias."""
    scores = q[:, :, block.rows] @ k[:, :, : block.seen].mT
    count = scores.shape[2]
    if block.visible is not None:
        scores.masked_fill_(~block.visible, -torch.inf)
    elif count > 1:
        scores[..., -count:] += q.new_full((count, count), -torch.inf).triu_(1)
    if block.bias is not None:
        scores += block.bias
        # Weights this small count for nothing, and a CPU is a hundred times slower on numbers near underflow.
        scores.masked_fill_(scores < scores.amax(-1, keepdim=True) - NEGLIGIBLE_SCORE, -torch.inf)
    return scores


def _block_size(q: Tensor, keys: int) -> int:
    if q.is_cuda:
        return 256
    if torch.compiler.is_compiling():  # which unrolls the loop over the blocks, in every layer
        return max(512, keys // 4)
    return 64 if keys <= 256 else 128


def _sum_by_distance(terms: Tensor, block: _Block, keep_first: bool) -> Tensor:
    """Terms of [batch, heads, rows, seen], summed for each head and distance. Those of hidden keys must be 0."""
    batch, heads, rows, seen = terms.shape
    if block.distance is not None:
        terms = at_least_fp32(terms).flatten(2)
        index = block.distance.flatten(2).expand_as(terms)
        return terms.new_zeros(batch, heads, seen).scatter_add_(2, index, terms).sum(0)
    at_first = at_least_fp32(terms[..., 0]).sum((0, 2))
    if keep_first:
        terms = F.pad(terms[..., 1:], (1, 0))
    sums = F.pad(at_least_fp32(terms[:, :, 0, : seen - rows + 1]).sum(0), (rows - 1, 0))
    if rows > 1:  # Read with one more column in each row, the diagonals of the later rows become columns.
        sums += terms.flatten(2)[..., seen - rows + 2 :].unfold(-1, seen, seen + 1).sum(2).sum(0, dtype=sums.dtype)
    sums = sums.flip(-1)
    if keep_first:
        sums[:, 0] += at_first
    return sums


@fusable
def _weigh(scores: Tensor, noise_table: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The weights, and from the table √w each query's σ."""
    weights = scores.softmax(-1)
    deviation = None if noise_table is None else torch.linalg.vector_norm(weights * noise_table, dim=-1, keepdim=True)
    return weights, deviation


@fusable
def _weigh_backward(
    weights: Tensor, gained: Tensor, noise_table: Tensor | None, d_gained: Tensor, twice_g: Tensor
) -> tuple[Tensor, Tensor | None]:
    """From the table w: the scores' gradient, and its part 2 g a² w."""
    # The softmax's gradient comes from each weight times its own gradient.
    if noise_table is None:
        through_noise = None
        d_scores = d_gained * gained
    else:
        through_noise = (weights * noise_table).mul_(twice_g).mul_(weights)
        d_scores = torch.addcmul(through_noise, gained, d_gained)
    d_scores.addcmul_(weights, d_scores.sum(-1, keepdim=True), value=-1)
    return d_scores, through_noise


class _BlockedAttention(torch.autograd.Function):
    """The mean Σ a r v and the deviation σ = ‖a √w‖. As a norm, σ needs no a², which underflows in fp16."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, variance: Tensor | None, fixed: _FixedTables
    ) -> tuple[Tensor, Tensor]:
        batch, heads, length, _ = q.shape
        mean = q.new_empty(batch, length, heads, v.shape[-1]).transpose(1, 2)  # as the output projection reads it
        deviation = q.new_zeros(batch, heads, length, 1)
        keeps_weights = any(ctx.needs_input_grad) and q.device.type == "cpu" and k.shape[2] <= MOST_KEYS_KEPT
        kept = []
        for block in _blocks(q, k, None if variance is None else variance.sqrt(), fixed):
            weights, block_deviation = _weigh(_scores(q, k, block), block.noise_table)
            gained = weights if block.gain is None else weights * block.gain
            mean[:, :, block.rows] = gained @ v[:, :, : block.seen]
            if block_deviation is not None:
                deviation[:, :, block.rows] = block_deviation
            if keeps_weights:
                kept.append(weights)
        ctx.save_for_backward(q, k, v, variance, deviation, *kept)
        ctx.fixed = fixed
        return mean, deviation

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor, d_deviation: Tensor) -> tuple[Tensor | None, ...]:
        """With g = ∂loss/∂σ², a weight's gradient is r ∂z·v + 2 g a w, and that of log w(n) is Σ g a² w."""
        q, k, v, variance, deviation, *kept = ctx.saved_tensors
        twice_g = torch.where(deviation > 0, d_deviation / deviation, 0)
        d_mean = d_mean.contiguous()
        exact = torch.promote_types(q.dtype, torch.float32)
        dq = torch.empty_like(q)
        dk = torch.zeros_like(k, dtype=exact)
        dv = torch.zeros_like(v, dtype=exact)
        twice_d_log_variance = torch.zeros_like(variance) if ctx.needs_input_grad[3] else None
        with torch.autocast(q.device.type, enabled=False):
            for block in _blocks(q, k, variance, ctx.fixed):
                rows = block.rows
                seen = block.seen
                d_gained = d_mean[:, :, rows] @ v[:, :, :seen].mT
                weights = kept.pop(0) if kept else _scores(q, k, block).softmax(-1)
                gained = weights if block.gain is None else weights * block.gain
                d_scores, through_noise = _weigh_backward(
                    weights, gained, block.noise_table, d_gained, twice_g[:, :, rows]
                )
                if twice_d_log_variance is not None and through_noise is not None:
                    twice_d_log_variance[:, :seen] += _sum_by_distance(through_noise, block, ctx.fixed.keep_first)
                dq[:, :, rows] = d_scores @ k[:, :, :seen]
                accumulate(dk[:, :, :seen], d_scores.mT @ q[:, :, rows])
                accumulate(dv[:, :, :seen], gained.mT @ d_mean[:, :, rows])
        d_variance = None
        if twice_d_log_variance is not None:
            d_variance = torch.where(variance > 0, twice_d_log_variance / (2 * variance), 0)
        return dq, dk.to(k.dtype), dv.to(v.dtype), d_variance, None
