import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from support import cli, read_tsv, reviews
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from cogformers.analysis import explain, inspect_models, predict
from cogformers.analysis.lm.geometry import attention_by_distance, geometry, prediction_vectors
from cogformers.analysis.lm.scorer import Scorer
from cogformers.analysis.options import ScoringOptions
from cogformers.errors import InputError

HOSTILE = "<script>alert(1)</script> [bold]x[/red] \x1b[2J great"


def test_predict_keeps_every_row_in_order_over_several_chunks(tmp_path, classifier_folder):
    rows = reviews(4200).assign(id=[f"{index:05}" for index in range(4200)])
    rows.loc[3, "text"] = ""
    rows.to_csv(tmp_path / "in.csv", index=False)
    cli("predict", classifier_folder, tmp_path / "in.csv", "--output", tmp_path / "out.jsonl")
    result = pd.read_json(tmp_path / "out.jsonl", lines=True, dtype=False)
    assert result[["text", "input_label", "id"]].to_numpy().tolist() == rows.to_numpy().tolist()
    assert (result.label == rows.label).mean() > 0.9
    assert result.score[4199] == pytest.approx(predict(classifier_folder, [rows.text[4199]]).score[0], abs=1e-5)
    with pytest.raises(InputError, match="is an input"):
        cli("predict", classifier_folder, tmp_path / "in.csv", "--output", tmp_path / "." / "in.csv")


def test_explanations_add_up_and_keep_text_as_text(tmp_path, classifier_folder, capsys):
    table = explain(classifier_folder, ["the plot was awful", "great"])
    assert table.token[table.row == 2].tolist() == ["[CLS]", "great", "[SEP]"]
    assert_allclose(
        table.budget, 0.3 + 0.7 * (0.4 * table.entropy + 0.4 * table.uncertainty + 0.2 * table.idf), atol=1e-6
    )
    (tmp_path / "in.txt").write_text(HOSTILE)
    cli("predict", classifier_folder, tmp_path / "in.txt", "--explain", "--output", tmp_path / "out.tsv")
    shown, page = capsys.readouterr().err, (tmp_path / "out.explained.html").read_text()
    assert "importance" in shown and "\x1b" not in shown and "&lt;" in page and "uncertainty" in page


def test_geometry_on_a_worked_example():
    square = np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    summary, _ = geometry({"wide": square * 7, "narrow": square}, list("aabb"))  # together their deviation is 5
    side = (4 * 2 + 2 * 8**0.5) / 6
    assert_allclose(summary.compression, [side * 7 / 5, side / 5])
    assert_allclose(summary.silhouette, 1 - 2 / ((2 + 8**0.5) / 2))


def test_vectors_and_locality_against_known_values(lm_folder):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(lm_folder, memory_noise=False),
        AutoTokenizer.from_pretrained(lm_folder),
    )
    for block in model.transformer.h:  # uniform attention
        block.attn.c_attn.weight.data.zero_(), block.attn.c_attn.bias.data.zero_()
    scorer, ids = Scorer(model, tokenizer, ScoringOptions()), [0, *tokenizer.encode("the value of a name")]
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).detach()
    assert_allclose(prediction_vectors(scorer, ["a", "the value of a name"])[1], expected, atol=1e-5)
    attention = attention_by_distance(scorer, ["the value of a name"])
    assert_allclose(attention.shares @ np.arange(len(ids)), (len(ids) - 1) / 4, rtol=1e-5)
    assert_allclose(attention.uniform, attention.shares[0], rtol=1e-5)


def test_the_report_has_every_part_and_needs_nothing_else(tmp_path, lm_folder, classifier_folder):
    other = tmp_path / "$x^{<b>"
    GPT2LMHeadModel(GPT2Config(vocab_size=400, n_embd=8, n_layer=1, n_head=1)).save_pretrained(other)
    AutoTokenizer.from_pretrained(lm_folder).save_pretrained(other)
    (tmp_path / "text.txt").write_text(HOSTILE)
    reviews(30).to_csv(table := tmp_path / "table.csv")
    out = tmp_path / "out"
    page = inspect_models(
        [lm_folder, other, classifier_folder], out, text=tmp_path / "text.txt", prompts=table, data=table, samples=3
    ).read_text()
    assert "<script" not in page and "<b>" not in page and "http:" not in page
    assert {path.stem for path in out.glob("*.png")} == {"decay", "precision", "attention", "pca", "reliability"}
    assert page.count('src="data:image/png') == page.count("src=") == 5
    assert_allclose(read_tsv(out / "decay.tsv").decay, AutoModel.from_pretrained(lm_folder).decay_rates().flatten())
    assert len(read_tsv(out / "geometry.tsv")) == 2 and read_tsv(out / "reliability.tsv").decisions.sum() == 30
    assert read_tsv(out / "layers.tsv").budget.between(0.3, 1).all()


def test_predictions_line_up_with_a_plain_file(tmp_path, classifier_folder):
    (tmp_path / "in.txt").write_text("great\n\nawful\n\n")
    assert predict(classifier_folder, tmp_path / "in.txt").text.tolist() == ["great", "", "awful"]
