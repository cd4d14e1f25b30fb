"""What only a GPU can show. tests/test_noisy_attention.py runs the kernel on one too."""

import pytest
import torch
from support import tiny_classifier, tiny_lm
from torch.testing import assert_close
from transformers import TrainingArguments

from cogformers import noisy_attention
from cogformers.train import TCATrainer, WMTrainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def padded_batch():
    ids = torch.randint(1, 50, (4, 24), device="cuda")
    return ids, (torch.arange(24, device="cuda") >= torch.tensor([[0], [3], [9], [0]], device="cuda")).long()


@pytest.mark.parametrize("kind", ["lm", "clt", "none"])
def test_a_training_step_never_waits_for_the_host(tmp_path, kind):
    ids, mask = padded_batch()
    args = TrainingArguments(tmp_path, bf16=True)
    trainer = (
        WMTrainer(tiny_lm(n_embd=64), args)
        if kind == "lm"
        else TCATrainer(tiny_classifier(gate=kind), args, token_dropout=0.1)
    )
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids if kind == "lm" else ids[:, 0] % 3}
    model, trainer.current_gradient_accumulation_steps = trainer.accelerator.prepare(trainer.model), 1
    trainer.training_step(model, batch)  # the gate looks at its table once
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.training_step(model, batch, trainer._get_num_items_in_batch([batch], ids.device))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_model_is_the_same_on_the_kernel_and_on_the_portable_path(monkeypatch, dtype):
    monkeypatch.setattr(torch, "randn", torch.ones)
    model, (ids, mask) = tiny_lm(n_embd=64, initializer_range=0.05, initial_decay=0.4).cuda(), padded_batch()
    model.learn_decay()

    def results():
        with torch.autocast("cuda", dtype):
            loss = model(ids, attention_mask=mask, labels=ids, skip_logits=True).loss
            cache = model(ids[:, :-1], attention_mask=mask[:, :-1])[1]
            decoded = model(ids[:, -1:], cache, mask).logits.float()
        return loss, decoded, torch.autograd.grad(loss, list(model.parameters()))

    fused = results()
    monkeypatch.setattr(noisy_attention, "noisy_attention", noisy_attention.blocked_attention)
    assert_close(fused, results(), atol=0.02, rtol=0.02)


def test_the_kernel_runs_under_torch_compile(monkeypatch):
    monkeypatch.setattr(torch, "randn", torch.ones)
    model, (ids, _) = tiny_lm(n_embd=64, n_layer=1, initializer_range=0.05).cuda().train(), padded_batch()
    with torch.autocast("cuda", torch.bfloat16):
        losses = [forward(ids, labels=ids, use_cache=False).loss for forward in (model, torch.compile(model))]
    assert_close(*(torch.autograd.grad(loss, model.lm_head.weight) for loss in losses), atol=0.02, rtol=0.02)


def test_unnormalised_branches_have_finite_gradients_at_very_large_scores():
    model = tiny_classifier(hidden_size=128, max_position_embeddings=64, gate="none", branch_norm="none").cuda().train()
    for layer in model.bert.encoder.layer:  # every score far below 0
        layer.attention.self.query.bias.data.fill_(300), layer.attention.self.key.bias.data.fill_(-300)
    ids = torch.randint(1, 50, (8, 64), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(ids, (ids > 5).long(), labels=ids[:, 0] % 3).loss
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(loss, list(model.parameters())))
