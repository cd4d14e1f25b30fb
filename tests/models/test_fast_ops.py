import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from cogformers.fast_ops import head_loss, lean_linear


@given(tokens=st.sampled_from([1, 5, 600]), words=st.sampled_from([2, 2048, 2049, 4500]), ignored=st.floats(0, 1))
def test_loss_and_gradients_equal_cross_entropy(tokens, words, ignored):
    hidden, weight = (torch.randn(size, 6, dtype=torch.float64, requires_grad=True) for size in (tokens, words))
    targets = torch.randint(words, (tokens,)).masked_fill(torch.rand(tokens) < ignored, -100)
    total, each = head_loss(hidden, weight, targets)
    expected = F.cross_entropy(hidden @ weight.T, targets, reduction="none")
    assert_close(each, expected)
    assert_close(
        torch.autograd.grad(3 * total, [hidden, weight]), torch.autograd.grad(3 * expected.sum(), [hidden, weight])
    )


def test_logits_near_minus_100_survive_bf16():
    hidden, targets = torch.randn(200, 64) + 1, torch.randint(3000, (200,))
    weight = torch.randn(3000, 64) * 0.1 - 1.5
    with torch.autocast("cpu", torch.bfloat16):
        _, each = head_loss(hidden, weight, targets)
    assert_close(each, F.cross_entropy(hidden @ weight.T, targets, reduction="none"), atol=0.03, rtol=0)


@pytest.mark.parametrize("gelu", [False, True])
def test_lean_linear_is_as_near_to_float64_as_bf16_allows(gelu):
    inputs = [(torch.randn(shape) * 3).requires_grad_() for shape in ((2, 70, 48), (48, 32), (32,))]
    x, weight, bias = (tensor.double() for tensor in inputs)
    outputs = lean_linear(*inputs, gelu), (F.gelu(x, approximate="tanh") if gelu else x) @ weight + bias
    direction = torch.randn(2, 70, 32)
    ours, exact = ([output, *torch.autograd.grad((output * direction).sum(), inputs)] for output in outputs)
    assert all((mine - right).norm() < 0.01 * right.norm() for mine, right in zip(ours, exact, strict=True))
