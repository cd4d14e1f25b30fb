"""Faster forms of plain PyTorch expressions, which each docstring names. This file is copied into checkpoints.

Nothing here belongs to either paper, and the models can be understood without it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers.utils import logging

logger = logging.get_logger("transformers.cogformers")

Inputs = ParamSpec("Inputs")
Output = TypeVar("Output")

# GPT-2's GELU is x · sigmoid(GELU_SCALE · (x + GELU_CUBIC · x³)). On a CPU, these passes cost less than its one tanh.
GELU_SCALE = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715

# On AMD processors, PyTorch's fp32 matrix products leave AVX-512 unused, and oneDNN's are twice as fast.
PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.cpu, "get_capabilities")
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
)
SMALL_PRODUCT = 2**23  # multiplications, below which calling oneDNN costs more than it saves
FEW_ROWS = 16
SLICES = 8


class _Fusion:
    is_on = False
    can_compile = True


@contextmanager
def fusing() -> Iterator[None]:
    """While this lasts, each `fusable` function is compiled at its first call, once for all layers."""
    was_on = _Fusion.is_on
    _Fusion.is_on = True
    try:
        yield
    finally:
        _Fusion.is_on = was_on


def fusable(function: Callable[Inputs, Output]) -> Callable[Inputs, Output]:
    """For element-wise work between matrix products, which a compiler can do in one pass over memory."""
    compiled = cache(lambda: torch.compile(function, dynamic=True))

    @wraps(function)
    def run(*args: Inputs.args, **kwargs: Inputs.kwargs) -> Output:
        if not torch.compiler.is_compiling() and _Fusion.is_on and _Fusion.can_compile:
            try:
                return compiled()(*args, **kwargs)
            except Exception as error:  # Compiling fails in many ways, all before anything has run.
                _Fusion.can_compile = False
                reason, _, _ = str(error).partition("\n")
                logger.warning(f"Training goes on without compiling, which failed: {reason}")
        return function(*args, **kwargs)

    return run


@fusable
def accumulate(total: Tensor, term: Tensor) -> None:
    """total += term, where the total may be more precise."""
    total += term


class Dropout(nn.Dropout):
    """`nn.Dropout`. On a CPU, where random numbers are most of its cost, each one of 64 bits makes four decisions."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0 or input.device.type != "cpu" or torch.compiler.is_compiling():
            return super().forward(input)
        count = input.numel()
        bits = torch.empty((count + 3) // 4, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        keep = bits[:count].view(input.shape).ge_(dropped - 2**15)
        return (input * keep.to(input.dtype)).mul_(2**16 / (2**16 - dropped))


def softmax_with_entropy(scores: Tensor) -> tuple[Tensor, Tensor]:
    """a = softmax(scores) and each row's −Σ a log a, with one backward pass for both."""
    return _SoftmaxWithEntropy.apply(scores)


class _SoftmaxWithEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> tuple[Tensor, Tensor]:
        weights = scores.softmax(-1, dtype=scores.dtype)
        log_weights = scores.log_softmax(-1, dtype=scores.dtype).clamp_(min=-1e3)  # so that 0 · log 0 is 0
        ctx.save_for_backward(weights, log_weights)
        return weights, -(weights * log_weights).sum(-1).to(scores.dtype)

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor, d_entropy: Tensor) -> Tensor:
        weights, log_weights = ctx.saved_tensors
        d_scores = torch.addcmul(d_weights, log_weights, -d_entropy[..., None]).mul_(weights)
        return d_scores.addcmul_(weights, d_scores.sum(-1, keepdim=True).to(weights.dtype), value=-1)


def faster_linear_layers(head: nn.Module, wanted: bool) -> AbstractContextManager[Any]:
    """While this lasts, `F.linear` takes oneDNN for inference where that is faster. Hooks and adapters still run.

    A model's head shows whether its linear layers are plain ones, and their device and precision.
    """
    is_used = wanted and type(head) is nn.Linear and _suits_onednn(head.weight)
    return _ThroughOneDnn() if is_used else nullcontext()


def _suits_onednn(x: Tensor) -> bool:
    if not PREFERS_ONEDNN or torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_grad_enabled():
        return False
    is_plain = type(x) in (Tensor, nn.Parameter)
    return is_plain and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class _ThroughOneDnn(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            x, weight, *bias = args
            is_large = x.numel() * len(weight) > SMALL_PRODUCT
            if is_large and weight.is_contiguous() and _suits_onednn(weight) and _suits_onednn(x):
                return F.linear(x.contiguous().to_mkldnn(), weight, *bias).to_dense()
        return func(*args, **kwargs or {})


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, may_round_otherwise: bool = False) -> Tensor:
    """x @ weight + bias. By default, in fp32, it rounds exactly as GPT-2's layer does."""
    if _trains_in_bf16_on_cpu(x):
        return lean_linear(x, weight, bias)
    if may_round_otherwise and _suits_onednn(x) and _suits_onednn(weight) and len(weight) % SLICES == 0:
        product = _product_on_amd(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
        return product if bias is None else product.add_(bias)
    return F.linear(x, weight.T, bias)


def _product_on_amd(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight. oneDNN's linear layer would copy a weight of this layout, and its convolution takes it as it is."""
    if len(x) > FEW_ROWS:
        return F.conv1d(weight[None], x[..., None])[0]
    # For so few rows, one product would use one core. Slices of the inputs use them all.
    return (x.unflatten(1, (SLICES, -1)).transpose(0, 1) @ weight.unflatten(0, (SLICES, -1))).sum(0)


def project_gelu(projection: Any, x: Tensor, is_plain: bool) -> Tensor:
    """projection(gelu(x)), with GPT-2's GELU in one kernel instead of eight.

    A projection that is not plain, such as an adapter, runs its own forward.
    """
    if _trains_in_bf16_on_cpu(x) and is_plain:
        return lean_linear(x, projection.weight, projection.bias, gelu=True)
    return projection(F.gelu(x, approximate="tanh"))


def _trains_in_bf16_on_cpu(x: Tensor) -> bool:
    in_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return x.device.type == "cpu" and x.requires_grad and in_bf16 and not torch.compiler.is_compiling()


def lean_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    """x @ weight + bias in bf16, where x first goes through GPT-2's GELU on request.

    A GELU would keep its input and its output. This keeps the input, and makes the output again in the backward pass.
    """
    rows = x.flatten(0, -2).bfloat16()
    return _LeanLinear.apply(rows, weight, bias, gelu).unflatten(0, x.shape[:-1])


def _gelu_gate(x: Tensor, squares: Tensor) -> Tensor:
    return torch.addcmul(x, squares, x, value=GELU_CUBIC).mul_(GELU_SCALE).sigmoid_()


@fusable
def _gelu(x: Tensor) -> Tensor:
    return _gelu_gate(x, x * x).mul_(x)


@fusable
def _gelu_backward(x: Tensor, d_output: Tensor) -> Tensor:
    """Turn the output's gradient into the input's, in place, and return the output."""
    squares = x * x
    gate = _gelu_gate(x, squares)
    output = x * gate
    steepness = squares.mul_(3 * GELU_CUBIC * GELU_SCALE).add_(GELU_SCALE).mul_(output)
    d_output.mul_(steepness.addcmul_(steepness, gate, value=-1).add_(gate))
    return output


class _LeanLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
        rounded = weight.to(x.dtype)
        ctx.save_for_backward(x, rounded)
        ctx.gelu = gelu
        product = (_gelu(x) if gelu else x) @ rounded
        return product if bias is None else product.add_(bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_x = d_output @ weight.T
        if ctx.gelu:
            x = _gelu_backward(x, d_x)
        _, weight_is_trained, bias_is_trained, _ = ctx.needs_input_grad
        d_weight = x.T @ d_output if weight_is_trained else None
        d_bias = d_output.sum(0) if bias_is_trained else None
        return d_x, d_weight, d_bias, None


def head_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """`F.cross_entropy(hidden @ weight.T, targets)` without the full logits.

    Returns the sum, and each position's share of it, which is not differentiable. A negative target is ignored.
    """
    device = hidden.device.type
    is_mixed = torch.is_autocast_enabled(device) and hidden.dtype != torch.float64
    dtype = torch.get_autocast_dtype(device) if is_mixed else hidden.dtype
    with torch.autocast(device, enabled=False):
        rows = hidden.flatten(0, -2).to(dtype)
        total, losses = _HeadLoss.apply(rows, weight, targets.flatten(), torch.is_grad_enabled())
    return total, losses.view(targets.shape)


@fusable
def _centred(rows: Tensor, mean: Tensor, dtype: torch.dtype) -> Tensor:
    return (rows - mean).to(dtype)


@fusable
def _softmax_in_place(logits: Tensor) -> Tensor:
    """Returns each row's log-sum-exp."""
    softmax = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    log_sum = logits.amax(-1, keepdim=True) - softmax.amax(-1, keepdim=True).log()
    logits.copy_(softmax)
    return log_sum


def _chunk_loss(hidden: Tensor, tiles: list[Tensor], targets: Tensor) -> tuple[Tensor, Iterator[Tensor]]:
    """Each token's loss, and the gradient of its logits (softmax − one-hot), one tile of the vocabulary at a time."""
    tile_size = len(tiles[0])
    target_tile = targets[:, None] // tile_size  # negative for an ignored token
    columns = [(targets[:, None] % tile_size).clamp(max=len(tile) - 1) for tile in tiles]
    softmaxes, log_sums, target_logits = [], [], []
    for tile, column in zip(tiles, columns, strict=True):
        logits = hidden @ tile.T
        target_logits.append(logits.gather(1, column))
        log_sums.append(_softmax_in_place(logits))
        softmaxes.append(logits)
    is_scored = target_tile >= 0
    log_sum = torch.cat(log_sums, 1).logsumexp(1, keepdim=True)
    losses = (log_sum - torch.cat(target_logits, 1).gather(1, target_tile.clamp(min=0))) * is_scored

    def gradients() -> Iterator[Tensor]:
        at_target = (-losses).expm1().to(hidden.dtype)
        for index, column in enumerate(columns):
            tile_share = (log_sums[index] - log_sum).exp() * is_scored
            gradient = softmaxes.pop(0).mul_(tile_share.to(hidden.dtype))
            yield gradient.scatter_(1, column, at_target.where(target_tile == index, gradient.gather(1, column)))

    return losses[:, 0], gradients()


class _HeadLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, a chunk of tokens at a time, so that no logits are kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        # A CPU wants tiles that stay in its cache. A GPU wants few launches, and a compiler a short graph.
        wants_few_tiles = hidden.is_cuda or torch.compiler.is_compiling()
        chunk_size = 16384 if wants_few_tiles else 2048
        tile_size = 8192 if wants_few_tiles else 2048
        if hidden.element_size() > 2:
            chunk_size //= 4
        # Pretrained GPT-2's logits lie near −100, where bf16 rounds them by up to 0.25. Subtracting the mean row
        # brings them near 0 and leaves the softmax as it is.
        mean = weight.mean(0)
        tiles = [_centred(tile, mean, hidden.dtype) for tile in weight.split(tile_size)]
        d_hidden = torch.zeros_like(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32))
        d_weight = torch.empty_like(weight) if training and weight.requires_grad else None
        losses = []
        for start in range(0, len(hidden), chunk_size):
            rows = slice(start, start + chunk_size)
            loss, gradients = _chunk_loss(hidden[rows], tiles, targets[rows])
            losses.append(loss)
            if not training:
                continue
            for index, gradient in enumerate(gradients):
                accumulate(d_hidden[rows], gradient @ tiles[index])
                if d_weight is not None:
                    store = accumulate if start else Tensor.copy_
                    store(d_weight[index * tile_size : (index + 1) * tile_size], gradient.T @ hidden[rows])
        each = torch.cat(losses)
        ctx.save_for_backward(d_hidden, d_weight)
        ctx.mark_non_differentiable(each)
        return each.sum(), each

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = ctx.saved_tensors
        return d_hidden * d_total, None if d_weight is None else d_weight.mul_(d_total), None, None
