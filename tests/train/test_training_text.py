"""What a model and its tokenizer are trained on."""

import datasets
import pandas as pd
import pytest
from support import CLASSIFIER_OPTIONS, prose, reviews
from transformers import AutoTokenizer

from cogformers.common.files import read_json, write_json
from cogformers.errors import InputError
from cogformers.train import train_classifier, train_lm
from cogformers.train.lm import corpus, wikitext
from cogformers.train.lm.options import LMOptions
from cogformers.train.lm.splits import open_corpora
from cogformers.train.tokenization import train_classifier_tokenizer, train_lm_tokenizer

WIKITEXT = [
    "",
    " = Harbour Bridge = \n",
    "",
    " The bridge 's deck ( 1 @,@ 200 m ) is \" well @-@ built \" , and didn 't cost $ 3 @.@ 5 million . \n",
    "",
    " = = History = = \n",
    "",
    " It stood in 1901 – 02 ; the owners ' plan failed . \n",
    "",
    " = Ferry = \n",
    "",
    " It runs at 9 km / h . \n",
]
ARTICLES = [
    "Harbour Bridge\nThe bridge's deck (1,200 m) is \"well-built\", and didn't cost $3.5 million.\n"
    "History\nIt stood in 1901–02; the owners' plan failed.",
    "Ferry\nIt runs at 9 km/h.",
]


def documents(source, **options):
    return [text for text, _ in open_corpora([str(source)], [], LMOptions(**options))["train"].pieces()]


def test_wikitext_is_read_as_articles_in_ordinary_spelling(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": datasets.Dataset.from_dict({"text": WIKITEXT})})
    (file := tmp_path / "wiki.raw").write_text("".join(row or " \n" for row in WIKITEXT), encoding="utf-8")
    assert documents("owner/wikitext") == documents(file) == ARTICLES
    assert documents("owner/wikitext", verbatim=True) == [row.strip() for row in WIKITEXT if row]


def test_wikitext_2_has_its_published_number_of_articles(corpora):
    assert len(documents(corpora / "text" / "wikitext2" / "valid.txt.gz")) == 60


def test_a_long_row_tokenises_as_a_whole(tmp_path, lm_folder, monkeypatch):
    tokenizer, text = AutoTokenizer.from_pretrained(lm_folder), prose(900).strip()
    reviews(1).assign(text=text).to_csv(tmp_path / "a.csv")
    monkeypatch.setattr(corpus, "LONGEST_PIECE", 50)
    (block,) = corpus.Corpus([tmp_path / "a.csv"], LMOptions()).blocks(tokenizer, 10_000)
    assert block["input_ids"].tolist() == [*tokenizer.encode(text), tokenizer.eos_token_id]


@pytest.mark.parametrize("kind", ["lm", "classifier"])
def test_a_vocabulary_holds_no_rare_word(kind):
    rows = [*reviews(200).text, *(f"Kwiatkowski wrote {n} times to Kwiatkowski " * 30 for n in range(4))]

    def train(min_rows):
        if kind == "lm":
            return train_lm_tokenizer(["\n".join(rows)], rows, 2000, min_rows)
        return train_classifier_tokenizer(rows, 2000, min_rows)

    assert any("wiatkowski" in token for token in train(1).get_vocab())
    tokenizer = train(5)
    assert not any("kow" in token or "wia" in token for token in tokenizer.get_vocab())
    assert tokenizer.tokenize(" lovely") == ["Ġlovely"]
    assert sorted(tokenizer.get_vocab().values()) == list(range(len(tokenizer)))
    assert tokenizer.decode(tokenizer.encode(" kwiatkowski", add_special_tokens=False)) == " kwiatkowski"


def test_a_run_does_not_resume_with_another_tokenizer(tmp_path):
    options = CLASSIFIER_OPTIONS | {"arguments": {"save_steps": 3}}
    table = reviews(20).assign(
        text=lambda rows: rows.text + [f" {letter}q{letter}q" for letter in "abcdefghijklmnopqrst"]
    )
    train_classifier(table, tmp_path, min_rows=1, **options)
    with pytest.raises(InputError, match="min_rows was 1"):
        train_classifier(table, tmp_path, **options)
    (tmp_path / "all_results.json").unlink()
    as_in_format_1 = {name: value for name, value in read_json(tmp_path / "run.json").items() if name != "min_rows"}
    write_json(tmp_path / "run.json", as_in_format_1)
    with pytest.raises(InputError, match="another tokenizer"):
        train_classifier(table, tmp_path, **options)


def test_an_empty_column_of_texts_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no text"):
        train_classifier(reviews(20).assign(text=""), tmp_path)


def test_a_name_on_many_lines_of_one_row_is_in_one_row(tmp_path):
    letter = "Dear Zbigniewska,\n" + "".join(f"line {n} is for Zbigniewska\n" for n in range(9))
    pd.DataFrame({"text": [*reviews(300).text, letter]}).to_csv(tmp_path / "a.csv")
    train_lm(tmp_path / "a.csv", tmp_path / "run", preset="tiny", context=16, max_steps=1)
    assert "igni" not in (tmp_path / "run" / "tokenizer.json").read_text(encoding="utf-8")


def test_a_shard_of_wikitext_may_start_inside_an_article(tmp_path):
    pd.DataFrame({"text": WIKITEXT[3:]}).to_parquet(tmp_path / "train-00001-of-00002.parquet")
    assert documents(tmp_path) == [ARTICLES[0].removeprefix("Harbour Bridge\n"), ARTICLES[1]]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (" It sold as ' Bad ' , or ' so ' . ", "It sold as 'Bad', or 'so'."),
        (' A 12 " single , called " Foo " and " Bar " . ', 'A 12" single, called "Foo" and "Bar".'),
        (" The boys ' and girls ' rooms . ", "The boys' and girls' rooms."),
    ],
)
def test_quotes_in_wikitext(stored, expected):
    assert wikitext.respelt(stored) == expected
