"""An exported classifier, served as the manual says, against `predict`."""

import re

import numpy as np
import pandas as pd
import pytest
from support import TESTS, cli, reviews

from cogformers.analysis import predict
from cogformers.errors import InputError
from cogformers.train import export_onnx, train_classifier


def test_onnxruntime_gives_what_predict_does_at_any_batch_and_length(tmp_path, encoder_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = reviews(20).assign(text_pair=reviews(20, seed=1).text)
    train_classifier(pairs, "model", from_model=encoder_folder, max_steps=3, learning_rate=0.01)
    cli("export", "model", "--output", tmp_path / "served")
    assert {path.name for path in (tmp_path / "served").iterdir()} == {"model.onnx", "tokenizer.json", "labels.json"}
    graph = (tmp_path / "served" / "model.onnx").read_bytes()
    assert str(TESTS.parent).encode() not in graph and b"site-packages" not in graph

    manual = (TESTS.parent / "docs" / "predicting.md").read_text(encoding="utf-8")
    server = {}
    exec(re.search(r"```py\n(.*?)```", manual, re.DOTALL)[1], server)
    for texts in ([("great [SEP]", "")], [("", ""), ("a poor film " * 30, "the cast"), ("café", "lovely story")]):
        expected = predict("model", pd.DataFrame(texts, columns=["text", "text_pair"]), all_scores=True)
        served = pd.DataFrame(server["classify"](texts)).add_prefix("score_")
        np.testing.assert_allclose(served, expected[served.columns], atol=1e-4)


def test_it_replaces_nothing_and_takes_only_a_classifier(tmp_path, classifier_folder, lm_folder):
    with pytest.raises(InputError, match="already holds other files"):
        export_onnx(classifier_folder, classifier_folder)
    with pytest.raises(InputError, match="Only a cogformers classifier"):
        export_onnx(lm_folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()
