"""Work stored in format version 1 must open with the same outputs in every later release. Never rewrite these files."""

import json
import shutil

import pandas as pd
import pytest
import torch
from support import TESTS, read_tsv
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from cogformers.train import run_study

STORED = TESTS / "fixtures" / "format-1"


@pytest.mark.parametrize(
    ("name", "auto"), [("wmgpt2", AutoModelForCausalLM), ("tca", AutoModelForSequenceClassification)]
)
def test_checkpoints(monkeypatch, name, auto):
    monkeypatch.setattr(torch, "randn", torch.ones)
    expected = json.loads((STORED / name / "expected.json").read_text())
    model, report = auto.from_pretrained(STORED / name, output_loading_info=True)
    assert not any(report.values())
    logits = model(torch.tensor(expected["input_ids"])).logits
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-4, rtol=1e-4)


def test_a_study_folder(tmp_path):
    shutil.copytree(STORED / "study", tmp_path, dirs_exist_ok=True)
    run_study(tmp_path / "study.yaml", tmp_path / "out")
    for name in ("runs.tsv", "contrasts.tsv"):
        expected = read_tsv(STORED / "study" / "out" / name)
        pd.testing.assert_frame_equal(read_tsv(tmp_path / "out" / name)[expected.columns], expected)
