import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import tiny_classifier, tiny_lm, tiny_wrapped
from torch.nn import functional as F
from torch.testing import assert_close

from cogformers import fast_ops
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


def gradients(model, ids, bf16):
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = model(ids, labels=ids, skip_logits=True).loss
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_fused_gradients_are_as_near_to_fp32_as_bf16_allows():
    model = tiny_lm(vocab_size=2100, n_positions=90, initial_decay=0.12)
    model.learn_decay()
    ids = torch.randint(2100, (3, 90))
    with model.fusing():
        fused = gradients(model, ids, bf16=True)
    assert fast_ops._Fusion.can_compile
    for ours, exact in zip(fused, gradients(model, ids, bf16=False), strict=True):
        assert (ours - exact).norm() < 0.05 * exact.norm()


def test_without_a_compiler_the_work_is_done_all_the_same(monkeypatch):
    def no_compiler(graph, inputs):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(fast_ops._Fusion, "can_compile", True)
    torch.compiler.reset()
    total = torch.ones(7, 5, 3, dtype=torch.float64)
    with fast_ops.fusing(), torch.compiler.set_stance(force_backend=no_compiler):
        fast_ops.accumulate(total, torch.ones(7, 5, 3))
    assert (total == 2).all() and not fast_ops._Fusion.can_compile


@pytest.mark.parametrize("rows", [1, 3, 12])
@torch.no_grad()
def test_the_products_for_amd_give_the_same_logits(monkeypatch, rows):
    monkeypatch.setattr(fast_ops, "SMALL_PRODUCT", 0)
    ids = torch.randint(1, 50, (rows, 12))
    for model in (tiny_lm(initial_decay=0.3), tiny_wrapped(memory="alibi"), tiny_classifier().eval()):
        logits = []
        for prefers in (False, torch.backends.mkldnn.is_available()):
            monkeypatch.setattr(fast_ops, "PREFERS_ONEDNN", prefers)
            torch.manual_seed(0)
            logits.append(model(ids).logits)
        assert_close(*logits, atol=1e-4, rtol=1e-4)
