"""What a language model's run says about itself."""

import logging
import math
from collections import Counter

import datasets
import pytest
import torch
from support import LM_OPTIONS, prose, tiny_lm
from torch.nn import functional as F
from torch.testing import assert_close

from cogformers.train import train_lm
from cogformers.train.lm import learned
from cogformers.train.lm.learned import measure_learning
from cogformers.train.recipe import Start


def blocks(rows):
    return datasets.Dataset.from_dict({"input_ids": rows}).with_format("numpy")


IDS = torch.randint(50, (6, 40), generator=torch.Generator().manual_seed(0))
CPU = torch.device("cpu")
TRAIN = [[1, 1, 2, 7] * 10] * 3
VALIDATION = [*IDS[:5].tolist(), IDS[5, :11].tolist()]


@torch.no_grad()
def test_the_figures_of_a_noise_free_model_by_hand(tmp_path):
    model, start = tiny_lm(memory_noise=False), tiny_lm(memory_noise=False)
    model.save_pretrained(tmp_path / "model")
    start.save_pretrained(tmp_path / "start")
    saved_start = Start(str(tmp_path / "start"), None, start.config)
    figures = measure_learning(tmp_path / "model", saved_start, blocks(TRAIN), blocks(VALIDATION), CPU)

    rows = [torch.tensor(row) for row in VALIDATION]
    targets = torch.cat([row[1:] for row in rows])

    def in_context(model):
        return F.cross_entropy(torch.cat([model(row[None]).logits[0, :-1] for row in rows]), targets).item()

    last = torch.cat([row[:-1] for row in rows])
    readings = last[:, None], torch.stack([last.roll(len(last) // 2), last], 1)
    alone = min(F.cross_entropy(model(ids).logits[:, -1], targets).item() for ids in readings)
    counts = Counter(token for row in TRAIN for token in row)
    unigram = -sum(math.log((counts[token] + 1) / (120 + 50)) for token in targets.tolist()) / len(targets)
    expected = {
        "unigram_perplexity": math.exp(unigram),
        "start_perplexity": math.exp(in_context(start)),
        "context_gain": (alone - in_context(model)) / math.log(2),
    }
    assert figures == pytest.approx(expected, rel=1e-4, abs=1e-5)


@torch.no_grad()
def test_at_the_span_the_noise_is_as_large_as_the_values():
    model = tiny_lm(initial_decay=0.7)
    spans = learned.memory_spans(model, learned.batches(blocks(IDS.tolist()), model.device))[0]
    body = model.transformer
    states = body.h[0].ln_1(body.wte(IDS) + body.wpe.weight)[:, :-1].flatten(0, 1)
    values = states @ body.h[0].attn.c_attn.weight[:, 32:]
    assert_close(1 / (1e4 * torch.exp(-0.7 * spans) + 1e-4), values.var(0, correction=0).view(2, 8).mean(1))
    sample = learned.batches(blocks(VALIDATION), model.device)
    assert learned.memory_spans(tiny_lm(initial_decay=0.01), sample).unique().tolist() == [40]


@pytest.mark.parametrize(("penalty", "settled"), [(0, 1), (0.01, 0)])
def test_decay_has_not_settled_while_the_objective_still_pushes_it(tmp_path, penalty, settled):
    tiny_lm(initial_decay=0.01, precision_penalty=penalty).save_pretrained(tmp_path)
    assert measure_learning(tmp_path, None, blocks(TRAIN), blocks(VALIDATION), CPU)["decay_settled"] == settled


@pytest.fixture
def train(tmp_path, caplog):
    """Train on made-up text, and return the metrics and the messages."""
    (tmp_path / "text.txt").write_text(prose(), encoding="utf-8")
    caplog.set_level(logging.INFO, "cogformers")
    return lambda **options: (train_lm(tmp_path / "text.txt", tmp_path / "run", **options), caplog.text)


def test_a_run_from_scratch_says_what_it_learned(train, tmp_path):
    metrics, said = train(**LM_OPTIONS | {"max_steps": 150})
    assert metrics["eval_perplexity"] < 0.7 * metrics["eval_unigram_perplexity"] and "Warning" not in said
    assert f"A unigram model has {metrics['eval_unigram_perplexity']:.1f}" in said
    assert f"Context helps by {metrics['eval_context_gain']:.2f} bits" in said
    assert f"The memory spans {metrics['eval_memory_span']:.1f} tokens" in said
    assert "memory" in (tmp_path / "run" / "README.md").read_text(encoding="utf-8").split("## Metrics")[1]


def test_a_run_too_short_to_learn_says_so(train):
    _, said = train(**LM_OPTIONS | {"max_steps": 2})
    assert "than a unigram model" in said and "has not settled" in said


def test_a_frozen_decay_is_named(train, lm_folder):
    metrics, said = train(from_model=lm_folder, max_steps=3, decay_learning_rate=0)
    assert "θ was frozen" in said and "far worse" not in said
    assert metrics["eval_perplexity"] == pytest.approx(metrics["eval_start_perplexity"], rel=0.05)


def test_a_run_that_ends_far_worse_names_the_remedy(train, lm_folder):
    _, said = train(from_model=lm_folder, max_steps=3, learning_rate=1.0)
    assert "far worse than it began" in said and "`learning_rate`" in said
