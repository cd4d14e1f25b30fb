"""A linear layer that keeps less for its backward pass, for bf16 training on a CPU. It travels with every checkpoint.

Autocast keeps a rounded copy of each weight, and a GELU keeps both its input and its output. This keeps only the weight
itself and the GELU's input, and makes the rest again when it is needed.
"""

import math
from typing import Any

import torch
from torch import Tensor

# GPT-2's GELU is x · sigmoid(SCALE · (x + CUBIC · x³)). On a CPU, these few passes cost less than its one tanh.
SCALE, CUBIC = math.sqrt(8 / math.pi), 0.044715


def is_lean(x: Tensor) -> bool:
    """Whether `lean_linear` pays. A compiler makes such choices itself."""
    training_in_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return x.device.type == "cpu" and x.requires_grad and training_in_bf16 and not torch.compiler.is_compiling()


def lean_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    """x @ weight + bias in bf16, where x first goes through GPT-2's GELU on request."""
    return _LeanLinear.apply(x.flatten(0, -2).bfloat16(), weight, bias, gelu).unflatten(0, x.shape[:-1])


def _gate(x: Tensor, squares: Tensor) -> Tensor:
    return torch.addcmul(x, squares, x, value=CUBIC).mul_(SCALE).sigmoid_()


class _LeanLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.gelu = gelu
        product = (_gate(x, x * x).mul_(x) if gelu else x) @ weight.to(x.dtype)
        return product if bias is None else product.add_(bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_x = d_output @ weight.to(x.dtype).T
        if ctx.gelu:
            squares = x * x
            gate = _gate(x, squares)
            x = x * gate
            steepness = squares.mul_(3 * CUBIC * SCALE).add_(SCALE).mul_(x)
            d_x.mul_(steepness.addcmul_(steepness, gate, value=-1).add_(gate))
        _, for_weight, for_bias, _ = ctx.needs_input_grad
        return d_x, x.T @ d_output if for_weight else None, d_output.sum(0) if for_bias else None, None
