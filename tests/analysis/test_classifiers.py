"""What a user learns of a trained classifier: `evaluate` and `explain`."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logit
from sklearn.metrics import classification_report
from support import CLASSIFIER_OPTIONS, cli, random_encoder, read_tsv, reviews
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from cogformers.analysis import deletion, evaluate, explain, predict
from cogformers.analysis.report.explanation import words_in
from cogformers.classification.metrics import macro_scores
from cogformers.errors import InputError
from cogformers.train import train_classifier

TELLING = {"great", "lovely", "superb", "awful", "dreary", "poor"}


@pytest.fixture(scope="module")
def loaded(classifier_folder):
    model = AutoModelForSequenceClassification.from_pretrained(classifier_folder)
    return {"model": model, "tokenizer": AutoTokenizer.from_pretrained(classifier_folder)}


def test_evaluate_equals_the_pipeline_and_scikit_learn(tmp_path, classifier_folder, capsys):
    rows = reviews(40, seed=3)
    rows.loc[[3, 4, 5], "label"] = ["good", "bad", "good"]
    rows.loc[3, "text"] += " <script>"
    rows.assign(label=rows.label.str.upper().where(rows.index != 0, "NA")).to_csv(tmp_path / "test.csv")
    cli("evaluate", classifier_folder, tmp_path / "test.csv", "--report", tmp_path / "report")
    results = read_tsv(io.StringIO(capsys.readouterr().out)).set_index("label")

    rows = rows[1:]
    piped = pd.DataFrame(pipeline("text-classification", str(classifier_folder))(rows.text.tolist()), rows.index)
    expected = pd.DataFrame(classification_report(rows.label, piped.label, output_dict=True)).T
    np.testing.assert_allclose(
        results[["precision", "recall", "f1", "rows"]], expected.loc[["macro avg", "bad", "good"]]
    )
    assert results.accuracy["(all)"] == pytest.approx(expected.precision["accuracy"])
    confusion = read_tsv(tmp_path / "report" / "confusion.tsv").set_index("label")
    assert confusion.to_numpy().tolist() == pd.crosstab(rows.label, piped.label).to_numpy().tolist()
    errors = read_tsv(tmp_path / "report" / "errors.tsv")
    assert (errors.row - 1).tolist() == piped[piped.label != rows.label].score.nlargest(99).index.tolist()
    page = (tmp_path / "report" / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and "<script>" not in page


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({}, "has no labels"),
        ({"label": ["good", "fine"]}, r"has the labels \['fine'\]"),
        ({"label": [["good", "bad"], []]}, "several labels"),
    ],
)
def test_evaluate_names_what_is_wrong_with_the_labels(loaded, labels, message):
    with pytest.raises(InputError, match=message):
        evaluate(data=pd.DataFrame({"text": ["a", "b"]} | labels), **loaded)


def test_a_report_replaces_no_other_file(tmp_path, classifier_folder):
    reviews(4).to_csv(tmp_path / "errors.tsv", sep="\t")
    with pytest.raises(InputError, match="would replace"):
        cli("evaluate", classifier_folder, tmp_path / "errors.tsv", "--report", tmp_path)


def test_several_labels_a_row(tmp_path):
    rows = reviews(30)
    rows["label"] = [[label, *["film"] * ("film" in text)] for text, label in zip(rows.text, rows.label, strict=True)]
    train_classifier(rows, tmp_path, **CLASSIFIER_OPTIONS)
    found = evaluate(tmp_path, rows)
    scores = predict(tmp_path, rows[["text"]], all_scores=True)
    is_right = [set(ours.split("; ")) == set(true) for ours, true in zip(scores.label, rows.label, strict=True)]
    assert found.metrics["accuracy"] == np.mean(is_right) and len(found.errors) == is_right.count(False)
    has_film = rows.text.str.contains("film")
    assert found.confusion.set_index("label").false_negatives["film"] == (has_film & (scores.score_film <= 0.5)).sum()

    with pytest.raises(InputError, match="none of 0 and 1 for 'film'"):
        evaluate(tmp_path, pd.DataFrame({"text": ["a", "b"], "good": [0, 1], "bad": [1, 0]}))

    whole, without = predict(tmp_path, ["great film", "film"], all_scores=True).filter(like="score_").to_numpy()
    odds = [logit(np.where(whole > 0.5, each, 1 - each).prod()) for each in (whole, without)]
    assert words_in(explain(tmp_path, ["great film"])).importance[1] == pytest.approx(odds[0] - odds[1], abs=1e-4)


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["great", "poor", "Café", "unheard", "the"]), max_size=5))
def test_importance_is_the_fall_in_log_odds_when_the_word_is_cut_from_the_text(loaded, words):
    tokens = explain(texts=[" ".join(words)], **loaded)
    assert words_in(tokens).word.tolist() == words
    texts = [" ".join(words[:cut] + words[cut + 1 :]) for cut in range(len(words) + 1)]
    odds = logit(predict(texts=texts, all_scores=True, **loaded)[f"score_{tokens.label[0]}"].to_numpy())
    np.testing.assert_allclose(words_in(tokens).importance, odds[-1] - odds[:-1], atol=1e-4)


@pytest.mark.parametrize("in_spans", [False, True])
def test_the_word_that_gives_the_label_away_comes_first(loaded, monkeypatch, in_spans):
    if in_spans:
        monkeypatch.setattr(deletion, "MOST_WORDS_ALONE", 3)
        monkeypatch.setattr(deletion, "SPANS", 3)
    rows = explain(texts=reviews(12, seed=4), **loaded).groupby("row")
    assert {words_in(tokens).nlargest(1, "importance").word.item() for _, tokens in rows} <= TELLING


def test_predictions_are_not_taken_for_the_truth(loaded):
    rows = reviews(6).assign(label=["bad", "good", "unsure"] * 2)
    predicted = predict(texts=rows, **loaded)
    with pytest.raises(InputError, match="looks like a prediction"):
        evaluate(data=predicted, **loaded)
    found = evaluate(data=predicted, label_column="input_label", missing_label="unsure", **loaded)
    assert (found.metrics["rows"], found.metrics["accuracy"]) == (4, 0.5)


def test_a_stock_classifier_without_names_on_a_long_text(loaded):
    model = AutoModelForSequenceClassification.from_config(random_encoder("roberta").config)
    tokenizer = AutoTokenizer.from_pretrained(loaded["model"].name_or_path, model_max_length=10**9)
    rows = pd.DataFrame({"text": ["the film " * 30] * 2, "label": [0, 1]})
    assert evaluate(model, rows, tokenizer).metrics["accuracy"] == 0.5
    assert explain(model, rows, tokenizer, rows=1).importance.abs().max() > 0


def test_a_label_that_is_neither_present_nor_predicted_is_left_out_of_the_means():
    truth = np.array([[1, 0, 0], [1, 1, 0]])
    assert macro_scores(truth, truth) == {"precision": 1, "recall": 1, "f1": 1}
