import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import tiny_lm
from torch.testing import assert_close

from cogformers.modeling_wmgpt2 import VALUE_GAIN
from cogformers.train.lm import muon
from cogformers.train.lm.muon import MuonAdamW, orthogonalised

ADAM = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}


@given(rows=st.integers(1, 40), extra=st.integers(20, 40), tall=st.booleans(), exponent=st.integers(-12, 6))
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(rows, extra, tall, exponent):
    matrix = torch.randn(rows, rows + extra, generator=torch.Generator().manual_seed(rows)) * 10.0**exponent
    result = orthogonalised(matrix.T[None])[0].T if tall else orthogonalised(matrix[None])[0]
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ result @ right.T
    assert 0.6 < values.diag().min() <= values.diag().max() < 1.25
    assert values.fill_diagonal_(0).abs().max() < 0.1


def test_a_zero_gradient_gives_no_step():
    assert not orthogonalised(torch.zeros(1, 4, 6)).any()


@pytest.fixture
def stepped():
    """A model after three steps on random gradients, its first weights, and those gradients."""
    model = tiny_lm(n_embd=128, n_layer=1)
    before = copy.deepcopy(dict(model.named_parameters()))
    optimizer = MuonAdamW(model, [name for name in before if "ln_" not in name], **ADAM)
    gradients = [{name: torch.randn_like(weight) for name, weight in before.items()} for _ in range(3)]
    for step in gradients:
        for name, weight in model.named_parameters():
            weight.grad = step[name].clone()
        optimizer.step()
    return dict(model.named_parameters()), before, gradients


def change_under(make_optimizer, weight, gradients):
    moved = torch.nn.Parameter(weight.detach().clone())
    optimizer = make_optimizer([moved])
    for gradient in gradients:
        moved.grad = gradient.clone()
        optimizer.step()
    return moved - weight


@pytest.mark.parametrize(
    ("name", "columns", "gain"),
    [
        ("mlp.c_fc", slice(None), 1),
        ("mlp.c_proj", slice(None), 1),
        ("attn.c_attn", slice(0, 128), 1),
        ("attn.c_attn", slice(128, 256), 1),
        ("attn.c_attn", slice(256, 384), VALUE_GAIN),
        ("attn.c_proj", slice(None), 1 / VALUE_GAIN),
    ],
)
def test_matrices_move_as_under_pytorchs_muon(stepped, name, columns, gain):
    after, before, gradients = stepped
    name = f"transformer.h.0.{name}.weight"
    settings = {"lr": 0.01 * gain, "weight_decay": 0.1 / gain, "momentum": muon.MOMENTUM}
    expected = change_under(
        lambda weights: torch.optim.Muon(weights, adjust_lr_fn="match_rms_adamw", **settings),
        before[name][:, columns],
        [step[name][:, columns] for step in gradients],
    )
    change = (after[name] - before[name])[:, columns]
    assert (change - expected).norm() < 0.04 * expected.norm()  # PyTorch's rounds to bf16


@pytest.mark.parametrize(("name", "weight_decay"), [("transformer.wte.weight", 0.1), ("transformer.ln_f.weight", 0)])
def test_other_weights_move_as_under_adamw(stepped, name, weight_decay):
    after, before, gradients = stepped
    settings = ADAM | {"weight_decay": weight_decay}
    expected = change_under(
        lambda weights: torch.optim.AdamW(weights, **settings), before[name], [step[name] for step in gradients]
    )
    assert_close(after[name] - before[name], expected)
