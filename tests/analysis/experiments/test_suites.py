"""`suites`, against sentence probabilities straight from a stock model, and statsmodels' statistics."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.proportion import proportion_confint
from support import GPT2, cli, prose, random_model, read_tsv
from transformers import AutoTokenizer

from cogformers.analysis import suites
from cogformers.errors import InputError


@pytest.fixture
def saved(tmp_path, lm_folder):
    def save(family):
        model, tokenizer = random_model(family), AutoTokenizer.from_pretrained(lm_folder)
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / family)

        @torch.no_grad()
        def bits(text, start=(0,)):
            ids = torch.tensor([*start, *tokenizer.encode(text)])
            nats = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum")
            return nats.item() / np.log(2)

        return str(tmp_path / family), bits

    return save


@pytest.fixture
def pairs():
    words = [word for word in prose().split() if word.isalpha()]
    good = [words[start : start + 3 + start % 3] for start in range(0, 160, 4)]
    bad = [[*sentence[:-2], sentence[-1], sentence[-2]] for sentence in good]
    bad[0] = good[0]
    table = {"sentence_good": map(" ".join, good), "sentence_bad": map(" ".join, bad), "UID": ["one", "two"] * 20}
    return pd.DataFrame(table)


def suite(formulas=("(2;%x%) + (3;%x%) > (2;%y%) + (3;%y%)",), **fields):
    def condition(name, *contents):
        regions = [{"region_number": number, "content": text} for number, text in enumerate(contents, 1)]
        return {"condition_name": name, "regions": regions}

    items = [
        {"conditions": [condition("x", f" The {noun} ", "", "is set ."), condition("y", "A", noun, "is set .")]}
        for noun in ("value", "name", "class", "object", "string", "method")
    ]
    return {"meta": {"name": "mine"}, "predictions": [{"formula": text} for text in formulas], "items": items} | fields


@pytest.mark.parametrize("family", ["gpt2", "opt", "llama"])
def test_pairs_get_the_totals_of_a_stock_model_although_prefixes_are_shared(saved, pairs, family):
    folder, bits = saved(family)
    found = suites(folder, pairs, boundary_correction=False)
    good, bad = pairs.sentence_good.map(bits), pairs.sentence_bad.map(bits)
    assert_allclose(found.items[["surprisal_good", "surprisal_bad"]].T, [good, bad], atol=1e-3)
    assert list(found.items.correct) == list(good < bad) and not found.items.correct[0]
    overall = found.results.set_index("suite").loc["overall"]
    assert_allclose([overall.low, overall.high], proportion_confint((good < bad).sum(), 40, method="wilson"))
    marks = pd.Series(["*", "**", "# ", "?*", "∗"] * 8)
    starred = suites(folder, pairs.assign(sentence_bad=marks + pairs.sentence_bad), boundary_correction=False)
    assert starred.items.equals(found.items)


def test_the_command_compares_models_on_a_folder(saved, pairs, tmp_path):
    (tmp_path / "data").mkdir()
    pairs.to_json(tmp_path / "data" / "pairs.json", orient="records")
    (tmp_path / "data" / "suite.json").write_text(json.dumps(suite(), indent=1))
    files = [word for name in ("output", "items", "comparisons") for word in (f"--{name}", tmp_path / f"{name}.tsv")]
    cli(
        "suites",
        saved("gpt2")[0],
        saved("llama")[0],
        "--data",
        tmp_path / "data",
        *files,
        "--figure",
        tmp_path / "a.pdf",
    )
    results, items, comparisons = (read_tsv(path) for path in files[1::2])
    assert list(results.suite[:4]) == ["one", "two", "mine", "overall"] and list(results["items"][:4]) == [
        20,
        20,
        6,
        46,
    ]
    test = mcnemar(pd.crosstab(*items.correct.to_numpy().reshape(2, -1)))
    assert comparisons.p_value.iloc[-1] == comparisons.p_holm.iloc[-1] == pytest.approx(test.pvalue)
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


def test_regions_are_summed_with_and_without_a_start_token(saved, tmp_path):
    folder, bits = saved("gpt2")
    last = bits("The value is set .") - bits("The value")
    whole = bits("A value is set .", start=())
    for formulas, options in (
        ([f"(2;%x%) + (3;%x%) = {last}"], {}),
        ([f"(*;%y%) = {whole}"], {"start_token": False, "word_separator": " "}),
        ([f"(3;%x%) = {last}", "(1;%x%) < 0"], {"first_prediction": True}),
    ):
        (tmp_path / "suite.json").write_text(json.dumps(suite(formulas)))
        found = suites(folder, tmp_path / "suite.json", boundary_correction=False, **options)
        assert list(found.items.correct) == [True] + [False] * 5
    assert not suites(folder, tmp_path / "suite.json", boundary_correction=False).items.correct.any()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(suite())[:-9], "truncated"),
        (json.dumps(suite(items=[{"conditions": [{"condition_name": "x"}]}])), "missing required field `regions`"),
        (json.dumps(suite(["(1;%z%) < 2"])), "Item 1 lacks the condition 'z'"),
        (json.dumps(suite(["(4;%x%) < 2"])), "lacks region 4"),
        (json.dumps(suite(["(1;%x%) <"])), "ends too early"),
        (json.dumps(suite(["1 < 2"])), "names no region"),
        (json.dumps(suite(meta={"metric": "mean"})), "only be summed"),
        (json.dumps(suite([])), "length >= 1"),
        ('{"predictions": [], "a": ' + "[" * 100_000, "no valid SyntaxGym suite"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_malformed_suite_is_refused_before_a_model_is_loaded(tmp_path, text, message):
    (tmp_path / "suite.json").write_text(text)
    with pytest.raises(InputError, match=message):
        suites("no/model", tmp_path / "suite.json")


def test_a_suite_may_span_files_and_a_pair_keeps_its_own_spaces(saved, tmp_path):
    folder, bits = saved("gpt2")
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("good,bad,suite\nIt is set ?,It are set ?,one\n")
    found = suites(folder, [tmp_path / "a.csv", tmp_path / "b.csv"], boundary_correction=False).items
    assert list(found["item"]) == ["a:1", "b:1"]
    assert_allclose(found.surprisal_good, bits("It is set ?"), atol=1e-3)


def test_the_same_pairs_twice_are_refused(pairs):
    with pytest.raises(InputError, match="twice"):
        suites("no/model", [pairs, pairs])


def test_gpt2_gets_the_published_verdicts(corpora):
    names = ["center_embed", "reflexive_prep_fem"]
    files = [corpora / "experiments" / "syntaxgym" / f"{name}.json.gz" for name in names]
    found = suites(GPT2, files, start_token=False, boundary_correction=False, word_separator=" ")
    published = pd.read_csv(corpora / "experiments" / "syntaxgym_gpt2.csv")
    assert list(found.items.correct) == list(published.correct[published.suite.isin(names)])
