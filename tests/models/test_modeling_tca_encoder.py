"""The classifier on an intact encoder, against that encoder as transformers runs it."""

import json

import pytest
import torch
from support import ENCODERS, random_encoder, random_model
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForSequenceClassification

from cogformers import TCAForSequenceClassification
from cogformers.train.classifier.conditions import CONDITIONS

SEPARATOR = 2


def on_encoder(folder, kind="bert", **fields):
    random_encoder(kind).save_pretrained(folder)
    model = TCAForSequenceClassification.from_encoder(folder, **fields)
    model.fit_idf([range(3, 30), range(20, 40)])
    model.calibrate([0.5, 0.8])
    return model, AutoModel.from_pretrained(folder)


@torch.no_grad()
@pytest.mark.parametrize("kind", ENCODERS)
def test_it_starts_as_the_encoder_whatever_the_padding_and_loads_as_it_was_saved(tmp_path, kind):
    model, encoder = on_encoder(tmp_path / "encoder", kind, num_labels=3)
    ids = torch.randint(3, 50, (1, model.config.max_position_embeddings))
    types = {"token_type_ids": (torch.arange(ids.shape[1])[None] > 4).long()}
    expected = encoder(ids, **types if kind == "bert" else {}).last_hidden_state
    assert_close(model.bert(ids, **types).last_hidden_state, expected)
    with pytest.raises((IndexError, RuntimeError)):  # so the limit is no shorter than the encoder's
        encoder(torch.cat([ids, ids[:, :1]], 1))

    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.1)
    text, padding = ids[:, :6], torch.zeros(1, 3, dtype=torch.long)
    padded = torch.cat([torch.cat([text, padding], 1), torch.cat([padding, text], 1)])
    model.save_pretrained(tmp_path / "saved")
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    assert_close(loaded(padded, (padded > 0).long()).logits, model(text).logits.expand(2, -1))
    stored = (tmp_path / "saved" / "config.json").read_text()
    assert json.loads(stored)["format_version"] == 2 and str(tmp_path) not in stored


@pytest.mark.parametrize("condition", CONDITIONS)
def test_every_condition_starts_as_the_identity_and_can_leave_it(tmp_path, condition):
    model, encoder = on_encoder(tmp_path, **CONDITIONS[condition])
    ids = torch.randint(3, 50, (2, 7))
    assert_close(model.bert(ids).last_hidden_state, encoder(ids).last_hidden_state)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):  # the head, then the layers' outputs, then what is before them
        optimiser.zero_grad()
        model(ids, labels=torch.tensor([0, 1])).loss.backward()
        optimiser.step()
    assert all(layer.attention["self"].value.weight.grad.any() for layer in model.bert.encoder["layer"])


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "between"), [("bert", [SEPARATOR]), ("roberta", [SEPARATOR] * 2), ("mpnet", [SEPARATOR] * 2)]
)
def test_a_pair_read_apart_is_two_texts_read_alone(tmp_path, kind, between):
    model, encoder = on_encoder(tmp_path, kind, pairs_apart=True, sep_token_id=SEPARATOR)
    pair = torch.tensor([[3, 10, 11, 12, *between, 20, 21, SEPARATOR, 0, 0]])
    mask = (pair > 0).long()
    pooled = model.pool(model.bert(pair, mask).last_hidden_state, pair, mask)
    first = encoder(torch.tensor([[3, 10, 11, 12, SEPARATOR]])).last_hidden_state[0]
    second = encoder(torch.tensor([[3, 20, 21, SEPARATOR]])).last_hidden_state[0]
    u, v = (total / total.norm() for total in (first.sum(0), first[0] + second[1:].sum(0)))
    assert_close(pooled.comparison[0], torch.cat([u - v, (u - v).abs(), u * v]))


def test_dropout_and_new_tokens_reach_the_encoder(tmp_path):
    model, _ = on_encoder(tmp_path / "a", "distilbert")
    ids = torch.randint(3, 50, (2, 7))
    assert_close(*(model.train().bert(ids).last_hidden_state for _ in range(2)))
    model, _ = on_encoder(tmp_path / "b", "distilbert", hidden_dropout_prob=0.5)
    assert not torch.allclose(*(model.train().bert(ids).last_hidden_state for _ in range(2)))
    model.resize_token_embeddings(410, mean_resizing=False)
    model.save_pretrained(tmp_path / "c")
    assert AutoModel.from_pretrained(tmp_path / "c")(torch.tensor([[405]])).last_hidden_state.isfinite().all()


def test_what_is_no_encoder_or_does_not_fit_it_is_refused(tmp_path):
    random_model("gpt2").save_pretrained(tmp_path / "gpt2")
    with pytest.raises(ValueError, match="is no encoder"):
        TCAForSequenceClassification.from_encoder(tmp_path / "gpt2")
    with pytest.raises(ValueError, match="that of the pretrained encoder"):
        on_encoder(tmp_path / "bert", hidden_size=32)
    with pytest.raises(ValueError, match="vocab_size is that of the encoder"):
        on_encoder(tmp_path / "bert", vocab_size=500)


def test_the_new_layers_are_always_the_same_so_that_an_adapter_fits_again(tmp_path):
    random_encoder().save_pretrained(tmp_path)
    assert_close(*(TCAForSequenceClassification.from_encoder(tmp_path).state_dict() for _ in range(2)))
