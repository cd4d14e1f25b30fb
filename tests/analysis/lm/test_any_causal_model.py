"""Other people's models: scored as their own forward pass says, and left as they were."""

import copy
import io
import logging

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from peft import LoraConfig, get_peft_model
from support import ARCHITECTURES, GPT2, cli, prose, random_model, read_tsv, reviews, tiny_lm
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertConfig,
    BertLMHeadModel,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    pipeline,
)

from cogformers import Variant, memory
from cogformers.analysis import inspect_models, predict, reading_times, surprisal
from cogformers.errors import InputError

TEXTS = ["The value is returned.", "If a name is not found in the class, an error is raised."]


@pytest.fixture(scope="module")
def tokenizer(lm_folder):
    return AutoTokenizer.from_pretrained(lm_folder)


@torch.no_grad()
def own_nats(model, tokenizer, start=0):
    rows = [torch.tensor([start, *tokenizer.encode(text, add_special_tokens=False)]) for text in TEXTS]
    losses = (torch.nn.functional.cross_entropy(model(r[None]).logits[0, :-1], r[1:], reduction="none") for r in rows)
    return torch.cat(list(losses))


def scored(model, tokenizer=None, **options):
    return surprisal(model, TEXTS, tokenizer, level="token", unit="nats", **options)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture_scores_as_its_own_forward_pass_and_is_left_untouched(kind, tokenizer):
    model = random_model(kind).train()
    reference, before = copy.deepcopy(model).eval(), copy.deepcopy(model.state_dict())
    if kind == "gemma2":
        reference.set_attn_implementation("eager")  # the one that applies the soft-cap in every version
    for _ in range(2):
        table = scored(model, tokenizer)
        assert_allclose(table.surprisal, own_nats(reference, tokenizer), atol=2e-4)
    assert "surprisal_se" not in table and model.training
    assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["mamba", "rwkv"])
def test_a_model_without_attention_can_be_inspected(kind, tokenizer, tmp_path):
    random_model(kind).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    page = inspect_models(tmp_path / "model", tmp_path / "report").read_text(encoding="utf-8")
    assert "Surprisal" in page and "Attention locality" not in page


@pytest.mark.parametrize("kind", ["hook", "pre-hook", "forward"])
def test_a_lesion_is_honoured(kind, tokenizer):
    model = random_model()
    intact, layer = scored(model, tokenizer).surprisal, model.transformer.h[0].mlp.c_proj
    if kind == "hook":
        layer.register_forward_hook(lambda module, inputs, output: output * (module is not layer))
    elif kind == "pre-hook":
        layer.register_forward_pre_hook(lambda module, inputs: inputs[0] * 0)
    else:
        layer.forward = lambda x: x[..., :16] * 0
    lesioned = scored(model, tokenizer).surprisal
    assert_allclose(lesioned, own_nats(model, tokenizer), atol=2e-4)
    assert (lesioned - intact).abs().max() > 0.1


@pytest.mark.parametrize("shared_by_rows", [False, True])
def test_another_partys_noisy_model_is_sampled_like_ours(tokenizer, shared_by_rows):
    class Flickering(GPT2LMHeadModel):
        """At each position it is either sure of nothing, or as GPT-2."""

        def forward(self, input_ids, **keywords):
            output = super().forward(input_ids, **keywords)
            output.logits = output.logits * torch.randint(2, (*input_ids[: 1 if shared_by_rows else None].shape, 1))
            return output

    plain = random_model(n_layer=1)
    noisy = Flickering(plain.config).eval()
    noisy.load_state_dict(plain.state_dict())
    table = scored(noisy, tokenizer, samples=200)
    expected = -torch.log(((-own_nats(plain, tokenizer)).exp() + 1 / 400) / 2)
    assert ((table.surprisal - expected.numpy()).abs() < 4 * table.surprisal_se + 1e-4).all()
    assert table.surprisal_se.max() < 0.1 and table.equals(scored(noisy, tokenizer, samples=200))


def word_tokenizer(first=None, **named):
    special = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", *named.pop("more", [])]
    words = [*special, "▁The", "▁value", "▁is", "▁returned."]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.add_special_tokens(special)
    if first:
        backend.post_processor = processors.TemplateProcessing(f"{first} $A", None, [(first, words.index(first))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", **named)


@pytest.mark.parametrize(
    ("like", "fields", "options", "expected"),
    [
        ("Llama", {"first": "<s>", "bos_token": "<s>", "eos_token": "</s>"}, {}, "<s>"),
        ("XGLM", {"first": "</s>", "bos_token": "<s>", "eos_token": "</s>"}, {}, "</s>"),
        ("SmolLM2-Instruct", {"bos_token": "<|im_start|>", "more": ["<|endoftext|>"]}, {}, "<|endoftext|>"),
        ("Qwen chat", {"eos_token": "<|im_end|>", "more": ["<|endoftext|>"]}, {}, "<|endoftext|>"),
        ("ours", {"first": "<s>", "bos_token": "<s>", "eos_token": "</s>"}, {}, "</s>"),
        ("named", {"first": "<s>", "bos_token": "<s>"}, {"start_with": "<|im_start|>"}, "<|im_start|>"),
    ],
)
def test_the_start_token_is_that_of_the_models_documents(like, fields, options, expected):
    tokenizer = word_tokenizer(**fields)
    model = tiny_lm(memory_noise=False) if like == "ours" else random_model()
    table = scored(model, tokenizer, **options)
    assert set(table.surprisal_start_token) == {expected}
    assert_allclose(table.surprisal[:4], own_nats(model, tokenizer, tokenizer.vocab[expected])[:4], atol=2e-4)


def test_a_word_that_the_tokenizer_lacks_is_empty_and_counted(caplog):
    table = surprisal(random_model(), ["The zyzzyva is returned."], word_tokenizer(bos_token="<s>"))
    assert table.surprisal.isna().tolist() == table.surprisal_uncorrected.isna().tolist() == [False, True, False, False]
    assert "have no surprisal: 1." in caplog.text


def test_an_unused_token_may_lie_past_the_embeddings(tokenizer):
    model, larger = random_model(), copy.deepcopy(tokenizer)
    larger.add_tokens(["<image>"])
    assert_allclose(scored(model, larger).surprisal, own_nats(model, tokenizer), atol=2e-4)
    with pytest.raises(InputError, match="'<image>', a token that the tokenizer has"):
        surprisal(model, ["An <image> here"], larger)
    with pytest.raises(InputError, match="the model only 400"):
        scored(model, AutoTokenizer.from_pretrained(GPT2))


@pytest.fixture
def folder(tmp_path, tokenizer):
    random_model().save_pretrained(tmp_path / "gpt2")
    tokenizer.save_pretrained(tmp_path / "gpt2")
    return tmp_path / "gpt2"


@pytest.fixture
def times():
    return pd.DataFrame({"word": prose().split()[:150], "time": np.random.default_rng(0).normal(300, 30, 150)})


def test_models_that_are_compared_get_one_window(folder, lm_folder, times):
    together = reading_times([folder, lm_folder], times, samples=2).results
    assert together.window.tolist() == [31, 31] and together.samples.tolist() == [1, 2]
    assert together.delta_ll[0] == reading_times(folder, times, window=31).results.delta_ll[0]
    with pytest.raises(InputError, match="given twice"):
        reading_times([folder / "absent"] * 2, times)


def test_our_own_nats_read_back_as_nats(folder, times, tmp_path):
    times.to_csv(tmp_path / "words.csv", index=False)
    cli("surprisal", folder, tmp_path / "words.csv", "--unit", "nats", "--output", tmp_path / "nats.csv")
    ready = reading_times([], tmp_path / "nats.csv", surprisal_column="surprisal").results
    assert ready.slope_sum[0] == pytest.approx(reading_times(folder, times).results.slope_sum[0])
    with pytest.raises(InputError, match="both in bits and in nats"):
        reading_times([], tmp_path / "nats.csv", surprisal_column="surprisal", unit="bits")


def test_a_window_past_the_training_context_must_be_asked_for(tokenizer, monkeypatch):
    model, said = tiny_lm(vocab_size=400, training_context=8), []
    monkeypatch.setattr(memory.logger, "warning_once", said.append)
    assert set(scored(model, tokenizer, samples=2).surprisal_window) == {7} and not said
    with pytest.raises(InputError, match="`past_training_context"):
        scored(model, tokenizer, window=9)
    scored(model, tokenizer, window=9, samples=2, past_training_context=True)
    assert "trained on 8 tokens" in said[0]


def test_results_say_how_they_were_made(caplog):
    caplog.set_level(logging.INFO, "cogformers")
    row = surprisal(GPT2, ["Hello"], revision="main", device="cpu").iloc[0]
    method = {"model": GPT2, "window": 1024, "start_token": "<|endoftext|>", "samples": 1, "unit": "bits"}
    assert {name: row[f"surprisal_{name}"] for name in method} == method
    assert len(row.surprisal_revision) == 40 and row.surprisal_boundary_correction
    assert f"Scoring on cpu: model {GPT2}" in caplog.text


def test_loading_options(folder, tokenizer, lm_folder, tmp_path, capsys):
    exact, rounded = scored(folder), scored(folder, dtype="bfloat16")
    assert 0 < (exact.surprisal - rounded.surprisal).abs().max() < 0.3 and rounded.surprisal_dtype[0] == "bfloat16"
    for model, options, message in (
        (folder, {"device": "cuda:99"}, "no device 'cuda:99'"),
        (folder, {"revision": "step1"}, "has no revisions"),
        (folder, {"start_with": "<nothing>"}, "no token '<nothing>'"),
        (random_model(), {"device": "cpu"}, "loaded already"),
    ):
        with pytest.raises(InputError, match=message):
            scored(model, tokenizer, **options)
    (folder / "tokenizer.json").unlink()
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    cli("surprisal", folder, tmp_path / "a.txt", "--tokenizer", lm_folder, "--level", "token", "--unit", "nats")
    assert_allclose(read_tsv(io.StringIO(capsys.readouterr().out)).surprisal, exact.surprisal)


def test_pickled_weights_load_only_as_weights(folder):
    expected, weights = scored(folder).surprisal, AutoModelForCausalLM.from_pretrained(folder).state_dict()
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    assert_allclose(scored(folder).surprisal, expected)
    torch.save(weights | {"extra": pd.Timestamp(0)}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="Cannot load a model"):
        scored(folder)


def test_a_config_that_does_not_fit_its_weights_is_named(folder):
    AutoConfig.from_pretrained(folder, n_positions=99).save_pretrained(folder)
    with pytest.raises(InputError, match=r"wpe.weight is \[64, 16\], not \[99, 16\]"):
        scored(folder)


@pytest.mark.parametrize("padding", [None, 7])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2"])
def test_a_causal_classifier_predicts_as_its_pipeline(kind, padding, tokenizer):
    model = random_model(kind, AutoModelForSequenceClassification, num_labels=3, pad_token_id=padding)
    texts = reviews(12).text.tolist()
    expected = pd.DataFrame(
        pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")(texts, truncation=True)
    )
    table = predict(model, texts, tokenizer)
    assert table.label.tolist() == expected.label.tolist()
    assert_allclose(table.score, expected.score, atol=1e-4)


def test_a_saved_adapter_is_scored_with_its_base(folder, tokenizer, times, tmp_path):
    config = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False, task_type="CAUSAL_LM")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).eval()
    adapted.save_pretrained(tmp_path / "lora")
    tokenizer.save_pretrained(tmp_path / "lora")
    for table in (scored(tmp_path / "lora", tokenizer), scored(adapted, tokenizer)):
        assert_allclose(table.surprisal, own_nats(adapted, tokenizer), atol=2e-4)
    assert reading_times([tmp_path / "lora", folder], times).results.window.tolist() == [64, 64]


@pytest.mark.parametrize(
    "options", [{}, {"window": 8}, {"window": 8, "stride": 8}, {"convention": "paper"}, {"past_training_context": True}]
)
@pytest.mark.parametrize("memory", [{}, {"memory": "alibi"}, {"decay": 0.5}])
def test_no_prediction_comes_from_the_position_that_training_never_scores(tokenizer, options, memory):
    model = tiny_lm(vocab_size=400, training_context=8)
    model.transformer.wpe.weight.data[7] = torch.nan
    table = surprisal(Variant.with_settings(model, memory), [prose(100)], tokenizer, samples=2, **options)
    assert table.surprisal[1:].notna().all() and set(table.surprisal_window) == {7}


@torch.no_grad()
def test_a_head_with_a_bias_stays_on_its_model(tokenizer):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertLMHeadModel(BertConfig(vocab_size=400, is_decoder=True, **shape)).eval()
    model.get_output_embeddings().bias.normal_()
    table = surprisal(model, ["The value is returned."], tokenizer, level="token", unit="nats")
    ids = torch.tensor([0, *table.token_id])
    assert_allclose(table.surprisal, -model(ids[None]).logits[0].log_softmax(-1)[range(len(table)), ids[1:]], atol=1e-4)
