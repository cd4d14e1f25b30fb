import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import GPT2, MINILM, prose, read_tsv
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from cogformers.analysis import surprisal
from cogformers.analysis.lm import word_input
from cogformers.analysis.lm.alignment import join_words
from cogformers.errors import InputError

TEXTS = ["The value is returned.", "Hello", "If a name is not found in the class, an error is raised.", "It fell."]


@pytest.fixture(scope="module")
def plain(lm_folder):
    """A model without noise, and its tokenizer."""
    return AutoModelForCausalLM.from_pretrained(lm_folder, memory_noise=False), AutoTokenizer.from_pretrained(lm_folder)


def nats(pair, texts, **options):
    return surprisal(pair[0], texts, pair[1], unit="nats", **options)


def llama(tokenizer):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.3, **shape)).eval(), tokenizer


@torch.no_grad()
def after(model, ids):
    return model(torch.tensor([ids])).logits[0, -1].double().softmax(-1)


def by_hand(pair, pieces, limit=99):
    """The definition: a forward pass for each token. Each piece is a word with any space before it."""
    model, tokenizer = pair
    spaced = torch.tensor([token.startswith("Ġ") for token in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))])
    words, values = [tokenizer.encode(piece, split_special_tokens=True) for piece in pieces], []

    def boundary(ids):
        return after(model, ids)[spaced].sum() + after(model, ids)[tokenizer.eos_token_id]

    for index, word in enumerate(words):
        ids = [
            tokenizer.bos_token_id,
            *(token for earlier in words[max(0, index - limit) : index] for token in earlier),
        ]
        probability = (
            1 / boundary(ids) if pieces[index][0] == " " else 1 if index else 1 / after(model, ids)[~spaced].sum()
        )
        for token in word:
            probability, ids = probability * after(model, ids)[token], [*ids, token]
        if index + 1 == len(words) or pieces[index + 1][0] == " ":
            probability *= boundary(ids)
        values.append(-probability.log().item())
    return values


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("Hello", ["Hello"]),
        ("  The\u00a0cafe\u0301  😀 мир 你好 ", ["The", " café", " 😀", " мир", " 你好"]),
        ("a <|endoftext|> b", ["a", " <|endoftext|>", " b"]),
    ],
)
def test_words_have_the_surprisal_of_the_definition(plain, text, pieces):
    table = nats(plain, [text])
    assert table.word.tolist() == text.split()
    assert_allclose(table.surprisal, by_hand(plain, pieces), atol=1e-4)
    assert_allclose(surprisal(plain[0], [text], plain[1]).surprisal * np.log(2), table.surprisal)


def test_punctuation_and_blank_words_in_rows_of_their_own(plain):
    table = nats(plain, pd.DataFrame({"word": ["It", "", "fell", ",", None, "NA", "."], "mine": range(7)}))
    assert table.mine.tolist() == list(range(7)) and table.surprisal[[1, 4]].isna().all()
    assert_allclose(table.surprisal.dropna(), by_hand(plain, ["It", " fell", ",", " NA", "."]), atol=1e-4)
    assert table.surprisal.min() > 0


@pytest.mark.parametrize(
    "text",
    [
        'He| said|,| "|No|!|"| (|twice|)|.',
        "I| do|n't| know| -| Ann|'s| 5|%",
        "他|说|：|“|你好|”|我|有|3|个|。",
        "It| was| '|fine|'| today",
        "the| boys|'| room",
        "Er| sagt| „|Hallo|“| und",
        '"Why| not|?|"| she| asked',
    ],
)
def test_spacing_of_rows(text):
    assert join_words([piece.strip() for piece in text.split("|")])[0] == text.replace("|", "")


@pytest.mark.parametrize("limit", [0, 2])
def test_a_context_limit_in_words(plain, limit):
    pieces = ["The", " value", " is", " not", " returned."]
    assert_allclose(
        nats(plain, ["".join(pieces)], context_words=limit).surprisal, by_hand(plain, pieces, limit), atol=1e-4
    )


def test_a_window_that_slides_by_one_token(plain):
    ids = plain[1].encode(prose(300).strip())
    table = nats(
        plain, [prose(300)], level="token", stride=1, start_token=False, boundary_correction=False, entropy=True
    )
    predictions = [after(plain[0], ids[max(0, index - 31) : index]) for index in range(1, len(ids))]
    assert table.token_id.tolist() == ids and np.isnan(table.surprisal[0])
    assert_allclose(
        table.surprisal[1:], [-p[token].log() for p, token in zip(predictions, ids[1:], strict=True)], atol=1e-4
    )
    assert_allclose(table.entropy[1:], [torch.special.entr(p).sum() for p in predictions], atol=1e-4)
    assert_allclose(table.next_entropy[:-1], table.entropy[1:])


def test_far_past_the_context_window(plain):
    table = nats(plain, ["the " * 1100], level="token")
    ids = [0, *table.token_id]
    assert table.position.max() == 1100 and np.isfinite(table.surprisal).all()
    assert table.surprisal[1000] == pytest.approx(-after(plain[0], ids[975:1001])[ids[1001]].log().item(), abs=1e-4)


def test_a_tokenizers_own_start_token_is_not_doubled():
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.train_from_iterator(
        [prose(5000)], trainers.BpeTrainer(vocab_size=200, special_tokens=["<s>", "</s>", "<unk>"])
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    model, tokenizer = pair = llama(
        PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    )
    ids = tokenizer.encode("the")
    boundary = [1, *(index for token, index in tokenizer.get_vocab().items() if token[0] == "▁")]
    (row,) = nats(pair, ["the"]).itertuples()
    assert len(ids) == 2 and row.surprisal_uncorrected == pytest.approx(
        -after(model, [0])[ids[1]].log().item(), abs=1e-4
    )
    correction = (after(model, [0])[boundary].sum() / after(model, ids)[boundary].sum()).log().item()
    assert row.surprisal == pytest.approx(row.surprisal_uncorrected + correction, abs=1e-4)


def test_a_lower_casing_tokenizer_keeps_the_alignment():
    pair, words = llama(AutoTokenizer.from_pretrained(MINILM)), ["İstanbul", "ÉTÉ", "Unbelievably", "STRAßE"]
    table = nats(pair, [" ".join(words)])
    assert table.word.tolist() == words and table.tokens.tolist() == [len(pair[1].tokenize(word)) for word in words]
    assert_allclose(table.surprisal, nats(pair, ["istanbul ete unbelievably straße"]).surprisal)


def test_a_token_that_spans_rows_is_shared():
    pair = llama(AutoTokenizer.from_pretrained(GPT2))
    split = nats(pair, pd.DataFrame({"word": ['"It', "fell", ".", '"']}))
    assert split.tokens.tolist() == [2, 1, 0.5, 0.5]
    assert split.surprisal.sum() == pytest.approx(nats(pair, ['"It fell."']).surprisal.sum())


@given(texts=st.lists(st.text('ab .,"é😀\u00a0你', max_size=30), min_size=1, max_size=4), batch=st.integers(1, 4))
def test_values_are_positive_and_the_texts_own(plain, texts, batch):
    together, alone = nats(plain, texts, batch_size=batch), nats(plain, texts[:1])
    assert_allclose(together.surprisal[together.text_id == 1], alone.surprisal, atol=1e-4)
    assert (together.surprisal[together.word != ""] >= 0).all()


@pytest.fixture
def items():
    rows = [
        (1, condition, place, word)
        for condition, text in zip("ab", TEXTS[::2], strict=True)
        for place, word in enumerate(text.split(), 1)
    ]
    return pd.DataFrame(rows, columns=["item", "condition", "position", "word"])


def test_repeated_and_shuffled_rows_come_back_as_they_were(plain, items, monkeypatch):
    monkeypatch.setattr(word_input, "CHUNK", 2)
    expected = items.assign(surprisal=nats(plain, TEXTS[::2]).surprisal)
    for rows in (expected, pd.concat([expected, expected[2:]]).sample(frac=1, random_state=0)):
        table = nats(plain, rows, text_id_column=["item", "condition"])
        assert table.word.tolist() == rows.word.tolist()
        assert_allclose(table.surprisal, table.input_surprisal.astype(float), atol=1e-4)


def test_regions_sum_their_words(plain, items):
    items["region"] = np.where(items.position < 3, "start", "rest")
    words = nats(plain, items, text_id_column="condition")
    regions = nats(plain, items, text_id_column="condition", region_column="region")
    assert regions.words[:2].tolist() == ["The value", "is returned."]
    assert_allclose(regions.surprisal, words.groupby(["condition", "region"], sort=False).surprisal.sum())


def test_tables_that_would_give_a_wrong_context_are_refused(plain, items):
    for table, identity, message in (
        (items, "item", "Position 1 of text '1' has both 'The' and 'If'"),
        (items.drop(2), "condition", "No row has position 3 of text 'a'"),
        (items.drop(0), "condition", "No row has position 1 of text 'a'"),
        (items.drop(columns="position").assign(subject=items.index % 2), "condition", "`position_column"),
        (items.assign(condition=items.condition.where(items.position == 1)), "condition", "empty in data row 2"),
        (pd.concat([items[:4]] * 3).drop(columns="position"), "condition", "the same 4 words come 3 times"),
        (items.assign(word="x" * 10_001), "condition", "limit of 10,000"),
    ):
        with pytest.raises(InputError, match=message):
            nats(plain, table, text_id_column=identity)
    with pytest.raises(InputError, match="samples cannot be"):
        nats(plain, TEXTS, samples=10**9)
    with pytest.raises(InputError, match=r"not a complete|causal language model"):
        surprisal(MINILM, TEXTS)


@pytest.mark.parametrize("name", ["provo", "natural_stories"])
def test_gpt2_matches_the_published_surprisals(corpora, name):
    words = read_tsv(corpora / "reading" / f"{name}.tsv").groupby("text_id").head(701)
    table = surprisal(GPT2, words, unit="nats").groupby("text_id").head(700)
    assert_allclose(table.surprisal, table.gpt2_nats.astype(float), atol=0.003)
    assert_allclose(table.surprisal_uncorrected, table.gpt2_nats_uncorrected.astype(float), atol=0.003)
