import pytest
import torch
from torch.nn import functional as F

from cogformers.lean_linear import lean_linear


@pytest.mark.parametrize("gelu", [False, True])
def test_it_is_as_near_to_float64_as_bf16_allows(gelu):
    inputs = [(torch.randn(shape) * 3).requires_grad_() for shape in ((2, 70, 48), (48, 32), (32,))]
    x, weight, bias = (tensor.double() for tensor in inputs)
    outputs = lean_linear(*inputs, gelu), (F.gelu(x, approximate="tanh") if gelu else x) @ weight + bias
    direction = torch.randn(2, 70, 32)
    ours, exact = ([output, *torch.autograd.grad((output * direction).sum(), inputs)] for output in outputs)
    assert all((mine - right).norm() < 0.01 * right.norm() for mine, right in zip(ours, exact, strict=True))
