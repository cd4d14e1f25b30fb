import math
import pickle

import pytest
import torch
from support import GPT2, MINILM, prose, tiny_lm
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from cogformers import WMGPT2Config, WMGPT2ForCausalLM

IDS = torch.randint(1, 50, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def constant_noise(monkeypatch):
    """Noise of 1 everywhere, so that an output shows σ and does not depend on the order of the draws."""
    monkeypatch.setattr(torch, "randn", torch.ones)


def test_noise_is_on_in_eval_and_repeats_under_a_seed():
    model = tiny_lm()
    first, second = model(IDS).logits, model(IDS).logits
    torch.manual_seed(0)
    tiny_lm()
    assert not torch.allclose(first, second)
    assert_close(model(IDS).logits, first, rtol=0, atol=0)
    model.config.memory_noise = False
    assert_close(model(IDS).logits, model(IDS).logits, rtol=0, atol=0)


def test_sampled_noise_has_the_variance_of_the_equations():
    model, seen = tiny_lm(initial_decay=0.9), []
    model.transformer.h[0].attn.c_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        weights = model(IDS[:1].expand(3000, -1), output_attentions=True).attentions[0][0]
    distance = (torch.arange(12)[:, None] - torch.arange(12)).clamp(min=0)
    expected = (weights**2 / (1e4 * torch.exp(-0.9 * distance) + 1e-4)).sum(-1)
    assert_close(seen[0].var(0).view(12, 2, 8).mean(-1).T, expected, rtol=0.04, atol=0)
    assert torch.corrcoef(seen[0][:, -1].T).fill_diagonal_(0).abs().max() < 0.08


@pytest.mark.parametrize("context", [None, 2, 17])
def test_precision_cost_is_the_mean_over_pairs(context):
    model = tiny_lm(training_context=context).double()
    model.transformer.memory.raw_decay.normal_()
    length = context or 40
    rates = model.decay_rates().flatten().tolist()
    pairs = [1e4 * math.exp(-rate * (q - k)) for rate in rates for q in range(length) for k in range(q)]
    assert model.precision_cost().item() == pytest.approx(sum(pairs) / len(pairs), rel=1e-10)


@pytest.mark.parametrize("skip_logits", [False, True])
def test_loss_is_the_cross_entropy_alone(constant_noise, skip_logits):
    model = tiny_lm(precision_penalty=1)
    expected = F.cross_entropy(model(IDS).logits[:, :-1].flatten(0, 1), IDS[:, 1:].flatten())
    output = model(IDS, labels=IDS, skip_logits=skip_logits)
    assert_close(output.loss, expected)
    assert (output.logits is None) == skip_logits


@pytest.mark.parametrize("noise", [True, False])
@pytest.mark.parametrize("real", [slice(0, 12), slice(6, 18), [0, 1, 2, 5, 6, 7, 8, 9, 14, 15, 16, 17]])
def test_padding_changes_nothing(constant_noise, noise, real):
    model, padded, mask = tiny_lm(memory_noise=noise), torch.zeros(2, 18).long(), torch.zeros(2, 18).long()
    padded[:, real], mask[:, real] = IDS, 1
    output, expected = model(padded, attention_mask=mask, labels=padded), model(IDS, labels=IDS)
    assert_close(output.logits[:, real], expected.logits, atol=1e-4, rtol=1e-4)
    if isinstance(real, slice):
        assert_close(output.loss, expected.loss)


def test_packed_texts_do_not_see_each_other(constant_noise):
    model = tiny_lm()
    packed = model(IDS.view(1, 24), position_ids=torch.arange(12).repeat(1, 2)).logits
    assert_close(packed.view(2, 12, -1), model(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("noise", [True, False])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}])
def test_cached_generation_equals_uncached(constant_noise, noise, options):
    model, mask = tiny_lm(memory_noise=noise, pad_token_id=0), torch.ones_like(IDS)
    mask[0, :5] = 0
    common = {"attention_mask": mask, "max_new_tokens": 15, "num_beams": options.get("num_beams", 1)}
    assert_close(model.generate(IDS, **common | options), model.generate(IDS, use_cache=False, **common))


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_the_cache_has_both_of_its_names(constant_noise, name):
    model = tiny_lm()
    cache = model(IDS[:, :7])[1]
    assert_close(model(IDS[:, 7:], **{name: cache}).logits, model(IDS).logits[:, 7:], atol=1e-4, rtol=1e-4)


def gradients(model, forward=None):
    model.train().zero_grad()
    model.learn_decay()
    torch.manual_seed(1)
    (model if forward is None else forward)(IDS, labels=IDS, skip_logits=True, use_cache=False).loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters()}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradient_checkpointing_replays_the_noise():
    model = tiny_lm(resid_pdrop=0.1)
    expected = gradients(model)
    model.gradient_checkpointing_enable()
    assert_close(gradients(model), expected)


def test_compiles_as_one_graph():
    model = tiny_lm(n_layer=1)
    assert_close(gradients(model, torch.compile(model, backend="aot_eager", fullgraph=True)), gradients(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_decay_exact(tmp_path, constant_noise, dtype):
    model = tiny_lm(initial_decay=0.123)
    model.save_pretrained(tmp_path)
    half = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    assert_close(half.decay_rates(), model.decay_rates(), rtol=0, atol=0)
    assert_close(half(IDS, labels=IDS).loss, model(IDS, labels=IDS).loss, rtol=0.01, atol=0)
    assert all(gradient.isfinite().all() for gradient in gradients(half).values())


def test_saving_resizing_and_pickling(tmp_path, constant_noise):
    model = tiny_lm(bias=False)
    model.resize_token_embeddings(60, mean_resizing=False)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert not loaded.transformer.memory.raw_decay.requires_grad
    assert loaded(IDS).logits.shape == (2, 12, 60)
    assert_close(pickle.loads(pickle.dumps(loaded))(IDS).logits, model(IDS).logits)
    states = model(IDS, output_hidden_states=True).hidden_states
    assert len(states) == 3
    assert_close(AutoModel.from_pretrained(tmp_path)(IDS).last_hidden_state, states[-1])


def test_residual_projections_start_smaller():
    model = tiny_lm(n_embd=128, n_layer=8)
    assert model.transformer.h[3].mlp.c_fc.weight.std().item() == pytest.approx(0.2, rel=0.05)
    assert model.transformer.h[3].mlp.c_proj.weight.std().item() == pytest.approx(0.05, rel=0.05)
    assert_close(model.decay_rates(), torch.full((8, 2), 1.3132617))


def test_a_pickled_checkpoint_is_not_loaded(tmp_path):
    model = tiny_lm()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_sequence_past_the_context_is_refused():
    with pytest.raises(ValueError, match="41 tokens is past the model's context of 40"):
        tiny_lm()(torch.ones(1, 41).long())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n_embd": 10, "n_head": 3}, "multiple of n_head"),
        ({"precision_penalty": -1}, "precision_penalty"),
        ({"precision_penalty": math.nan}, "precision_penalty"),
        ({"initial_decay": 0}, "initial_decay"),
        ({"training_context": 2000}, "training_context"),
        ({"memory_noise": "false"}, "memory_noise"),
        ({"attn_pdrop": 0.1}, "no dropout"),
        ({"precison_penalty": 1}, "Did you mean 'precision_penalty'"),
        ({"format_version": 99}, "upgrade"),
    ],
)
def test_invalid_configs_are_refused_also_as_overrides(tmp_path, fields, message):
    with pytest.raises(ValueError, match=message):
        WMGPT2Config(**fields)
    WMGPT2Config(precision_penalty=1).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        WMGPT2Config.from_pretrained(tmp_path, **fields)


def test_from_gpt2_keeps_its_variants(tmp_path):
    shape = {"vocab_size": 50, "n_embd": 16, "n_layer": 3, "n_head": 2, "n_inner": 20, "initializer_range": 0.3}
    gpt2 = GPT2LMHeadModel(GPT2Config(**shape, scale_attn_by_inverse_layer_idx=True, tie_word_embeddings=False)).eval()
    gpt2.save_pretrained(tmp_path)
    assert_close(WMGPT2ForCausalLM.from_gpt2(tmp_path, memory_noise=False)(IDS).logits, gpt2(IDS).logits)
    assert WMGPT2ForCausalLM.from_gpt2(tmp_path).config.precision_penalty == 1e-4
    with pytest.raises(ValueError, match="lacks"):
        WMGPT2ForCausalLM.from_gpt2(tmp_path, n_layer=4)


@torch.no_grad()
def test_from_gpt2_does_not_hurt_it():
    ids = AutoTokenizer.from_pretrained(GPT2)(prose(8000), return_tensors="pt").input_ids[:, :1024]
    expected = GPT2LMHeadModel.from_pretrained(GPT2)(ids, labels=ids)
    model = WMGPT2ForCausalLM.from_gpt2(GPT2)
    assert (model(ids, labels=ids).loss - expected.loss).exp().item() == pytest.approx(1, abs=0.02)
    model.config.memory_noise = False
    assert_close(model(ids).logits, expected.logits, atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="not a GPT-2"):
        WMGPT2ForCausalLM.from_gpt2(MINILM)
