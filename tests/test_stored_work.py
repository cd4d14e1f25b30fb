"""Stored work must open with the same outputs in every later release. Never rewrite these files."""

import json
import shutil

import pandas as pd
import pytest
import torch
import yaml
from support import TESTS, read_tsv
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification

from cogformers.common.files import read_json, write_json
from cogformers.errors import InputError
from cogformers.train import run_study
from cogformers.train.lm.options import LMOptions
from cogformers.train.lm.recipe import resolve
from cogformers.train.run_folder import RunFolder

FIXTURES = TESTS / "fixtures"
STORED = FIXTURES / "format-1"


@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("format-1/wmgpt2", AutoModelForCausalLM),
        ("format-1/tca", AutoModelForSequenceClassification),
        ("format-2/tca-on-encoder", AutoModelForSequenceClassification),
    ],
)
def test_checkpoints(monkeypatch, name, auto):
    monkeypatch.setattr(torch, "randn", torch.ones)
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    model, report = auto.from_pretrained(FIXTURES / name, output_loading_info=True)
    assert not any(report.values())
    logits = model(torch.tensor(expected["input_ids"])).logits
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-4, rtol=1e-4)


def test_a_checkpoint_without_a_recipe_has_the_papers():
    config = AutoConfig.from_pretrained(STORED / "wmgpt2")
    assert (config.recipe, config.initial_decay) == ("paper", pytest.approx(1.3132617))
    assert type(config).from_json_file(STORED / "wmgpt2" / "config.json").recipe == "paper"


@pytest.mark.parametrize(
    ("preset", "config"), [("tiny", {}), ("paper", {"activation_function": "gelu_new", "vocab_size": 50257})]
)
def test_a_run_folder_is_that_of_the_changelogs_options_and_not_of_the_defaults(tmp_path, preset, config):
    shutil.copy(STORED / "runs" / f"{preset}.json", tmp_path / "run.json")

    def claim(**options):
        identity = resolve(LMOptions.parse({"preset": preset} | options)).identity
        with RunFolder(tmp_path).claimed({"data": {"train": "digest"}, **identity}):
            return True

    assert claim(recipe="paper", config=config)
    with pytest.raises(InputError, match=r"was '(paper|gelu_new)' and is now"):
        claim()


@pytest.mark.parametrize("stored", ["format-1/study", "format-1/lm-study", "format-2/lm-study"])
def test_a_study_folder(tmp_path, monkeypatch, stored):
    monkeypatch.setattr("cogformers.train.study.runner._do", lambda *_: pytest.fail("A stored run was done again."))
    shutil.copytree(FIXTURES / stored, tmp_path, dirs_exist_ok=True)
    run_study(tmp_path / "study.yaml", tmp_path / "out")
    for name in ("runs.tsv", "contrasts.tsv"):
        expected = read_tsv(FIXTURES / stored / "out" / name)
        pd.testing.assert_frame_equal(read_tsv(tmp_path / "out" / name)[expected.columns], expected)


@pytest.mark.parametrize(
    ("stored", "old", "new", "message"),
    [
        ("format-1", "seeds: [0, 1]", "seeds: [0, 1, 2]", r"recipe of cogformers 0\.1\.0"),
        ("format-2", "preset: tiny", "preset: tiny, recipe: paper", "is now 'paper'"),
    ],
)
def test_runs_of_two_recipes_are_never_paired(tmp_path, stored, old, new, message):
    shutil.copytree(FIXTURES / stored / "lm-study", tmp_path, dirs_exist_ok=True)
    study = tmp_path / "study.yaml"
    study.write_text(study.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        run_study(study, tmp_path / "out")


def test_a_finished_study_opens_even_if_its_data_is_now_read_differently(tmp_path, caplog):
    shutil.copytree(STORED / "lm-study", tmp_path, dirs_exist_ok=True)
    (tmp_path / "text.txt").write_text("One story.<|endoftext|>Another.")
    runs = run_study(tmp_path / "study.yaml", tmp_path / "out").runs
    assert runs.perplexity.tolist() == pytest.approx(read_tsv(STORED / "lm-study" / "out" / "runs.tsv").perplexity)
    assert "The results are 0.1.0's" in caplog.text


def test_a_stored_study_keeps_its_tokenizer_and_its_idle_options(tmp_path, monkeypatch):
    shutil.copytree(STORED / "study", tmp_path, dirs_exist_ok=True)
    study, manifest = yaml.safe_load((tmp_path / "study.yaml").read_text()), read_json(tmp_path / "out/manifest.json")
    study["settings"]["data_config"], study["seeds"] = "idle", [7]
    for entry in manifest["datasets"].values():
        entry["settings"]["data_config"] = "idle"
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    write_json(tmp_path / "out/manifest.json", manifest)
    started = []
    monkeypatch.setattr("cogformers.train.study.runner._do", lambda jobs, data, *_: started.extend(data.values()))
    run_study(tmp_path / "study.yaml", tmp_path / "out")
    assert [entry.options.min_rows for entry in started] == [1]
    with pytest.raises(InputError, match="does not apply"):
        run_study(tmp_path / "study.yaml", tmp_path / "new")
