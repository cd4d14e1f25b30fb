"""Each limit in docs/files.md is refused by name."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import GPT2, MINILM, prose
from transformers import AutoTokenizer

from cogformers.analysis import predict, surprisal
from cogformers.analysis.lm import alignment
from cogformers.common.options import InputOptions
from cogformers.errors import InputError
from cogformers.tabular.reader import open_table
from cogformers.tabular.writer import write_table

FORMATS = ["csv", "tsv.gz", "jsonl", "json", "parquet", "xlsx"]


def written(path, texts):
    frame = pd.DataFrame({"text": texts})
    if path.suffix == ".json":
        frame.to_json(path, orient="records", indent=1)
    else:
        write_table(frame, path)
    return path


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_long_row(tmp_path, monkeypatch, suffix):
    for module in ("common.files", "tabular.formats"):
        monkeypatch.setattr(f"cogformers.{module}.MAX_LINE", 1000)
    assert len(open_table(written(tmp_path / f"a.{suffix}", ["a" * 950]), ["text"], InputOptions()).frame()) == 1
    with pytest.raises(InputError, match="limit of 1,000 characters"):
        open_table(written(tmp_path / f"b.{suffix}", ["a"] * 60 + ["a" * 1001]), ["text"], InputOptions()).frame()


@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
def test_a_file_that_unpacks_to_far_more_than_its_size(tmp_path, monkeypatch, suffix):
    frame, path = pd.DataFrame({"text": [f"{index}{'a' * 30_000}" for index in range(100)]}), tmp_path / f"a.{suffix}"
    frame.to_parquet(path, compression="zstd") if suffix == "parquet" else frame.to_excel(path)
    monkeypatch.setattr("cogformers.tabular.formats.ALWAYS_UNPACKED", 1_000_000)
    with pytest.raises(InputError, match="100 times its size"):
        open_table(path, ["text"], InputOptions())


def test_long_rows_come_in_smaller_chunks(monkeypatch):
    monkeypatch.setattr("cogformers.tabular.reader.CHUNK_CHARACTERS", 25)
    table = open_table(pd.DataFrame({"text": ["a" * 10] * 7}), ["text"], InputOptions())
    assert [len(chunk) for chunk in table.chunks()] == [3, 3, 1]


@pytest.mark.parametrize("texts", [["é " * 700_000], pd.DataFrame({"word": ["a" * 9999, "b" * 9999] * 101})])
def test_a_long_text(lm_folder, texts):
    with pytest.raises(InputError, match="limit of 2,000,000 bytes"):
        surprisal(lm_folder, texts)


def test_a_classifier_reads_only_the_start_of_a_long_text(classifier_folder):
    long, start = predict(classifier_folder, [prose() * 30, prose(2000)]).score
    assert long == pytest.approx(start)


def test_fewer_groups_of_samples_give_the_same_surprisal_and_a_like_error(lm_folder, monkeypatch):
    many = surprisal(lm_folder, [prose(600)])
    monkeypatch.setattr("cogformers.analysis.lm.sampling.GROUP_TOKENS", 1)
    few = surprisal(lm_folder, [prose(600)])
    assert_allclose(few.surprisal, many.surprisal)
    assert np.median(few.surprisal_se / many.surprisal_se) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("name", [GPT2, MINILM])
@pytest.mark.parametrize("separator", [None, ""])
def test_a_text_in_passages_has_the_tokens_of_the_whole(monkeypatch, name, separator):
    tokenizer, words = AutoTokenizer.from_pretrained(name), prose(3000).replace(",", " , é").split()
    (whole,) = alignment.align(tokenizer, [words], separator)
    assert whole.ids.tolist() == tokenizer.encode(alignment.join_words(words, separator)[0], add_special_tokens=False)
    monkeypatch.setattr(alignment, "PASSAGE_WORDS", 60)
    np.testing.assert_equal(alignment.align(tokenizer, [words], separator), [whole])
