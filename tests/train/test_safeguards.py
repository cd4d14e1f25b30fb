"""Runs, trainers and outputs that must do what they say, or refuse."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from scripts.one_step import rows
from support import (
    CLASSIFIER_OPTIONS,
    LM_OPTIONS,
    assert_same_weights,
    cli,
    prose,
    reviews,
    tiny_classifier,
    tiny_lm,
    write_study,
)
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel, Trainer, TrainingArguments

from cogformers.analysis import inspect_models, predict, reading_times, surprisal
from cogformers.errors import InputError
from cogformers.tabular.writer import write_table
from cogformers.train import TCATrainer, WMTrainer, run_study, train_classifier, train_lm


@pytest.mark.parametrize("trainer", [WMTrainer, TCATrainer])
def test_a_trainer_fails_if_a_private_method_that_it_overrides_disappears(trainer, monkeypatch, tmp_path):
    ours = {name for kind in trainer.__mro__[:2] for name, value in vars(kind).items() if callable(value)}
    overridden = {name for name in ours if name[0] == "_" != name[1] and hasattr(Trainer, name)}
    assert overridden == set(trainer.private_overrides)
    monkeypatch.delattr(Trainer, "_run_epoch")
    with pytest.raises(RuntimeError, match=r"overrides Trainer\._run_epoch"):
        trainer(tiny_lm(), TrainingArguments(tmp_path))


def test_only_training_replaces_a_classifiers_idf(tmp_path):
    model, expected = tiny_classifier(), tiny_classifier(fitted=False)
    before = model.bert.gate.idf.clone()
    args = TrainingArguments(tmp_path, max_steps=1, save_strategy="no", use_cpu=True)
    trainer = TCATrainer(model, args, train_dataset=rows("classifier"))
    assert model.bert.gate.idf.equal(before)
    trainer.train()
    expected.fit_idf([row["input_ids"] for row in rows("classifier")])
    assert_close(model.bert.gate.idf, expected.bert.gate.idf)


def interrupted(folder, keep):
    """Turn a finished run into one that stopped after the checkpoint of that step."""
    (folder / "all_results.json").unlink()
    for checkpoint in folder.glob("checkpoint-*"):
        if int(checkpoint.name.split("-")[1]) > keep:
            shutil.rmtree(checkpoint)


@pytest.mark.parametrize("damaged", ["optimizer.pt", "model.safetensors"])
def test_a_resume_skips_a_damaged_checkpoint_and_gives_the_whole_runs_loss(tmp_path, damaged):
    (tmp_path / "text.txt").write_text(prose())
    options = LM_OPTIONS | {"arguments": {"save_steps": 2}}
    expected = train_lm(tmp_path / "text.txt", tmp_path / "whole", **options)
    history = json.loads((tmp_path / "whole" / "trainer_state.json").read_text())["log_history"]
    assert expected["train_loss"] == pytest.approx(np.mean([step["loss"] for step in history if "loss" in step]))
    shutil.copytree(tmp_path / "whole", tmp_path / "run")
    interrupted(tmp_path / "run", keep=4)
    path = tmp_path / "run" / "checkpoint-4" / damaged
    path.write_bytes(path.read_bytes()[:5000])
    assert train_lm(tmp_path / "text.txt", tmp_path / "run", **options)["train_loss"] == expected["train_loss"]
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_resuming_from_a_bert_with_old_layer_norm_names(tmp_path, classifier_folder):
    bert = tmp_path / "bert"
    BertModel(BertConfig(vocab_size=400, hidden_size=12, num_hidden_layers=1, intermediate_size=8)).save_pretrained(
        bert
    )
    AutoTokenizer.from_pretrained(classifier_folder).save_pretrained(bert)
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weight
        for name, weight in load_file(bert / "model.safetensors").items()
    }
    save_file(old, bert / "model.safetensors", {"format": "pt"})
    options = {"from_model": bert, "condition": "sa", "max_steps": 4, "arguments": {"save_steps": 2, "eval_steps": 4}}
    train_classifier(reviews(40), tmp_path / "whole", **options)
    shutil.copytree(tmp_path / "whole", tmp_path / "run")
    interrupted(tmp_path / "run", keep=2)
    train_classifier(reviews(40), tmp_path / "run", **options)
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_a_finished_run_notices_a_changed_source_and_a_deleted_model(tmp_path, lm_folder):
    source, text = shutil.copytree(lm_folder, tmp_path / "source"), lm_folder.parent / "corpus.txt"
    options = {"from_model": source, "max_steps": 1, "decay_learning_rate": 0, "config": {"initial_decay": 0.4}}
    train_lm(text, tmp_path / "run", **options)
    assert_close(AutoModel.from_pretrained(tmp_path / "run").decay_rates(), torch.full((2, 2), 0.4))
    (tmp_path / "run" / "model.safetensors").replace(tmp_path / "weights")
    with pytest.raises(InputError, match="model was deleted"):
        train_lm(text, tmp_path / "run", **options)
    (tmp_path / "weights").replace(source / "model.safetensors")
    with pytest.raises(InputError, match="from_fingerprint was"):
        train_lm(text, tmp_path / "run", **options)


def test_a_study_refuses_conditions_that_its_config_makes_equal(tmp_path):
    study = write_study(tmp_path, conditions=["sa", "sa-clt"], settings={"config": {"gate": "clt"}})
    with pytest.raises(InputError, match="sa and sa-clt are one model"):
        run_study(study, tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arguments": {"label_smoothing_factor": 0.1}}, "no label smoothing"),
        ({"arguments": {"report_to": "comet_ml"}}, "not an installed logger"),
        ({"validation_share": 0.99}, "Lower `validation_share"),
    ],
)
def test_settings_that_cannot_work_are_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train_classifier(reviews(16), tmp_path, **CLASSIFIER_OPTIONS | options)


def test_a_dataframes_columns_keep_their_dtypes(lm_folder, classifier_folder):
    random = np.random.default_rng(0)
    mine = pd.DataFrame({"time": random.normal(300, 30, 99), "bits": random.normal(8, 2, 99).astype("float32")})
    mine = mine.assign(group=pd.Categorical(["a", "b", "c"] * 33), count=pd.array([1, None, 3] * 33, "Int64"))
    words = prose().split()[:99]
    for result in (
        surprisal(lm_folder, mine.assign(word=words), samples=2),
        surprisal(lm_folder, mine.assign(text=words), samples=2),
        predict(classifier_folder, mine.assign(text=words)),
        reading_times([], mine.assign(word=words), surprisal_column="bits").predictors,
    ):
        pd.testing.assert_frame_equal(result[mine.columns], mine)


def test_logical_values_and_long_numbers_are_written_exactly(tmp_path):
    frame = pd.DataFrame({"id": [1234567890123456789, 7], "included": [True, False]})
    for name in ("a.tsv", "a.xlsx"):
        write_table(frame, tmp_path / name)
    assert (tmp_path / "a.tsv").read_text() == "id\tincluded\n1234567890123456789\tTRUE\n7\tFALSE\n"
    assert pd.read_excel(tmp_path / "a.xlsx", dtype=str).id.tolist() == ["1234567890123456789", "7"]


def test_outputs_that_would_lose_something_are_refused_first(tmp_path, classifier_folder):
    reviews(4).to_csv(table := tmp_path / "a.csv")
    for options, message in (
        (["--output", classifier_folder / "model.safetensors"], "is an input"),
        (["--output", tmp_path / "out", "--html", tmp_path / "out"], "must be different files"),
        (["--output", table / "out.tsv"], "Cannot write"),
    ):
        with pytest.raises(InputError, match=message):
            cli("predict", classifier_folder, table, *options)


def test_a_report_replaces_only_a_report(tmp_path, classifier_folder):
    (tmp_path / "surprisal.tsv").write_text("mine")
    with pytest.raises(InputError, match="would replace"):
        inspect_models(tmp_path / "not even loaded", tmp_path)
    for _ in range(2):
        assert inspect_models(classifier_folder, tmp_path / "report").exists()
