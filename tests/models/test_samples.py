"""`forward(samples=N)`, against a batch of copies that is given the same noise."""

import pytest
import torch
from support import tiny_lm, tiny_wrapped
from torch.testing import assert_close

from cogformers.noisy_attention import reference_attention

IDS = torch.randint(1, 50, (1, 12), generator=torch.Generator().manual_seed(0))
NOISY = {"initial_decay": 1.1, "precision_floor": 0.3}


@pytest.mark.parametrize("family", ["wmgpt2", "gpt2", "mistral"])
@pytest.mark.parametrize("samples", [1, 4, 5])
@torch.no_grad()
def test_samples_are_copies_with_opposite_noise(monkeypatch, family, samples):
    model = tiny_lm(**NOISY) if family == "wmgpt2" else tiny_wrapped(family, relative_noise=False, **NOISY)
    model.eval()
    drawn = []
    randn = torch.randn
    monkeypatch.setattr(torch, "randn", lambda *args, **kwargs: drawn.append(randn(*args, **kwargs)) or drawn[-1])
    found = model(IDS, samples=samples, use_cache=False).logits

    def replayed(*args, **kwargs):
        noise = drawn.pop(0)
        return torch.stack([noise[row // 2] * (-1) ** row for row in range(samples)])

    monkeypatch.setattr(torch, "randn", replayed)
    assert_close(found, model(IDS.expand(samples, -1), use_cache=False).logits, atol=1e-4, rtol=1e-4)


def test_samples_need_one_text_and_noise():
    for model, ids in ((tiny_lm(), IDS.repeat(2, 1)), (tiny_lm(memory_noise=False), IDS)):
        with pytest.raises(ValueError, match="`samples` needs"):
            model(ids, samples=2, use_cache=False)


def test_the_layout_has_a_row_for_each_sample_as_the_kernel_needs(monkeypatch):
    rows = []

    def attention(q, k, v, noise, tables, scale, layout):
        rows.append((len(q), len(layout.groups)))
        return reference_attention(q, k, v, noise, tables, scale, layout)

    monkeypatch.setattr("cogformers.noisy_attention.noisy_attention", attention)
    tiny_lm()(IDS, attention_mask=(torch.arange(12) > 2)[None], samples=4, use_cache=False)
    assert rows == [(1, 1), (4, 4)]
