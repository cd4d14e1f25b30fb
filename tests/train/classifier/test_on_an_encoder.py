"""Training on an intact encoder: the head, the recipe, the figures at the end, and distillation."""

import json
import logging

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from statsmodels.stats.proportion import proportion_confint
from support import CLASSIFIER_OPTIONS, ENCODERS, assert_same_weights, cli, random_encoder, reviews
from transformers import AutoConfig, AutoModel, AutoTokenizer, pipeline

from cogformers import TCAForSequenceClassification
from cogformers.analysis import predict
from cogformers.classification.baseline import Baseline
from cogformers.errors import InputError
from cogformers.train import train_classifier
from cogformers.train.classifier import head
from cogformers.train.classifier.data import LabelledData
from cogformers.train.classifier.distillation import pieces_of, teachers_probabilities
from cogformers.train.classifier.models import starting_model
from cogformers.train.classifier.options import ClassifierOptions
from cogformers.train.classifier.recipe import resolve


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "cogformers")
    return caplog


def noisy_reviews(count, seed=0):
    rows = reviews(count, seed)
    return rows.assign(label=rows.label.where(rows.index % 7 > 0, "good"))


@torch.no_grad()
def test_the_head_is_scikit_learns_logistic_regression(encoder_folder, monkeypatch):
    monkeypatch.setattr(head, "PENALTIES", (0.1,))
    rows = reviews(60).assign(label=np.arange(60) % 3)
    ids = AutoTokenizer.from_pretrained(encoder_folder)(rows.text.tolist()).input_ids
    model = TCAForSequenceClassification.from_encoder(encoder_folder, num_labels=3)
    model.fit_idf(ids)
    assert head.needs_fitting(model)
    found = head.fit_head(
        model, [{"input_ids": row, "label": label} for row, label in zip(ids, rows.label, strict=True)]
    )
    assert not head.needs_fitting(model)

    encoder = AutoModel.from_pretrained(encoder_folder)
    features = torch.cat([encoder(torch.tensor([row])).last_hidden_state.mean(1) for row in ids]).numpy()
    features = np.c_[(features - features.mean(0)) / np.sqrt(features.var(0).sum()), np.ones(60)]
    reference = LogisticRegression(C=10, fit_intercept=False, tol=1e-8)
    held_out = cross_val_predict(
        reference, features, rows.label, cv=PredefinedSplit(found.folds), method="predict_proba"
    )
    np.testing.assert_allclose(found.probabilities, held_out, atol=0.01)
    logits = torch.cat([model(torch.tensor([row])).logits for row in ids]) / head.START_SCALE
    np.testing.assert_allclose(
        logits.softmax(1), reference.fit(features, rows.label).predict_proba(features), atol=0.01
    )


def test_a_small_table_is_trained_on_whole_and_cross_validated(tmp_path, encoder_folder, said):
    rows = reviews(40)
    unrelated = rows.assign(label=np.random.default_rng(0).permutation(rows.label))
    metrics = train_classifier(pd.concat([unrelated] * 4), tmp_path, from_model=encoder_folder, max_steps=2)
    assert "Training on 160 rows" in said.text and "Keeping the whole encoder" in said.text
    assert metrics["eval_folds"] == 5 and "Cross-validated accuracy is" in said.text
    assert max(metrics["eval_accuracy"], metrics["eval_baseline_accuracy"]) < 0.75  # Copies gave nothing away.
    assert "cross-validation" in (tmp_path / "README.md").read_text()
    assert AutoConfig.from_pretrained(tmp_path).attention_type == "tca"


def test_a_model_is_never_judged_on_rows_that_its_start_was_trained_on(tmp_path, encoder_folder, said):
    first = {"data": reviews(40), "output": tmp_path / "a", "from_model": encoder_folder, "max_steps": 1}
    assert train_classifier(**first) == train_classifier(**first)
    assert said.text.count("loses to TF-IDF") == 2
    again = {"from_model": tmp_path / "a", "max_steps": 1}
    with pytest.raises(InputError, match="was trained on all these rows"):
        train_classifier(reviews(40), tmp_path / "b", **again)
    grown = pd.concat([reviews(40), reviews(3, seed=1)])
    assert train_classifier(grown, tmp_path / "c", **again)["validation_rows_that_the_start_was_trained_on"] == 0
    assert "Validating on 3 rows" in said.text
    assert "eval_teacher_accuracy" not in train_classifier(reviews(40), tmp_path / "d", distil=True, **again)


@pytest.mark.parametrize("kind", ENCODERS)
def test_each_familys_head_is_fitted_in_bf16_as_in_fp32(tmp_path, kind):
    random_encoder(kind).save_pretrained(tmp_path)
    examples = [{"input_ids": [3, 10 + row % 2, *range(20, 20 + row)], "label": row % 2} for row in range(20)]
    found = []
    for bf16 in (False, True):
        model = TCAForSequenceClassification.from_encoder(tmp_path, gate="none")
        found.append(head.fit_head(model, examples, bf16).probabilities)
    np.testing.assert_allclose(*found, atol=0.05)


def test_the_figures_at_the_end_equal_an_independent_calculation(tmp_path, said):
    train, validation, test = (noisy_reviews(70, seed) for seed in range(3))
    metrics = train_classifier(train, tmp_path, validation, test, **CLASSIFIER_OPTIONS | {"max_steps": 1})
    right = (predict(tmp_path, test.text.tolist()).label == test.label).sum()
    interval = metrics["test_accuracy_low"], metrics["test_accuracy_high"]
    assert interval == pytest.approx(proportion_confint(right, 70, method="wilson"))
    baseline = make_pipeline(TfidfVectorizer(token_pattern=r"\w+", sublinear_tf=True), LinearSVC())
    assert metrics["test_baseline_accuracy"] == baseline.fit(train.text, train.label).score(test.text, test.label)
    assert "loses to TF-IDF. Start from a pretrained encoder" in said.text


@pytest.mark.parametrize(
    ("texts", "targets"),
    [
        ({"text": ["电影很好", "电影很差", "很好看", "很差劲"]}, [0, 1, 0, 1]),
        ({"text": ["a", "b", "a b", ""]}, [[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 0]]),
        ({"text": ["cat", "dog"], "pair": ["dog", "cat"]}, [0, 1]),
    ],
)
def test_the_baseline_takes_any_script_several_labels_and_pairs(texts, targets):
    texts, targets = pd.DataFrame(texts), np.array(targets)
    assert Baseline(texts, targets, c=100).are_right(texts, targets).all()


def test_few_pairs_are_compared_and_the_pipeline_agrees(tmp_path, encoder_folder):
    texts = reviews(60).text
    pairs = pd.DataFrame({"premise": texts, "hypothesis": texts.where(texts.index % 4 < 2, reviews(60, 1).text)})
    pairs["label"] = np.where(pairs.premise == pairs.hypothesis, "same", "other")
    metrics = train_classifier(pairs[:40], tmp_path, test=pairs[40:], from_model=encoder_folder, max_steps=2)
    assert metrics["test_accuracy"] >= 0.85 > metrics["test_baseline_accuracy"]
    piped = pipeline("text-classification", str(tmp_path))({"text": texts[41], "text_pair": pairs.hypothesis[41]})
    assert piped["score"] == pytest.approx(predict(tmp_path, pairs[41:42]).score[0], abs=1e-5)


def test_a_fixed_gate_and_several_labels_need_no_validation_split(tmp_path, encoder_folder):
    rows = reviews(30)
    rows["label"] = [[label, *["film"] * ("film" in text)] for text, label in zip(rows.text, rows.label, strict=True)]
    metrics = train_classifier(rows, tmp_path, from_model=encoder_folder, condition="tca-rms-fixed", max_steps=1)
    assert 0 < metrics["eval_brier"] < 0.25
    assert AutoModel.from_pretrained(tmp_path).gate.is_set("fixed_budgets")


def test_a_run_of_format_1_answers_to_what_it_took_of_the_encoder(tmp_path, encoder_folder):
    options = {"from_model": encoder_folder, "max_steps": 1, "validation_share": 0.1}
    metrics = train_classifier(reviews(20), tmp_path, encoder="embeddings", **options)
    identity = json.loads((tmp_path / "run.json").read_text())
    assert "validation_share" not in identity and identity.pop("encoder") == "embeddings"
    (tmp_path / "run.json").write_text(json.dumps(identity))
    with pytest.raises(InputError, match=r"encoder was 'embeddings' and is now 'intact'.*go on with `encoder='emb"):
        train_classifier(reviews(20), tmp_path, **options)
    assert train_classifier(reviews(20), tmp_path, encoder="embeddings", **options) == metrics


def test_a_student_learns_from_unlabelled_texts_alone(tmp_path, classifier_folder, said):
    """The two labelled rows are alike, so only the teacher can tell the classes apart."""
    pd.DataFrame({"text": "the film", "label": ["good", "bad"]}).to_csv(tmp_path / "train.csv")
    held_out = reviews(40, seed=5)
    held_out.to_csv(tmp_path / "held.csv")
    (tmp_path / "more.txt").write_text("\n".join([*reviews(150, seed=6).text, *held_out.text]))
    files = [
        "--data",
        tmp_path / "train.csv",
        "--validation",
        tmp_path / "held.csv",
        "--unlabelled",
        tmp_path / "more.txt",
    ]
    short = [
        "--max-steps",
        90,
        "--learning-rate",
        3e-3,
        "--config",
        "hidden_size=16",
        "--config",
        "intermediate_size=16",
    ]
    cli("train", "classifier", *files, *short, "--from", classifier_folder, "--distil", "--output", tmp_path / "out")
    metrics = json.loads((tmp_path / "out" / "all_results.json").read_text())
    assert min(metrics["eval_accuracy"], metrics["eval_teacher_accuracy"]) > 0.9
    assert f"{len({*reviews(150, seed=6).text} - {*held_out.text})} of its 190 are new" in said.text


def test_distilling_first_trains_the_model_that_from_alone_gives(tmp_path, encoder_folder):
    splits = {"data": reviews(16), "validation": reviews(8, seed=1), "from_model": encoder_folder}
    train_classifier(output=tmp_path / "student", distil=True, max_steps=1, **splits)
    train_classifier(output=tmp_path / "alone", **splits)
    assert_same_weights(tmp_path / "student" / "teacher", tmp_path / "alone")
    student = AutoConfig.from_pretrained(tmp_path / "student")
    assert (student.pretrained_encoder, student.num_hidden_layers, student.hidden_size) == (None, 2, 128)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distil": True}, "does not apply without `from_model"),
        ({"unlabelled": ["a"]}, "does not apply without `distil"),
    ],
)
def test_distilling_needs_a_teacher(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train_classifier(reviews(20), tmp_path, **options)


def test_labelled_and_unlabelled_texts_of_any_length_get_the_teachers_probabilities(classifier_folder):
    texts = ["the plot was awful and the film was dull", "great", "the film was great"]
    teacher = TCAForSequenceClassification.from_pretrained(classifier_folder)
    examples = [{"input_ids": ids} for ids in AutoTokenizer.from_pretrained(classifier_folder)(texts).input_ids]
    examples[0]["labels"] = 0
    expected = predict(classifier_folder, texts, all_scores=True)[["score_good", "score_bad"]]
    np.testing.assert_allclose(teachers_probabilities(teacher, examples, ["good", "bad"]), expected, atol=1e-5)


@pytest.mark.parametrize(("words", "sizes"), [(0, []), (1, []), (3, [2, 1]), (43, [15, 14, 14])])
def test_pieces_hold_each_word_once_between_the_special_tokens(classifier_folder, words, sizes):
    tokenizer = AutoTokenizer.from_pretrained(classifier_folder)
    first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
    text = list(range(10, 10 + words))
    pieces = [row["input_ids"] for row in pieces_of([{"input_ids": np.array([first, *text, last])}], tokenizer)]
    assert [(piece[0], len(piece) - 2, piece[-1]) for piece in pieces] == [(first, size, last) for size in sizes]
    assert [token for piece in pieces for token in piece[1:-1]] == (text if sizes else [])


def test_a_tokenizer_with_start_and_end_tokens_leaves_trainer_nothing_to_warn_of(tmp_path, encoder_folder):
    AutoModel.from_pretrained(encoder_folder).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(encoder_folder, bos_token="[CLS]", eos_token="[SEP]")
    tokenizer.save_pretrained(tmp_path)
    recipe = resolve(ClassifierOptions(from_model=str(tmp_path)))
    config = starting_model(LabelledData(reviews(20), None, None, recipe), recipe).config
    assert (config.bos_token_id, config.eos_token_id) == (tokenizer.cls_token_id, tokenizer.sep_token_id)
