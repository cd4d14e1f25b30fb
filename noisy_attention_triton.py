"""Noisy attention as Triton kernels: flash attention's loop with one more accumulator, for σ².

With g = ∂loss/∂σ² and w = 1 / (τ + floor), the gradient of a score is a (∂z·v + 2 g a w − ∂z·z): the noise's share
of the softmax's row sum is already in z. This file is copied into checkpoints, and is imported only on a GPU.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .memory import Tables
from .modeling_common import Layout

try:  # transformers does not ask a user to install what is imported in a try
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("The fused kernel needs triton: pip install triton") from error

# A tile of scores lies in one of three zones, from cheap to dear.
FORGOTTEN = tl.constexpr(0)  # so far back that τ vanishes beside the floor in fp32, and w is a constant
PAST = tl.constexpr(1)  # wholly visible, and τ is a row factor times a column factor
EDGE = tl.constexpr(2)  # needs masks: on the diagonal, or anywhere in a padded batch
LOG2_E = tl.constexpr(math.log2(math.e))
HIDDEN = tl.constexpr(-1e30)  # finite, so that a tile with nothing visible makes no NaN


@triton.jit
def _load(pointer: tl.tensor, rows: tl.tensor, stride: int, length: int, WIDTH: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, triton.next_power_of_2(max(WIDTH, 16)))[None, :]
    return tl.load(pointer + rows[:, None] * stride + columns, (rows[:, None] < length) & (columns < WIDTH), 0.0)


@triton.jit
def _store(pointer: tl.tensor, rows: tl.tensor, stride: int, length: int, tile: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, tile.shape[1])[None, :]
    tl.store(pointer + rows[:, None] * stride + columns, tile, (rows[:, None] < length) & (columns < WIDTH))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _remember(
    scores: tl.tensor, query: tl.tensor, key: tl.tensor, last_key: int, Layout: tl.tensor, keys: int,
    rate: float, base: float, floor: float, ZONE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A tile's masked scores, w and ∂w/∂θ. `query` and `key` are indices that broadcast to its shape."""
    if ZONE == FORGOTTEN:
        variance = 1.0 / floor
        slope = 0.0
    else:
        if ZONE == PAST:
            behind, ahead = (last_key - key).to(tl.float32), (query - last_key).to(tl.float32)
            distance = ahead + behind
            precision = (base * tl.exp2(-rate * ahead)) * tl.exp2(-rate * behind)
        else:
            visible = key <= query
            steps = query - key
            if Layout is not None:
                visible &= tl.load(Layout + query, query < keys, 0) == tl.load(Layout + key, key < keys, 0)
                steps = tl.load(Layout + keys + query, query < keys, 0) - tl.load(Layout + keys + key, key < keys, 0)
            scores = tl.where(visible, scores, HIDDEN)
            distance = tl.maximum(steps, 0).to(tl.float32)
            precision = base * tl.exp2(-rate * distance)
        root = tl.rsqrt(precision + floor)  # one instruction, where a division takes several
        variance = root * root
        slope = distance * precision * variance * variance
    return scores, variance, slope


@triton.jit
def _horizon(rate: float, base: float, floor: float, keys: int) -> tl.tensor:
    """The distance from which τ is below 2⁻²⁴ of the floor."""
    return tl.clamp((tl.log2(base / floor) + 24) / rate, 0.0, keys + 0.0).to(tl.int32) + 1


@triton.jit
def _key_range(
    first_query: int, horizon: int, keys: int, Layout: tl.tensor, ZONE: tl.constexpr, M: tl.constexpr, N: tl.constexpr
) -> tuple[int, int]:
    """The keys that lie in a zone, for the M queries from `first_query`."""
    past = tl.maximum(first_query + 1 - horizon, 0) // N * N
    edge = (first_query + 1) // N * N
    if Layout is not None:
        past, edge = past * 0, edge * 0
    if ZONE == FORGOTTEN:
        start, stop = past * 0, past
    elif ZONE == PAST:
        start, stop = past, edge
    else:
        start, stop = edge, tl.minimum(first_query + M, keys)
    return start, stop


@triton.jit
def _forward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Noise: tl.tensor, Decay: tl.tensor, Layout: tl.tensor, Z: tl.tensor,
    Rows: tl.tensor,
    q_batch: int, q_head: int, q_row: int, k_batch: int, k_head: int, k_row: int, queries: int, keys: int,
    scale: float, base: float, floor: float,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(queries, M)
    pair, first = (tl.program_id(0) // blocks).to(tl.int64), (blocks - 1 - tl.program_id(0) % blocks) * M
    batch, head, rows = pair // HEADS, pair % HEADS, first + tl.arange(0, M)
    K, V = K + batch * k_batch + head * k_head, V + batch * k_batch + head * k_head
    if Layout is not None:
        Layout += batch * 2 * keys
    rate = tl.load(Decay + head) * LOG2_E
    horizon = _horizon(rate, base, floor, keys)
    q = _load(Q + batch * q_batch + head * q_head, rows, q_row, queries, WIDTH)

    mean = tl.zeros(q.shape, tl.float32)
    peak, mass, spread = tl.full([M], HIDDEN, tl.float32), tl.zeros([M], tl.float32), tl.zeros([M], tl.float32)
    for ZONE in tl.static_range(3):
        start, stop = _key_range(first + keys - queries, horizon, keys, Layout, ZONE, M, N)
        for column in range(start, stop, N):
            columns = column + tl.arange(0, N)
            scores = _dot(q, tl.trans(_load(K, columns, k_row, keys, WIDTH))) * (scale * LOG2_E)
            scores, variance, _ = _remember(
                scores, rows[:, None] + keys - queries, columns[None, :], column + N - 1, Layout, keys,
                rate, base, floor, ZONE,
            )  # fmt: skip
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            mass = mass * shrink + tl.sum(weights, 1)
            if ZONE == FORGOTTEN:
                spread = spread * shrink * shrink + tl.sum(weights * weights, 1) * variance
            else:
                spread = spread * shrink * shrink + tl.sum(weights * weights * variance, 1)
            mean = _dot(weights, _load(V, columns, k_row, keys, WIDTH), mean * shrink[:, None])
            peak = new_peak

    out = (batch * queries * HEADS + head) * WIDTH
    deviation = tl.sqrt(spread) / mass
    z = mean * (1 / mass)[:, None] + deviation[:, None] * _load(Noise + out, rows, HEADS * WIDTH, queries, WIDTH)
    _store(Z + out, rows, HEADS * WIDTH, queries, z, WIDTH)
    Rows += pair * 2 * queries + rows
    tl.store(Rows, peak + tl.log2(mass), rows < queries)
    tl.store(Rows + queries, deviation, rows < queries)


@triton.jit
def _backward_queries(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Noise: tl.tensor, Decay: tl.tensor, Layout: tl.tensor, Z: tl.tensor,
    Rows: tl.tensor, DZ: tl.tensor, DRows: tl.tensor, DQ: tl.tensor, DDecay: tl.tensor,
    q_batch: int, q_head: int, q_row: int, k_batch: int, k_head: int, k_row: int, queries: int, keys: int,
    scale: float, base: float, floor: float,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(queries, M)
    pair, first = (tl.program_id(0) // blocks).to(tl.int64), (blocks - 1 - tl.program_id(0) % blocks) * M
    batch, head, rows = pair // HEADS, pair % HEADS, first + tl.arange(0, M)
    K, V = K + batch * k_batch + head * k_head, V + batch * k_batch + head * k_head
    if Layout is not None:
        Layout += batch * 2 * keys
    rate = tl.load(Decay + head) * LOG2_E
    horizon = _horizon(rate, base, floor, keys)
    q = _load(Q + batch * q_batch + head * q_head, rows, q_row, queries, WIDTH)

    out, row = (batch * queries * HEADS + head) * WIDTH, pair * 2 * queries + rows
    dz = _load(DZ + out, rows, HEADS * WIDTH, queries, WIDTH)
    log_mass = tl.load(Rows + row, rows < queries, -HIDDEN)
    row_sum = tl.sum(dz.to(tl.float32) * _load(Z + out, rows, HEADS * WIDTH, queries, WIDTH), 1)
    twice_g = tl.sum(dz.to(tl.float32) * _load(Noise + out, rows, HEADS * WIDTH, queries, WIDTH), 1)
    twice_g /= tl.load(Rows + row + queries, rows < queries, 1.0)
    tl.store(DRows + row, row_sum, rows < queries)
    tl.store(DRows + row + queries, twice_g, rows < queries)

    dq, sensitivity = tl.zeros(q.shape, tl.float32), tl.zeros([M], tl.float32)
    for ZONE in tl.static_range(3):
        start, stop = _key_range(first + keys - queries, horizon, keys, Layout, ZONE, M, N)
        for column in range(start, stop, N):
            columns = column + tl.arange(0, N)
            k = _load(K, columns, k_row, keys, WIDTH)
            scores, variance, slope = _remember(
                _dot(q, tl.trans(k)) * (scale * LOG2_E), rows[:, None] + keys - queries, columns[None, :],
                column + N - 1, Layout, keys, rate, base, floor, ZONE,
            )  # fmt: skip
            weights = tl.exp2(scores - log_mass[:, None])
            d_weights = _dot(dz, tl.trans(_load(V, columns, k_row, keys, WIDTH))) - row_sum[:, None]
            dq = _dot(weights * (d_weights + weights * (twice_g[:, None] * variance)), k, dq)
            if ZONE != FORGOTTEN:
                sensitivity += tl.sum(weights * weights * slope, 1)
    _store(DQ + out, rows, HEADS * WIDTH, queries, dq * scale, WIDTH)
    tl.store(DDecay + tl.program_id(0), tl.sum(sensitivity * twice_g) / 2)


@triton.jit
def _backward_keys(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Decay: tl.tensor, Layout: tl.tensor, Rows: tl.tensor, DZ: tl.tensor,
    DRows: tl.tensor, DK: tl.tensor, DV: tl.tensor,
    q_batch: int, q_head: int, q_row: int, k_batch: int, k_head: int, k_row: int, queries: int, keys: int,
    scale: float, base: float, floor: float,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(keys, N)
    pair, first = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * N
    batch, head, columns = pair // HEADS, pair % HEADS, first + tl.arange(0, N)
    Q, DZ = Q + batch * q_batch + head * q_head, DZ + (batch * queries * HEADS + head) * WIDTH
    Rows, DRows = Rows + pair * 2 * queries, DRows + pair * 2 * queries
    if Layout is not None:
        Layout += batch * 2 * keys
    rate = tl.load(Decay + head) * LOG2_E
    k = _load(K + batch * k_batch + head * k_head, columns, k_row, keys, WIDTH)
    v = _load(V + batch * k_batch + head * k_head, columns, k_row, keys, WIDTH)

    # The first query of each zone, as these keys see them.
    cached, last_key = keys - queries, first + N - 1
    edge = tl.maximum(first - cached, 0) // M * M
    past = tl.minimum(tl.cdiv(tl.maximum(last_key - cached, 0), M) * M, queries)
    forgotten = tl.minimum(
        tl.cdiv(tl.maximum(last_key - cached + _horizon(rate, base, floor, keys), 0), M) * M, queries
    )
    if Layout is not None:
        past, forgotten = past * 0 + queries, past * 0 + queries

    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    for ZONE in tl.static_range(3):
        start = forgotten if ZONE == FORGOTTEN else past if ZONE == PAST else edge
        stop = queries if ZONE == FORGOTTEN else forgotten if ZONE == PAST else past
        for row in range(start, stop, M):  # tiles are transposed here: [keys, queries]
            rows = row + tl.arange(0, M)
            q, dz = _load(Q, rows, q_row, queries, WIDTH), _load(DZ, rows, HEADS * WIDTH, queries, WIDTH)
            scores, variance, _ = _remember(
                _dot(k, tl.trans(q)) * (scale * LOG2_E), rows[None, :] + cached, columns[:, None], last_key,
                Layout, keys, rate, base, floor, ZONE,
            )  # fmt: skip
            weights = tl.exp2(scores - tl.load(Rows + rows, rows < queries, -HIDDEN)[None, :])
            dv = _dot(weights, dz, dv)
            d_weights = _dot(v, tl.trans(dz)) - tl.load(DRows + rows, rows < queries, 0.0)[None, :]
            twice_g = tl.load(DRows + queries + rows, rows < queries, 0.0)
            dk = _dot(weights * (d_weights + weights * (twice_g[None, :] * variance)), q, dk)
    out = (batch * keys * HEADS + head) * WIDTH
    _store(DK + out, columns, HEADS * WIDTH, keys, dk * scale, WIDTH)
    _store(DV + out, columns, HEADS * WIDTH, keys, dv, WIDTH)


# Queries (M) and keys (N) in a tile. They are fixed, not autotuned, so that results repeat from run to run.
TILES = {
    "forward": {"M": 64, "N": 32, "num_warps": 4, "num_stages": 3},
    "queries": {"M": 64, "N": 32, "num_warps": 4, "num_stages": 3},
    "keys": {"M": 32, "N": 128, "num_warps": 4, "num_stages": 3},
}


def _launch(kernel: Any, tiles: str, programs: int, constants: tuple[float, ...], *tensors: Tensor | None) -> None:
    q, k = tensors[:2]
    assert q is not None and k is not None
    _, heads, queries, width = q.shape
    sizes = *q.stride()[:3], *k.stride()[:3], queries, k.shape[2]
    with torch.cuda.device_of(q):
        kernel[(programs,)](*tensors, *sizes, *constants, HEADS=heads, WIDTH=width, **TILES[tiles])


class _FusedAttention(torch.autograd.Function):
    """The noise, the output and all gradients are stored as [batch, length, heads, head size]."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, noise: Tensor, decay: Tensor, layout: Tensor | None,
        constants: tuple[float, ...],
    ) -> Tensor:  # fmt: skip
        batch, heads, queries, _ = q.shape
        z = torch.empty_like(noise, dtype=q.dtype)
        rows = q.new_empty(batch, heads, 2, queries, dtype=torch.float32)  # log₂ of the softmax's sum, and σ
        programs = batch * heads * -(-queries // TILES["forward"]["M"])
        _launch(_forward, "forward", programs, constants, q, k, v, noise, decay, layout, z, rows)
        ctx.save_for_backward(q, k, v, noise, decay, layout, z, rows)
        ctx.constants = constants
        return z

    @staticmethod
    def backward(ctx: Any, dz: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, noise, decay, layout, z, rows = ctx.saved_tensors
        batch, heads, keys, width = k.shape
        dz, d_rows, dq = dz.contiguous(), torch.empty_like(rows), torch.empty_like(z)  # d_rows: ∂z·z, and 2g
        dk, dv = k.new_empty(batch, keys, heads, width), k.new_empty(batch, keys, heads, width)
        d_decay = rows.new_empty(batch, heads, -(-q.shape[2] // TILES["queries"]["M"]))
        saved = q, k, v, noise, decay, layout, z, rows
        _launch(_backward_queries, "queries", d_decay.numel(), ctx.constants, *saved, dz, d_rows, dq, d_decay)
        programs = batch * heads * -(-keys // TILES["keys"]["N"])
        _launch(_backward_keys, "keys", programs, ctx.constants, q, k, v, decay, layout, rows, dz, d_rows, dk, dv)
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2), None, d_decay.sum((0, 2)), None, None


@torch.compiler.disable  # Inductor would pass the constants as fp64, which the kernels do not take
def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, noise: Tensor, tables: Tables, scale: float, layout: Layout | None = None
) -> Tensor:
    """`reference_attention` in one pass over the keys, for tables that have an exponential form."""
    form = tables.exponential_form
    assert form is not None
    k, v = k.to(q.dtype), v.to(q.dtype)
    if q.stride(-1) != 1 or k.stride(-1) != 1 or k.stride() != v.stride():
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    packed = None if layout is None else torch.stack(list(layout), 1).int()
    constants = float(scale), float(form.base_precision), float(form.precision_floor)
    if form.noise_scale is not None:
        noise = noise * form.noise_scale[:, None, None].to(noise.dtype)
    noise = noise.transpose(1, 2).contiguous()
    return _FusedAttention.apply(q, k, v, noise, form.decay.float(), packed, constants).transpose(1, 2)
