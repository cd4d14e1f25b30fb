"""An exported classifier, served as the manual says, against `predict`."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from support import TESTS, cli, reviews
from tokenizers import Tokenizer

from cogformers.analysis import predict
from cogformers.errors import InputError
from cogformers.train import export_onnx, train_classifier


def test_onnxruntime_gives_what_predict_does_at_any_batch_and_length(tmp_path, encoder_folder):
    pairs = reviews(20).assign(text_pair=reviews(20, seed=1).text)
    train_classifier(pairs, tmp_path / "model", from_model=encoder_folder, max_steps=3, learning_rate=0.01)
    cli("export", tmp_path / "model", "--output", tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"model.onnx", "tokenizer.json", "labels.json"}
    graph = (tmp_path / "out" / "model.onnx").read_bytes()
    assert str(TESTS.parent).encode() not in graph and b"site-packages" not in graph

    session = onnxruntime.InferenceSession(graph)
    tokenizer = Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))
    labels = json.loads((tmp_path / "out" / "labels.json").read_text())
    for texts in ([("great", "")], [("", ""), ("a poor film " * 30, "the cast"), ("café", "lovely story")]):
        rows = tokenizer.encode_batch(texts)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        inputs = {name: np.array([getattr(row, field) for row in rows]) for name, field in fields.items()}
        expected = predict(tmp_path / "model", pd.DataFrame(texts, columns=["text", "text_pair"]), all_scores=True)
        (served,) = session.run(["probabilities"], inputs)
        np.testing.assert_allclose(served, expected[[f"score_{label}" for label in labels]], atol=1e-4)


def test_it_replaces_nothing_and_takes_only_a_classifier(tmp_path, classifier_folder, lm_folder):
    with pytest.raises(InputError, match="already holds other files"):
        export_onnx(classifier_folder, classifier_folder)
    with pytest.raises(InputError, match="Only a cogformers classifier"):
        export_onnx(lm_folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()
