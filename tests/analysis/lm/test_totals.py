import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from support import random_model
from transformers import AutoTokenizer

from cogformers.analysis import surprisal
from cogformers.analysis.sentence_ends import sentence_ends

TEXTS = ["The value is returned. Mr. Lee names it.", "", "The value is a name"]


@pytest.fixture
def plain(lm_folder):
    return random_model(), AutoTokenizer.from_pretrained(lm_folder)


def test_totals_are_the_sums_of_their_words(plain):
    model, tokenizer = plain
    table = pd.DataFrame({"text": TEXTS, "condition": list("abc")})
    by_word = surprisal(model, table, tokenizer).surprisal
    texts = surprisal(model, table, tokenizer, level="text", entropy=True, next_words=1)
    assert_allclose(texts.surprisal, [by_word[:8].sum(), np.nan, by_word[9:].sum()], rtol=1e-6)
    assert list(texts.condition) == list("abc") and list(texts.words) == TEXTS
    sentences = surprisal(model, table, tokenizer, level="sentence")
    assert list(sentences.words[:2]) == ["The value is returned.", "Mr. Lee names it."]
    assert list(sentences.sentence_number) == [1, 2, 1, 1]
    assert_allclose(sentences.surprisal[:2], [by_word[:4].sum(), by_word[4:8].sum()], rtol=1e-6)


def test_without_a_start_token_a_total_is_the_models_own_loss(plain):
    model, tokenizer = plain
    ids = torch.tensor([tokenizer.encode(TEXTS[0])])
    options = {"start_token": False, "boundary_correction": False, "unit": "nats"}
    total = surprisal(model, TEXTS[:1], tokenizer, level="text", **options).surprisal[0]
    assert total == pytest.approx(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1), rel=1e-5)


def test_the_next_words_are_the_models_likeliest(plain):
    model, tokenizer = plain
    table = surprisal(model, TEXTS, tokenizer, next_words=3)
    for row, context in ((1, "The value"), (13, TEXTS[2])):
        expected = model(torch.tensor([[0, *tokenizer.encode(context)]])).logits[0, -1].softmax(-1).topk(3)
        assert_allclose(table.filter(like="next_probability").loc[row], expected.values.detach(), rtol=1e-4)
        for shown, token in zip(table.filter(like="next_word").loc[row], expected.indices, strict=True):
            piece = tokenizer.decode([token])
            assert shown.removeprefix("…") == (piece.strip() or repr(piece)[1:-1])
            assert shown.startswith("…") == piece[0].isalnum()


def test_under_noise_the_next_word_has_the_probability_that_its_surprisal_says(lm_folder):
    table = surprisal(lm_folder, TEXTS[2:], level="token", next_words=100, samples=5)
    probabilities = table.filter(like="next_probability").to_numpy()[:-1]
    wanted = 2 ** -table.surprisal.to_numpy()[1:, None]
    is_listed = wanted[:, 0] > probabilities[:, -1]
    assert is_listed.any() and np.isclose(probabilities, wanted, rtol=1e-4).any(1)[is_listed].all()


def test_the_next_word_has_no_more_context_than_any_other(plain):
    model, tokenizer = plain
    table = surprisal(model, TEXTS[2:], tokenizer, level="token", entropy=True, next_words=1, context_words=1)
    assert_allclose(table.next_entropy, table.entropy.shift(-1))
    assert table.next_word_1.iloc[-1] == ""


@pytest.mark.parametrize(
    "text", ['He said " Go . "|" No . "|She left .', "Cats vs. Dogs.|See Fig. 2 ( now ! )|It ends. ", "One.|Two"]
)
def test_where_sentences_end(text):
    sentences = [sentence.split(" ") for sentence in text.split("|")]
    ends = sentence_ends([word for sentence in sentences for word in sentence])
    assert np.flatnonzero(ends[:-1]).tolist() == (np.cumsum(list(map(len, sentences)))[:-1] - 1).tolist()
