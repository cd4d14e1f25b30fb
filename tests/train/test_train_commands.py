import gzip
import json

import datasets
import pandas as pd
import pytest
import torch
from support import CLASSIFIER_OPTIONS, LM_OPTIONS, MINILM, TESTS, cli, flags, prose, reviews, torchrun
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    pipeline,
)

from cogformers.analysis import predict
from cogformers.errors import InputError
from cogformers.train import train_classifier, train_lm
from cogformers.train.classifier.data import LabelledData
from cogformers.train.classifier.options import ClassifierOptions
from cogformers.train.classifier.recipe import resolve
from cogformers.train.lm import corpus
from cogformers.train.lm.options import LMOptions
from cogformers.train.lm.splits import open_corpora

DOCUMENTS = ["One café, two.", "NA", 'He said "why",\nthen left.']


def tokens_of(path, tokenizer, **options):
    (found,) = open_corpora([str(path)], [], LMOptions.parse(options)).values()
    return [int(token) for block in found.blocks(tokenizer, 7) for token in block["input_ids"]]


@pytest.mark.parametrize("name", ["a.csv", "a.tsv.gz", "a.jsonl", "a.parquet", "a.xlsx", "folder", "owner/hub"])
def test_every_kind_of_source_gives_the_same_tokens(tmp_path, lm_folder, monkeypatch, name):
    tokenizer, frame, path = (
        AutoTokenizer.from_pretrained(lm_folder),
        pd.DataFrame({"Text": DOCUMENTS}),
        tmp_path / name,
    )
    if name == "folder":
        (path / "inner").mkdir(parents=True)
        (path / "a.txt").write_text(DOCUMENTS[0], encoding="utf-8-sig")
        (path / "b.txt.gz").write_bytes(gzip.compress(b"NA\n"))
        (path / "inner" / "c.txt").write_text(DOCUMENTS[2], newline="\r\n")
        (path / "run").mkdir()
        for other in (".hidden.txt", "run/run.json", "run/README.md"):
            (path / other).write_text("no")
    elif name == "owner/hub":
        monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": datasets.Dataset.from_pandas(frame)})
        path = name
    else:
        writers = {
            "a.csv": lambda: frame.to_csv(path),
            "a.tsv.gz": lambda: frame.to_csv(path, sep="\t"),
            "a.jsonl": lambda: frame.to_json(path, orient="records", lines=True),
            "a.parquet": lambda: frame.to_parquet(path),
            "a.xlsx": lambda: frame.to_excel(path),
        }
        writers[name]()
    expected = [token for text in DOCUMENTS for token in [*tokenizer.encode(text, split_special_tokens=True), 0]]
    assert tokens_of(path, tokenizer) == expected[: len(expected) - (len(expected) % 7 == 1)]
    assert expected.count(tokenizer.eos_token_id) == 3


@pytest.mark.parametrize("unwrap", [False, True])
def test_a_file_read_in_pieces_tokenises_as_the_whole(tmp_path, lm_folder, monkeypatch, unwrap):
    tokenizer, text = (
        AutoTokenizer.from_pretrained(lm_folder),
        "It was  late,\nand dark.\n\n   Then it\nrained. " * 40 + "End",
    )
    (tmp_path / "a.txt").write_text(text)
    monkeypatch.setattr(corpus, "PIECE", 23)
    expected = text.replace(",\n", ", ").replace("it\n", "it ") if unwrap else text
    assert (
        tokens_of(tmp_path / "a.txt", tokenizer, unwrap=unwrap)[:-7]
        == [*tokenizer.encode(expected), 0][: len(tokens_of(tmp_path / "a.txt", tokenizer, unwrap=unwrap)) - 7]
    )


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (" \n", {}, "holds no text"),
        ("Too short.", {}, "too short for blocks of 32"),
        ("café".encode("cp1252"), {}, "`encoding"),
        ("text", {"config": {"n_head": 5}}, "multiple of n_head"),
        ("text", {"config": {"n_layers": 5}}, "Did you mean 'n_layer'"),
        ("text", {"arguments": {"weight_dekay": 1}}, "Did you mean 'weight_decay'"),
        (prose(3000), {"penalty": 1, "noise": False}, "no precision to penalise"),
        (prose(3000), {"config": {"vocab_size": 100}}, "the model only 100"),
        ("text", {"penalty": -1}, "penalty cannot be -1"),
        (prose(3000), {"learning_rate": 1e12, "arguments": {"max_grad_norm": 0, "save_strategy": "no"}}, "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_lm_input_is_named_and_leaves_the_folder_free(tmp_path, content, options, message):
    (tmp_path / "a.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        train_lm(tmp_path / "a.txt", tmp_path / "run", **LM_OPTIONS | options)
    assert not list(tmp_path.glob("run/[!.]*"))


def test_a_run_never_takes_another_folder(tmp_path, lm_folder):
    text, same = lm_folder.parent / "corpus.txt", LM_OPTIONS | {"max_steps": 30}
    saved = (lm_folder / "model.safetensors").stat().st_mtime_ns
    assert train_lm(text, lm_folder, **same) == json.loads((lm_folder / "all_results.json").read_text())
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        train_lm(text, lm_folder, **same, seed=1)
    (tmp_path / "other.txt").write_text(prose(20_000))
    with pytest.raises(InputError, match=r"data\.train was"):
        train_lm(tmp_path / "other.txt", lm_folder, **same)
    with pytest.raises(InputError, match="already holds other files"):
        train_lm(text, tmp_path, **same)
    assert (lm_folder / "model.safetensors").stat().st_mtime_ns == saved


def test_continuing_from_gpt2_and_from_wmgpt2(tmp_path, lm_folder):
    text, tokenizer = lm_folder.parent / "corpus.txt", AutoTokenizer.from_pretrained(lm_folder)
    GPT2LMHeadModel(GPT2Config(vocab_size=400, n_positions=64, n_embd=16, n_layer=1, n_head=2)).save_pretrained(
        tmp_path / "gpt2"
    )
    tokenizer.save_pretrained(tmp_path / "gpt2")
    short = {"max_steps": 2, "decay_learning_rate": 1e-9}
    train_lm(text, tmp_path / "a", from_model=tmp_path / "gpt2", context=16, penalty=0.5, **short)
    model = AutoModel.from_pretrained(tmp_path / "a")
    assert (model.config.training_context, model.config.n_positions, model.config.precision_penalty) == (16, 64, 0.5)
    assert model.decay_rates().mean().item() == pytest.approx(4 / 64)
    train_lm(text, tmp_path / "b", from_model=lm_folder, **short)
    torch.testing.assert_close(
        *(AutoModel.from_pretrained(folder).decay_rates() for folder in (tmp_path / "b", lm_folder))
    )
    train_lm(text, tmp_path / "c", from_model=lm_folder, noise=False, arguments={"save_steps": 1}, max_steps=2)
    train_lm(text, tmp_path / "d", from_model=tmp_path / "c" / "checkpoint-1", max_steps=2)
    assert not AutoModel.from_pretrained(tmp_path / "d").config.memory_noise
    assert str(tmp_path) not in (tmp_path / "a" / "README.md").read_text()


@pytest.mark.parametrize("kind", ["lm", "classifier"])
def test_commands_run_unchanged_under_torchrun(tmp_path, kind):
    (tmp_path / "lm.txt").write_text(prose())
    reviews(61).to_csv(tmp_path / "classifier.txt", sep="\t")
    options = LM_OPTIONS | {"config": {"n_embd": 32, "base_precision": 1e14, "precision_floor": 1e14}, "penalty": 0}
    if kind == "classifier":
        config = {"hidden_size": 32, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        options = CLASSIFIER_OPTIONS | {"config": config, "token_dropout": 0, "batch_size": 11 * 2, "max_steps": 2}
    command = "train", kind, "--data", tmp_path / f"{kind}.txt", *flags(options), "--set", "bf16=false", "--output"
    result = torchrun("-m", "cogformers", *command, tmp_path / "two", cwd=tmp_path)
    assert result.stderr.count("The model is in") == 1 and result.stderr.count("Training a tokenizer") <= 1
    cli(*command, tmp_path / "one")
    one, two = (json.loads((tmp_path / name / "all_results.json").read_text()) for name in ("one", "two"))
    name = "eval_perplexity" if kind == "lm" else "eval_log_loss"
    assert two[name] == pytest.approx(one[name], rel=1e-4)


def labelled(frame, validation=None, test=None, **options):
    return LabelledData(frame, validation, test, resolve(ClassifierOptions.parse(options)))


def test_the_classifier_learns_and_reports_what_predict_and_the_pipeline_give(tmp_path):
    train, test = reviews(200), pd.concat([reviews(40, seed=1), reviews(3)])
    train.loc[[10, 11], "label"], train.loc[12, "text"] = ["", "NA"], "great " * 99
    results = train_classifier(
        train, tmp_path, test=test, **CLASSIFIER_OPTIONS | {"max_steps": 60, "learning_rate": 3e-3}
    )
    predicted = predict(tmp_path, test)
    assert results["test_accuracy"] == (predicted.label == predicted.input_label).mean() > 0.9
    piped = pd.DataFrame(pipeline("text-classification", str(tmp_path))(test.text.tolist()))
    pd.testing.assert_frame_equal(piped, predicted[["label", "score"]], check_dtype=False, atol=1e-5)
    assert results["train_rows_dropped_without_label"] == 2 and results["test_rows_also_in_train"] >= 3
    assert results["train_texts_cut_to_max_length"] + results["validation_texts_cut_to_max_length"] == 1


def test_the_fixed_gate_follows_its_twin(tmp_path):
    train_classifier(reviews(40), tmp_path, condition="tca-rms-fixed", **CLASSIFIER_OPTIONS)
    twin = json.loads((tmp_path / "adaptive-twin" / "all_results.json").read_text())
    budgets = AutoModel.from_pretrained(tmp_path).gate.fixed_budgets.tolist()
    assert budgets == pytest.approx([twin["eval_budget_layer_0"], twin["eval_budget_layer_1"]])


def test_pairs_and_multiple_labels(tmp_path):
    frame = reviews(40).rename(columns={"text": "premise"}).assign(hypothesis="the plot")
    frame["label"] += ["|film" * ("film" in text) for text in frame.premise]
    results = train_classifier(frame, tmp_path, test=frame, label_separator="|", **CLASSIFIER_OPTIONS)
    predicted = predict(tmp_path, frame, all_scores=True)
    truth = frame.label.str.get_dummies("|").to_numpy()
    assert results["test_brier"] == pytest.approx(
        ((predicted.filter(like="score_").to_numpy() - truth) ** 2).mean(), abs=1e-6
    )
    piped = pipeline("text-classification", str(tmp_path), top_k=None)(
        [{"text": frame.premise[0], "text_pair": "the plot"}]
    )
    assert {f"score_{s['label']}": s["score"] for s in piped[0]} == pytest.approx(
        predicted.filter(like="score_").iloc[0].to_dict(), abs=1e-5
    )
    with pytest.raises(InputError, match="trained on pairs"):
        predict(tmp_path, ["one text"])


def test_starting_from_an_encoder_and_from_a_classifier(tmp_path, classifier_folder):
    train_classifier(reviews(20), tmp_path / "a", from_model=MINILM, max_steps=1)
    assert AutoModel.from_pretrained(tmp_path / "a").config.hidden_size == 384
    three = reviews(30).assign(label=["x", "y", "z"] * 10)
    train_classifier(three, tmp_path / "b", from_model=classifier_folder, max_steps=1)
    assert AutoModelForSequenceClassification.from_pretrained(tmp_path / "b").config.id2label == {
        0: "x",
        1: "y",
        2: "z",
    }


def test_a_pair_is_found_under_spaced_headers():
    assert "pair" in labelled(reviews(9).rename(columns={"text": "Text A"}).assign(**{"Text B": "x"})).splits["train"]


def test_hub_data_sets_as_they_really_are(monkeypatch):
    def split(labels):
        rows = {"title": ["t"] * len(labels), "content": [f"text {i}" for i in range(len(labels))], "label": labels}
        return datasets.Dataset.from_dict(rows).cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))

    splits = {"train": split([0] * 60 + [-1] * 3 + [1] * 40), "test": split([-1] * 5), "unsupervised": split([-1])}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: splits)
    data = labelled("owner/name", max_train_rows=50)
    assert data.names == ["neg", "pos"] and set(data.splits) == {"train", "validation"}
    assert (data.targets["train"].mean(), data.targets["validation"].mean()) == (0.4, 0.4)
    assert len(data.targets["train"]) == 50 and data.counts["train_rows_dropped_without_label"] == 3


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["Pos", "pos ", " POS", "pos", "neg"], ["neg", "pos"]),
        (["10", "2.0", 2, "1"], ["1", "2", "10"]),
        (["café", "cafe\u0301", "café", "Café.", "ｔｅａ", "tea", "tea"], ["café", "tea"]),
        ([-1, 0, 1], ["-1", "0", "1"]),
        ([-1, 0, 1, 2], ["0", "1", "2"]),
        (["none", "some", None], ["none", "some"]),
    ],
)
def test_labels_as_people_type_them(labels, names):
    assert labelled(pd.DataFrame({"text": "a", "label": pd.Series(labels * 4, dtype=object)})).names == names


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ([reviews(9).assign(label="x")], "only one class, 'x'"),
        ([reviews(9), reviews(2).assign(label="meh")], "validation split has labels that training does not: 'meh'"),
        ([reviews(9), None, reviews(2)[:0]], "test split is empty"),
        ([reviews(9).assign(sentence="x")], "'text' and 'sentence' could both be meant. Pass `text_column"),
        ([reviews(9).drop(columns="label")], "`label_column"),
        ([pd.DataFrame({"text": "a", "stars": [1, 5, 5], "verified": True, "long": False})], "`label_column"),
    ],
)
def test_bad_tables_are_named(splits, message):
    with pytest.raises(InputError, match=message):
        labelled(*splits)


CASES = TESTS / "fixtures" / "cases"


@pytest.mark.parametrize(
    ("name", "names", "first"),
    [
        ("multi-hot.jsonl", ["0", "1", "2"], ("0", "1")),
        ("pandas-lists.csv", ["a", "b"], ("a", "b")),
        ("label-columns.csv", ["anger", "fear", "joy"], ("anger", "fear")),
        ("missing-labels.csv", ["negative", "positive"], ("positive",)),
    ],
)
def test_labels_as_other_programs_keep_them(name, names, first):
    data = labelled(CASES / name, CASES / name)
    assert (data.names, data.splits["train"].labels.iloc[0]) == (names, first)
    assert data.multi_label == (name != "missing-labels.csv")


@pytest.mark.parametrize(
    "cells", [["['a' 'b']", "['b']"], ['["a", "b"]', '["b"]'], ["[1 1]", "[0 1]"], ["[1. 1.]", "[0. 1.]"]]
)
def test_printed_lists(cells):
    frame = pd.DataFrame({"text": "x", "label": cells})
    assert labelled(frame, frame).targets["train"].tolist() == [[1, 1], [0, 1]]


def test_each_split_of_a_folder_has_its_own_files_and_shards(tmp_path):
    names = {"train-00000-of-00002": 10, "train-00001-of-00002": 12, "val": 4, "test": 6, "test-predictions": 8}
    for name, count in names.items():
        reviews(count).to_csv(tmp_path / f"{name}.csv")
    assert {name: len(rows) for name, rows in labelled(tmp_path).splits.items()} == {
        "train": 22,
        "validation": 4,
        "test": 6,
    }
    (tmp_path / "old").mkdir()
    reviews(2).to_csv(tmp_path / "old" / "test.csv")
    with pytest.raises(InputError, match="could be the test split"):
        labelled(tmp_path)
    (tmp_path / "test.csv").unlink()
    with pytest.raises(InputError, match="different folders"):
        labelled(tmp_path)
    (tmp_path / "old" / "test.csv").unlink()
    with pytest.raises(InputError, match="may be the test split"):
        labelled(tmp_path)


@pytest.mark.parametrize(
    ("files", "train", "validation"),
    [
        (["a.train", "b.train", "README.md"], ["a.train", "b.train"], []),
        (["story.txt", "test.txt", "valid.txt"], ["story.txt"], ["valid.txt"]),
        (["wiki.train.raw", "wiki.test.raw", "dev/a.txt"], ["wiki.train.raw"], ["a.txt"]),
        (["testament.txt", "devil.txt"], ["devil.txt", "testament.txt"], []),
    ],
)
def test_held_out_files_in_a_folder_are_not_trained_on(tmp_path, files, train, validation):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    found = open_corpora([str(tmp_path)], [], LMOptions())
    names = {split: [path.name for path in found[split].sources] for split in found}
    assert (names["train"], names.get("validation", [])) == (train, validation)


def test_the_end_of_text_mark_ends_a_document(tmp_path, lm_folder):
    (tmp_path / "a.txt").write_text("".join(f"{text}\n<|endoftext|>\n" for text in DOCUMENTS), encoding="utf-8")
    pd.DataFrame({"text": DOCUMENTS}).to_csv(tmp_path / "a.csv")
    tokenizer = AutoTokenizer.from_pretrained(lm_folder)
    assert tokens_of(tmp_path / "a.txt", tokenizer) == tokens_of(tmp_path / "a.csv", tokenizer)


def test_glue_as_it_is_on_the_hub(monkeypatch):
    rows = {"question": ["Why?"] * 30, "sentence": ["So."] * 30, "label": [0, 1, 2] * 10}
    names = ["entailment", "neutral", "contradiction"]
    split = datasets.Dataset.from_dict(rows).cast_column("label", datasets.ClassLabel(names=names))
    splits = {"train": split, "validation_matched": split.select(range(6)), "validation_mismatched": split}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: splits)
    data = labelled("owner/name")
    assert data.names == names and data.targets["validation"].tolist() == [0, 1, 2] * 2
    assert data.splits["train"][["text", "pair"]].iloc[0].tolist() == ["Why?", "So."]
    with pytest.raises(InputError, match="scores on a scale"):
        labelled(pd.DataFrame({"text": "a", "label": [0.2, 0.4, 1.6, 2.8, 3.2, 4.4, 5] * 9}))
