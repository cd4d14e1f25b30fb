"""Word tables as people really keep them: the clean table's numbers, or a refusal that names an option."""

import logging
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, event, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import TESTS
from transformers import AutoModelForCausalLM, AutoTokenizer

from cogformers.analysis import predict, reading_times, surprisal
from cogformers.errors import InputError

CASES = TESTS / "fixtures" / "cases"
STORIES = [
    "The old man who lived beside the river was never seen in the town again after that long winter.",
    "She had left the keys on the table, and nobody in the house could say who had taken them.",
    "When the rain stopped we went down to the shore and looked for the boat that had come loose.",
]


@pytest.fixture(scope="module")
def score(lm_folder):
    model = AutoModelForCausalLM.from_pretrained(lm_folder, memory_noise=False)
    tokenizer = AutoTokenizer.from_pretrained(lm_folder)
    return lambda texts, **options: surprisal(model, texts, tokenizer, **options)


def fit(data, **options):
    source = CASES / data if isinstance(data, str) else data
    return reading_times([], source, **{"surprisal_column": "surprisal", "lags": 1} | options)


def word_table(stories=STORIES):
    rows = [(text, place, word) for text, story in enumerate(stories, 1) for place, word in enumerate(story.split(), 1)]
    return pd.DataFrame(rows, columns=["text_id", "position", "word"])


@st.composite
def honest_tables(draw):
    """The stories as a table, with a key for each row's word, and how to write it."""
    table = word_table().assign(key=lambda rows: [f"k{index}" for index in rows.index])
    names = {
        "text_id": draw(st.sampled_from(["text_id", "Text.ID", "item", "story", "Geschichte"])),
        "position": draw(st.sampled_from(["position", "zone", "Word Nr", "IA_ID", "Stelle", None])),
        "word": draw(st.sampled_from(["word", "WORD", "IA_LABEL"])),
        "reader": draw(st.sampled_from(["participant", "subject_nr", "WorkerId", "Person"])),
    }
    count = draw(st.sampled_from(["from 1", "from 0", "through"]))
    table["position"] = {"from 1": table.position, "from 0": table.position - 1, "through": table.index + 1}[count]
    if draw(st.booleans()):  # the first two stories as conditions of one item
        column = draw(st.sampled_from(["condition", "Cond"]))
        table = table.assign(**{column: table.text_id.map({1: "a", 2: "b", 3: "a"})}).replace({"text_id": {2: 1}})
    if readers := draw(st.sampled_from([0, 0, 2, 3])):
        table = pd.concat([table.assign(reader=f"r{who}") for who in range(readers)], ignore_index=True)
    order = draw(st.sampled_from(["as read", "shuffled", "by word", "by text and word", "by place", "by text"]))
    keys = {
        "by word": ["word"],
        "by text and word": ["text_id", "word"],
        "by place": ["position"],
        "by text": ["text_id"],
    }
    table = table.sample(frac=1, random_state=0) if order == "shuffled" else table
    table = table.sort_values(keys[order], kind="stable") if order in keys else table
    if names["position"] is None:
        # With its order lost and its texts under an unknown name, a table is no longer an honest one.
        assume(names["text_id"] != "Geschichte" or order not in ("shuffled", "by place"))
        table = table.drop(columns="position")
    return table.rename(columns=names), draw(st.sampled_from(",;\t"))


@settings(max_examples=150)
@given(honest_tables())
def test_an_honest_table_never_gives_another_number(score, tmp_path_factory, written):
    table, separator = written
    table.to_csv(path := tmp_path_factory.getbasetemp() / "honest.csv", sep=separator, index=False)
    try:
        result = score(path)
    except InputError as error:
        event("refused")
        assert re.search(r"`\w+[`=]", str(error))
    else:
        event("scored")
        assert_allclose(result.surprisal, score(STORIES).surprisal[result.key.str[1:].astype(int)], atol=1e-3)


@st.composite
def honest_units(draw):
    """A table of reading times in other units and spellings, how to write it, and the options that say so."""
    table, options = pd.read_json(CASES / "array.json"), {}
    if draw(st.booleans()):
        table, options["time_unit"] = table.assign(time=table.time / 1000), "s"
    name, factor, settled = draw(
        st.sampled_from(
            [
                ("surprisal", 1, {}),
                ("surprisal_nats", np.log(2), {}),
                ("logprob", -np.log(2), {"log_probabilities": True, "unit": "nats"}),
                ("log2prob", -1, {"log_probabilities": True, "unit": "bits"}),
            ]
        )
    )
    table[name] = table.pop("surprisal") * factor
    table = table.rename(columns={"time": draw(st.sampled_from(["time", "RT", "Reading Time"]))})
    separator, decimal = draw(st.sampled_from([",.", ";,", "\t.", "\t,"]))
    return table, name, {"sep": separator, "decimal": decimal}, options | settled | {"decimal": decimal}


@given(honest_units())
def test_honest_units_never_give_another_number(tmp_path_factory, written):
    table, column, form, settled = written
    table.to_csv(path := tmp_path_factory.getbasetemp() / "units.csv", index=False, **form)
    try:
        result = fit(path, surprisal_column=column)
    except InputError as error:
        assert re.search(r"`\w+[`=]", str(error))
        result = fit(path, surprisal_column=column, **settled)
    figures = ["rows", "delta_ll", "slope_sum"]
    assert_allclose(result.results[figures], fit("array.json").results[figures], rtol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.rename(columns={"text_id": "item", "position": "zone"}).sort_values("word"),
        lambda rows: rows.drop(columns="position").assign(word_index=rows.index + 1).sample(frac=1, random_state=0),
        lambda rows: rows.drop(columns="position").assign(length=rows.word.str.len(), row=rows.index),
        lambda rows: rows.drop(columns="position").assign(clause=rows.position // 7, word_nr=rows.position % 7),
        lambda rows: rows.drop(columns="position").assign(condition=rows.text_id % 2, region=rows.position // 5),
        lambda rows: rows.assign(condition=rows.text_id, text_id=1),
        lambda rows: rows.drop(columns="position").assign(tokens=rows.word.map(list)),
        lambda rows: rows[:19][["word"]].assign(line=rows.position // 6, word_id=pd.factorize(rows.word[:19])[0]),
        lambda rows: rows.assign(sentence=[STORIES[text - 1] for text in rows.text_id]),
    ],
)
def test_ordinary_tables_need_no_option(score, change):
    table = change(word_table())
    assert_allclose(score(table).surprisal, score(STORIES).surprisal[table.index], atol=1e-3)


def test_a_counter_of_a_usual_name_gives_the_order_and_is_shown(score, caplog):
    caplog.set_level(logging.INFO, "cogformers")
    table = score(CASES / "shuffled-words.csv")
    assert_allclose(table.surprisal, score(["The value is returned."]).surprisal[[3, 0, 2, 1]], atol=1e-4)
    assert "(words: word; texts: text_id; order: word_index). It starts: 'The value is returned.'" in caplog.text


@pytest.mark.parametrize(
    ("name", "option", "settled", "texts"),
    [
        (
            "two-conditions.csv",
            "`text_id_column",
            {"text_id_column": ["text_id", "condition"]},
            ["The value is returned.", "The value are returned."],
        ),
        (
            "sentence-and-word.csv",
            "`text_column='sentence'`",
            {"text_column": "sentence"},
            ["The function will return the value", "He ate the value"],
        ),
        ("table-as-txt.txt", "`text_column", {"text_column": "stimulus"}, ["It is here."]),
    ],
)
def test_a_table_with_two_readings_names_the_option_that_settles_it(score, name, option, settled, texts):
    with pytest.raises(InputError, match=option):
        score(CASES / name)
    assert_allclose(score(CASES / name, **settled).surprisal, score(texts).surprisal, atol=1e-4)


def test_versions_of_a_text_are_noticed_under_any_name_and_the_user_may_overrule(score):
    table = pd.read_csv(CASES / "two-conditions.csv").rename(columns={"condition": "Fassung"})
    with pytest.raises(InputError, match="'Fassung' cuts a text"):
        score(table)
    assert_allclose(score(table, trust_row_order=True).surprisal, score([" ".join(table.word)]).surprisal, atol=1e-4)


def test_invisible_characters_change_nothing_but_joiners_stay(score):
    clean, marked = score(CASES / "invisible-characters.txt").surprisal.to_numpy().reshape(2, -1)
    assert_allclose(marked, clean, atol=1e-4)
    assert score(["می\u200cرود"]).tokens[0] > score(["میرود"]).tokens[0]


def test_a_row_of_data_is_no_header(classifier_folder):
    assert len(predict(classifier_folder, CASES / "commas-in-a-tsv.tsv")) == 3
    with pytest.raises(InputError, match="`text_column"):
        predict(classifier_folder, CASES / "header-in-data.csv")
    assert len(predict(classifier_folder, CASES / "header-in-data.csv", text_column="utterance")) == 4


@pytest.mark.parametrize("name", ["r-write-table.txt", "r-row-names.tsv", "array.json", "excel-unicode.txt"])
def test_files_as_other_programs_write_them(name):
    (result,) = fit(name).results.itertuples()
    assert (result.rows, result.delta_ll) == (84, pytest.approx(0.62, abs=0.005))


def test_readers_under_another_programs_names(caplog):
    caplog.set_level(logging.INFO, "cogformers")
    fit("unnamed-readers.csv")
    assert "Read 4 texts with 47 words, as 3 participants." in caplog.text


@pytest.mark.parametrize(
    ("name", "option", "settled", "column", "expected"),
    [
        ("german.csv", "`language", {"language": "de"}, "delta_ll", 0.001),
        ("dot-thousands.csv", "`decimal", {"decimal": ","}, "slope_sum", 18.2),
        ("seconds.csv", "`time_unit='s'`", {"time_unit": "s"}, "slope_sum", 6.10),
        (
            "log-probabilities.csv",
            "`log_probabilities",
            {"log_probabilities": True, "unit": "bits"},
            "slope_sum",
            6.10,
        ),
    ],
)
def test_a_doubtful_unit_or_language_is_asked_for(name, option, settled, column, expected):
    with pytest.raises(InputError, match=option):
        fit(name)
    assert fit(name, **settled).results[column][0] == pytest.approx(expected, rel=0.003, abs=0.0006)


def test_times_of_zero_and_codes_for_missing_are_excluded():
    excluded, kept = fit("zero-times.csv"), fit("zero-times.csv", keep_zero_times=True)
    times = pd.read_csv(CASES / "zero-times.csv").time
    assert excluded.results.delta_ll[0] == pytest.approx(0.54, abs=0.005)
    assert excluded.exclusions.set_index("reason").rows["time of 0 or less"] == (times <= 0).sum()
    assert kept.exclusions.set_index("reason").rows["time below 0"] == (times < 0).sum() < (times <= 0).sum()


def test_residual_times_must_be_named_and_then_lose_no_row():
    table = pd.read_json(CASES / "array.json").assign(time=lambda rows: rows.time - 300)
    with pytest.raises(InputError, match="`time_unit='other'`"):
        fit(table)
    assert fit(table, time_unit="other").results.delta_ll[0] == pytest.approx(fit("array.json").results.delta_ll[0])


def test_sentence_edges():
    table = fit("sentence-edges.csv", lags=0, exclude_sentence_edges=True, folds=2).predictors
    assert table.word[~table.included_time].tolist() == ["So", "I.", "Then", "dawn.", "We", "rest."]


def test_ready_surprisals_lose_only_the_rows_whose_lags_cross_a_gap():
    whole, partial = fit("array.json").predictors, fit("one-word-missing.csv").predictors
    lost = set(map(tuple, whole[whole.included_time][["text_id", "position"]].to_numpy(int).tolist()))
    lost -= set(map(tuple, partial[partial.included_time][["text_id", "position"]].to_numpy(int).tolist()))
    assert lost == {(1, 6), (1, 7)}


def test_stimuli_may_be_sentences(tmp_path, lm_folder):
    pd.DataFrame({"text_id": [1, 2, 3], "sentence": STORIES}).to_csv(tmp_path / "stimuli.csv")
    table = word_table().assign(time=np.random.default_rng(0).normal(300, 30, len(word_table())))
    options = {"samples": 2, "lags": 0}
    whole = reading_times({"m": lm_folder}, table, **options).predictors
    partial = reading_times({"m": lm_folder}, table.drop(4), stimuli=tmp_path / "stimuli.csv", **options).predictors
    assert_allclose(partial.surprisal_m_lag0, whole.surprisal_m_lag0.drop(4))
    with pytest.raises(InputError, match="lags cannot be"):
        fit(table, lags=10**6)


@pytest.mark.parametrize(
    ("change", "option"),
    [
        (lambda rows: rows.rename(columns={"text_id": "Nr"}).assign(position=rows.index), "`text_id_column"),
        (lambda rows: rows.set_axis(["Nr", "zone", "word"], axis=1).sort_values("zone"), "`position_column"),
        (lambda rows: rows.set_axis(["Nr", "Ort", "word"], axis=1).sample(frac=1, random_state=0), "`position_column"),
        (lambda rows: rows[["word"]].assign(item=rows.index + 1), "`text_id_column"),
        (lambda rows: rows.assign(IA_LABEL=rows.word, word=rows.word.mask(rows.position == 1, "NA")), "`word_column"),
    ],
)
def test_a_usual_name_that_the_data_contradicts(score, change, option):
    with pytest.raises(InputError, match=option):
        score(change(word_table()))


def test_what_a_fit_cannot_know_is_asked_for():
    table = pd.read_csv(CASES / "sentence-edges.csv").assign(position=lambda rows: rows.index + 1)
    with pytest.raises(InputError, match="`stimuli"):
        fit(table[table.word != "dawn."], exclude_sentence_edges=True)
    with pytest.raises(InputError, match="`unit='nats'` or `unit"):
        fit("log-probabilities.csv", log_probabilities=True)


def test_each_readers_time_goes_before_the_mean_and_a_unit_follows_its_column():
    table = pd.read_json(CASES / "array.json")
    renamed = table.rename(columns={"time": "RT"}).assign(meanItemRT=300)
    renamed = renamed.assign(input_surprisal=table.surprisal * np.log(2), input_surprisal_unit="nats")
    slope = fit(renamed, surprisal_column="input_surprisal").results.slope_sum[0]
    assert slope == pytest.approx(fit(table).results.slope_sum[0])
