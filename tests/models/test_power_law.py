"""A second curve, through the same attention, cost, trainer and report as the paper's."""

import json

import pytest
import torch
from support import LM_OPTIONS, prose, tiny_lm
from torch.testing import assert_close
from transformers import AutoModel

from cogformers.train import train_lm


def test_outputs_gradients_and_cost_are_those_of_the_equations(monkeypatch):
    monkeypatch.setattr(torch, "randn", torch.ones)
    model, seen = tiny_lm(curve="power", initial_decay=3.0).double(), {}
    model.learn_decay()
    attention = model.transformer.h[0].attn
    attention.c_attn.register_forward_hook(lambda _, inputs, output: seen.update(qkv=output[0]))
    attention.c_proj.register_forward_pre_hook(lambda _, inputs: seen.update(z=inputs[0][0]))
    model(torch.arange(12)[None])

    q, k, v = seen["qkv"].view(12, 3, 2, 8).permute(1, 2, 0, 3)
    distance = torch.arange(12)[:, None] - torch.arange(12)
    weights = (q @ k.mT / 8**0.5).masked_fill(distance < 0, -torch.inf).softmax(-1)
    precision = 1e4 * (1 + distance.clamp(min=0)) ** -model.decay_rates()[0, :, None, None]
    z = weights @ v + (weights**2 / (precision + 1e-4)).sum(-1, keepdim=True).sqrt()
    assert_close(seen["z"], z.transpose(0, 1).flatten(1))
    raw = model.transformer.memory.raw_decay
    assert_close(*(torch.autograd.grad(output.square().sum(), raw, retain_graph=True) for output in (seen["z"], z)))

    pairs = [1e4 * (1 + query - key) ** -3.0 for query in range(40) for key in range(query)]
    assert model.precision_cost().item() == pytest.approx(sum(pairs) / len(pairs), rel=1e-6)


def test_it_trains_and_only_its_checkpoints_need_format_2(tmp_path, lm_folder):
    (tmp_path / "text.txt").write_text(prose())
    options = LM_OPTIONS | {"config": LM_OPTIONS["config"] | {"curve": "power"}, "max_steps": 20}
    metrics = train_lm(tmp_path / "text.txt", tmp_path / "run", **options)
    assert metrics["eval_decay_min"] > 0.05 and 0 < metrics["eval_memory_span"] <= 32
    assert AutoModel.from_pretrained(tmp_path / "run").config.curve == "power"
    versions = [
        json.loads((run / "config.json").read_text())["format_version"] for run in (lm_folder, tmp_path / "run")
    ]
    assert versions == [1, 2]
