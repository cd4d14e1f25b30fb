"""`effects`, against token probabilities straight from a stock model and SciPy's tests."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from support import GPT2, cli, prose, random_model, read_tsv
from transformers import AutoModelForCausalLM, AutoTokenizer

from cogformers.analysis import effects, reading_times, surprisal
from cogformers.errors import InputError

NOUNS = ["value", "name", "class", "object", "string", "method"]
MIDDLES = {"a/x": "", "a/y": "that", "b/x": "in use", "b/y": "of this one"}
CONTRAST = {"contrast": ("a/x", "a/y")}


@pytest.fixture(scope="module")
def stock(tmp_path_factory, lm_folder):
    folder = tmp_path_factory.mktemp("stock")
    random_model("gpt2").save_pretrained(folder)
    AutoTokenizer.from_pretrained(lm_folder).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def items():
    rows = [
        {"item": number, "condition": condition, "before": f"The {noun} {middle}".strip(), "half": number // 3}
        for number, noun in enumerate(NOUNS)
        for condition, middle in MIDDLES.items()
    ]
    table = pd.DataFrame(rows)
    return table.assign(sentence=table.before + " *is* not found.", plain=table.before + " is not found.")


@torch.no_grad()
def bits_of_last_word(folder, texts):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def total(text):
        ids = torch.tensor([0, *tokenizer.encode(text)])
        return torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum").item()

    return np.array([total(text) - total(text.rpartition(" ")[0]) for text in texts]) / np.log(2)


def test_effects_intervals_and_tests_equal_an_independent_calculation(stock, items):
    found = effects(stock, items, **CONTRAST, interaction=list(MIDDLES), boundary_correction=False).results
    tests = []
    for weights in ([1, -1, 0, 0], [1, -1, -1, 1]):
        for ending in (" is", " is not", " is not found."):
            differences = bits_of_last_word(stock, items.before + ending).reshape(-1, 4) @ weights
            test = stats.ttest_1samp(differences, 0)
            tests.append([differences.mean(), *test.confidence_interval(), test.pvalue])
    assert_allclose(found[["effect", "low", "high", "p_value"]], tests, atol=1e-3)
    ordered = found.sort_values("p_value")
    assert_allclose(ordered.p_holm, np.maximum.accumulate(ordered.p_value * np.arange(6, 0, -1)).clip(upper=1))
    assert list(found.region) == [0, 1, 2] * 2 and set(found["items"]) == {6}


def test_every_way_to_keep_items_gives_the_same_effects(stock, items):
    expected = effects(stock, items, **CONTRAST).results.effect
    plain = items.drop(columns="sentence").rename(columns={"plain": "sentence"})
    plain = plain.assign(word="Is", place=plain.before.str.split().str.len() + 1)
    plain[["one", "two"]] = plain.condition.str.split("/", expand=True)
    regions = plain.assign(verb="is", end="not found .").melt(
        ["item", "condition"], ["before", "verb", "end"], "region"
    )
    wide = plain.pivot(index="item", columns="condition", values="sentence")
    wide[["at_x", "at_y"]] = plain.pivot(index="item", columns="condition", values="place")[["a/x", "a/y"]]
    for table, options in (
        (plain, {"critical_column": "word"}),
        (plain.assign(sentence="*" + plain.sentence), {"critical_column": "word"}),
        (plain.sample(frac=1, random_state=0), {"critical_column": "place", "condition_column": ["one", "two"]}),
        (plain.assign(place=plain.place - 1.0), {"critical_column": "place", "count_from": 0}),
        (wide, {"critical_column": ["at_x", "at_y"]}),
        (items.pivot(index="item", columns="condition", values="sentence"), {}),
    ):
        assert_allclose(effects(stock, table, **CONTRAST, **options).results.effect, expected, atol=1e-4)
    by_region = effects(stock, regions, **CONTRAST, text_column="value", region_column="region", critical_region="verb")
    assert_allclose(by_region.results.effect[:2], expected[:2], atol=1e-4)


def test_groups_and_a_sentence_that_ends_early(stock, items):
    items.loc[0, "sentence"] = "The value *is* not"
    found = effects(stock, items, **CONTRAST, group_column="half").results
    assert list(found["items"]) == [3, 3, 2, 3, 3, 3]
    alone = effects(stock, items[items.half == 1], **CONTRAST).results
    assert_allclose(found.effect[found.group == "1"], alone.effect, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"window": 8}, {"context_words": 1}])
@pytest.mark.parametrize("samples", [None, 5])
def test_an_identical_prefix_gets_identical_surprisal_under_noise(lm_folder, options, samples):
    endings = {"a": "found", "b": "found in the class or in the module"}
    table = pd.DataFrame([{name: f"The {noun} *is* not {end}" for name, end in endings.items()} for noun in NOUNS])
    noisy = f"{lm_folder},decay=3"
    found = effects(noisy, table, contrast=("a", "b"), samples=samples, **options)
    assert found.items.groupby(["item", "region"]).surprisal.agg(np.ptp).max() < 1e-5
    apart = [surprisal(noisy, [text.replace("*", "")], samples=5, **options).surprisal[2] for text in table.iloc[0]]
    assert options or abs(apart[0] - apart[1]) > 1e-3


def test_milliseconds_follow_from_the_slopes_of_a_reading_time_table(stock, items, tmp_path):
    reading = pd.DataFrame({"text_id": np.arange(200) // 40, "word": prose().split()[:200]})
    reading.assign(time=np.random.default_rng(0).normal(300, 30, 200)).to_csv(tmp_path / "reading.csv", index=False)
    slopes = reading_times(stock, tmp_path / "reading.csv").results.iloc[0]
    found = effects(stock, items, contrast=("b/y", "b/x"), calibrate=tmp_path / "reading.csv", unit="nats").results

    def predicted(text):  # for the word after the critical one, which is the last but one
        bits = surprisal(stock, [text]).surprisal.to_numpy()
        return sum(slopes[f"slope_lag{lag}"] * bits[-2 - lag] for lag in range(4))

    times = items[items.condition.str[0] == "b"].plain.map(predicted).to_numpy().reshape(-1, 2)
    assert found.effect_ms[1] == pytest.approx(np.diff(times).mean(), abs=1e-3)
    cli("reading-times", stock, "--data", tmp_path / "reading.csv", "--output", tmp_path / "fit.csv")
    stored = effects(stock, items, contrast=("b/y", "b/x"), calibrate=tmp_path / "fit.csv").results
    assert_allclose(stored.effect_ms, found.effect_ms, atol=1e-6)


def test_a_file_with_only_its_conditions_whose_names_have_signs(stock, tmp_path):
    (tmp_path / "a.csv").write_text("+that,-that\nIt says that it *is*,It says it *is*\nSo that we *do*,So we *do*\n")
    cli("effects", stock, "--data", tmp_path / "a.csv", "--contrast", "-that", "+that", "--output", tmp_path / "b.tsv")
    assert list(read_tsv(tmp_path / "b.tsv").contrast) == ["-that - +that"]


@pytest.mark.parametrize(
    ("regions", "texts", "message"),
    [
        (["1", "10", "2"], ["a", "c", "b"], "in the order 1, 10, 2"),
        (["x", "2", "x"], ["a", "b", "c"], "in the order"),
        (["1", "1", "2", "2"], ["a", "c", "b", "d"], "has 2 rows"),
        (["1", "2", "3"], ["NA", "b", "c"], "holds NA"),
    ],
)
def test_regions_that_make_no_one_sentence_are_refused(regions, texts, message):
    table = pd.DataFrame({"item": 1, "region": regions, "a": texts, "b": texts})
    with pytest.raises(InputError, match=message):
        effects("no/model", table, contrast=("a", "b"), region_column="region", critical_region="2")


def test_the_command_shows_the_critical_words_and_writes_its_files(stock, items, tmp_path, caplog):
    items.assign(place=3).to_csv(tmp_path / "items.csv", index=False)
    files = ["--output", tmp_path / "out.tsv", "--items", tmp_path / "rows.tsv", "--figure", tmp_path / "effect.svg"]
    off_by_one = ["--text-column", "plain", "--critical-column", "place", "--contrast", "a/x", "a/y"]
    with caplog.at_level("INFO", "cogformers"):
        cli("effects", stock, f"{stock},memory=alibi", "--data", tmp_path / "items.csv", *off_by_one, *files)
    assert "of a/x - a/y: is / that, is / that" in caplog.text and "In 6 of 6 items" in caplog.text
    assert len(read_tsv(tmp_path / "out.tsv")) == 6 and set(read_tsv(tmp_path / "rows.tsv").words[:1]) == {"is"}
    assert "<svg" in (tmp_path / "effect.svg").read_text()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda table: table.drop(index=4), {}, "Item 1 lacks the condition 'a/x'"),
        (lambda table: table.assign(item=1), {}, "It has 6 rows"),
        (lambda table: table, {"contrast": ("a/x", "a/z")}, "no condition 'a/z'"),
        (lambda table: table, {"contrast": None}, "Name a treatment"),
        (lambda table: table, {"text_column": "plain"}, "has no critical word"),
        (lambda table: table.assign(sentence="It walk*ed* on"), {}, "part of a word"),
        (lambda table: table.assign(sentence="*It* is *not*"), {}, "one span"),
        (lambda table: table.assign(sentence="*It* is"), {"start_token": False}, "first word"),
        (lambda table: table.assign(word="is"), {"critical_column": "word"}, "has an asterisk"),
        (lambda table: table.assign(sentence="It is", word="was"), {"critical_column": "word"}, "does not have"),
        (lambda table: table.assign(sentence="Is it as is?", word="is"), {"critical_column": "word"}, "2 times"),
        (lambda table: table.assign(sentence="It is", word=0), {"critical_column": "word"}, "has no word 0"),
        (lambda table: table.assign(sentence="It is 2", word=2), {"critical_column": "word"}, "numbers or the words"),
    ],
)
def test_faulty_items_are_refused_before_a_model_is_loaded(items, change, options, message):
    with pytest.raises(InputError, match=message):
        effects("no/model", change(items), **CONTRAST | options)


def test_gpt2_gives_the_published_garden_path_effects(corpora):
    items = corpora / "experiments" / "sap" / "items_ClassicGP.csv"
    design = {"contrast": ("ambiguous", "unambiguous"), "critical_column": ["disambPositionAmb", "disambPositionUnamb"]}
    found = effects(GPT2, items, **design, group_column="condition", spillover=0, convention="paper", start_token=True)
    assert_allclose(found.results.effect, [2.35, 6.91, 2.83], atol=0.01)
