"""Each memory on each family, against its equations written out here and run inside the stock model."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from support import ATTENTION, GROUPED, random_model, tiny_lm, tiny_wrapped
from torch.testing import assert_close
from transformers import AttentionInterface, AutoConfig, AutoModel, AutoModelForCausalLM, TrainingArguments

from cogformers import LimitedMemoryForCausalLM, WMGPT2ForCausalLM
from cogformers.memory import Tables
from cogformers.modeling_common import Layout, token_positions
from cogformers.noisy_attention import blocked_attention, reference_attention
from cogformers.train import WMTrainer

IDS = torch.randint(1, 50, (2, 12), generator=torch.Generator().manual_seed(0))
CALIBRATION = torch.randint(1, 50, (1, 20), generator=torch.Generator().manual_seed(1))
FAMILIES = ["gpt2", "gpt_neox", "opt", "llama", "mistral", "qwen2", "qwen3"]  # That Mistral has a sliding window of 4.
MEMORIES = {
    "exponential": {"initial_decay": 1.1, "keep_first": False, "relative_noise": False, "precision_floor": 0.3},
    "power": {"curve": "power", "initial_decay": 4.0, "keep_first": True, "relative_noise": True},
    "fading": {"memory": "fading", "half_life": 3, "keep_first": True},
    "noisy fading": {"memory": "fading", "half_life": 3, "memory_noise": True, "keep_first": False},
    "alibi": {"memory": "alibi", "alibi_slope": 9, "keep_first": True},
    "fleeting": {"memory": "fleeting", "echoic_span": 2, "training_context": 30, "keep_first": False},
}


@pytest.fixture(autouse=True)
def constant_noise(monkeypatch):
    monkeypatch.setattr(torch, "randn", torch.ones)


def literal(stock, config, raw_decay):
    """The stock model with the equations as its attention. They are calibrated first, under a perfect memory."""
    statistics = {}

    def attention(module, q, k, v, mask, scaling=None, sliding_window=None, **_):
        heads, length = q.shape[1:3]
        k, v = (part.repeat_interleave(heads // k.shape[1], 1) for part in (k, v))
        n = (torch.arange(length)[:, None] - torch.arange(length)).double()
        hidden = (n < 0) | (n >= (sliding_window or length))
        scores = (q @ k.mT * scaling).masked_fill(hidden, -torch.inf)
        if module.layer_idx not in statistics:
            later = v[0, :, 1:].detach()
            statistics[module.layer_idx] = later.mean(1)[:, None], later.var(1, correction=0).mean(1)[:, None, None]
            return (scores.softmax(-1) @ v).transpose(1, 2), None
        value_mean, value_variance = statistics[module.layer_idx]
        n = n.clamp(min=0)
        if config.keep_first:
            n[:, 0] = 0
        b, r, w, mu = 0, 1, 0, 0
        if config.memory == "noisy":
            theta = torch.nn.functional.softplus(raw_decay[module.layer_idx])[:, None, None]
            tau = 1e4 * (torch.exp(-theta * n) if config.curve == "exponential" else (1 + n) ** -theta)
            w = (value_variance if config.relative_noise else 1) / (tau + config.precision_floor)
        elif config.memory == "fading":
            r, mu = 1 / (1 + n / 3), value_mean
            w = r * (1 - r) * value_variance * config.memory_noise
        elif config.memory == "alibi":
            b = -9 * torch.tensor([2 ** (-8 * h / heads) for h in range(1, heads + 1)]).double()[:, None, None] * n
        else:
            r = torch.where(n < 2, 1, 1 - ((n - 2 + 1).clamp(min=0) / (30 - 2)) ** (1 / (math.e * 2)))
        a = (scores + b).softmax(-1)
        sigma = ((a**2 * w).sum(-1, keepdim=True) + 1e-300).sqrt()
        return (mu + (a * r) @ (v - mu) + sigma).transpose(1, 2), None

    AttentionInterface.register("literal", attention)
    model = copy.deepcopy(stock)
    model.set_attn_implementation("literal")
    model(CALIBRATION)
    return model


def limited(stock, family, fields, folder):
    if family == "wmgpt2":
        stock.save_pretrained(folder)
        model = WMGPT2ForCausalLM.from_gpt2(folder, dtype=torch.float64, **fields).double()
    else:
        model = LimitedMemoryForCausalLM.from_model(stock, **fields)
    if model.memory_owner().memory.has_statistics:
        model.calibrate_memory(CALIBRATION)
    model.learn_decay()
    return model


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("family", [*FAMILIES, "wmgpt2"])
def test_outputs_and_gradients_with_padding_and_with_a_cache(tmp_path, family, memory):
    stock = random_model(family.removeprefix("wm")).double()
    model = limited(stock, family, MEMORIES[memory], tmp_path)
    raw_decay = model.memory_owner().memory.raw_decay
    raw_decay.data += torch.rand_like(raw_decay)
    reference = literal(stock, model.config, raw_decay)
    direction = torch.rand(2, 12, 400, dtype=torch.float64)
    # Llama's norm and rotary positions round to fp32, whatever the model's dtype.
    tolerance = 1e-9 if family in ("gpt2", "opt", "wmgpt2") else 2e-5

    def with_gradients(owner, logits):
        weights = [weight for name, weight in owner.named_parameters() if "raw_decay" not in name]
        gradients = torch.autograd.grad((logits * direction).sum(), [*weights, raw_decay], materialize_grads=True)
        return logits, gradients

    expected = with_gradients(reference, reference(IDS).logits)
    for left, right in ((0, 0), (5, 0), (0, 5)):
        padded, mask = (torch.nn.functional.pad(rows, (left, right)) for rows in (IDS, torch.ones_like(IDS)))
        logits = model(padded, attention_mask=mask).logits[:, left : left + 12]
        assert_close(with_gradients(model, logits), expected, rtol=tolerance, atol=tolerance * 100)

        first = model(padded[:, : left + 7], attention_mask=mask[:, : left + 7], use_cache=True)
        steps = [first.logits[:, left:]]
        for start, stop in ((left + 7, left + 8), (left + 8, left + 12)):
            steps.append(model(padded[:, start:stop], first[1], mask[:, :stop]).logits)
        assert_close(torch.cat(steps, 1), expected[0], rtol=tolerance, atol=tolerance)


@given(
    queries=st.sampled_from([1, 7, 65, 131]),
    cached=st.sampled_from([0, 3, 70]),
    parts=st.sets(st.sampled_from(["variance", "bias", "gain", "mean"]), min_size=1),
    keep_first=st.booleans(),
    padded=st.booleans(),
)
def test_blocks_equal_the_reference_for_any_tables(queries, cached, parts, keep_first, padded):
    keys = queries + cached
    q, k, v, noise = (torch.rand(2, 3, n, 4, dtype=torch.float64) for n in (queries, keys, keys, queries))
    tables = {name: torch.rand(3, 4 if name == "mean" else keys, dtype=torch.float64) for name in parts}
    trained = [tensor.requires_grad_() for tensor in (q, k, v, *([tables["variance"]] if "variance" in parts else []))]
    real = torch.rand(2, keys) < 0.7
    layout = Layout(real.long(), token_positions(real)) if padded else None
    results = []
    for attention in (blocked_attention, reference_attention):
        z = attention(
            q, k, v, noise if "variance" in parts else None, Tables(**tables, keep_first=keep_first), 2, layout
        )
        results.append((z, torch.autograd.grad(z.square().sum(), trained)))
    assert_close(*results)


@pytest.mark.parametrize("family", FAMILIES)
def test_without_a_limit_a_family_gives_its_stock_logits_and_is_left_alone(family):
    stock = random_model(family)
    expected = stock(IDS, labels=IDS)
    model = LimitedMemoryForCausalLM.from_model(stock, memory_noise=False)
    assert_close(model(IDS).logits, expected.logits)
    assert_close(model(IDS, labels=IDS, skip_logits=True).loss, expected.loss)
    assert model.get_input_embeddings().weight is stock.get_input_embeddings().weight
    assert stock(IDS).logits.equal(expected.logits) and stock.config._attn_implementation == "sdpa"


def test_a_head_that_scales_its_logits_is_not_bypassed():
    stock = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("granite", **GROUPED, vocab_size=50, logits_scaling=0.1)
    )
    model = LimitedMemoryForCausalLM.from_model(stock.eval(), memory_noise=False)
    assert_close(model(IDS, labels=IDS, skip_logits=True).loss, stock(IDS, labels=IDS).loss)


@pytest.mark.parametrize(
    ("family", "reason"),
    [("mamba", "no attention"), ("rwkv", "no attention"), ("bloom", "interface"), ("gemma2", "soft-cap")],
)
def test_what_cannot_be_reproduced_is_refused_by_name(family, reason):
    with pytest.raises(ValueError, match=f"{family}.*{reason}"):
        tiny_wrapped(family)


def test_a_family_with_layers_of_another_kind_is_refused():
    config = AutoConfig.for_model(
        "lfm2", **ATTENTION, num_key_value_heads=2, vocab_size=50, layer_types=["conv", "full_attention"]
    )
    with pytest.raises(ValueError, match="lfm2"):
        LimitedMemoryForCausalLM.from_model(AutoModelForCausalLM.from_config(config))


def test_the_limit_is_never_dropped_or_guessed_silently():
    with pytest.raises(ValueError, match="calibrate_memory"):
        tiny_wrapped(memory="fading")(IDS)
    model = tiny_wrapped(memory="alibi")
    model.language_model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="calls our attention"):
        model(IDS)


@pytest.mark.parametrize(
    ("family", "shape", "reason"),
    [
        ("stablelm", ATTENTION | {"num_key_value_heads": 2}, "keywords"),
        ("bart", {"d_model": 16, "decoder_layers": 2, "encoder_layers": 2, "decoder_ffn_dim": 16}, "padding"),
    ],
)
def test_a_family_that_drops_what_we_pass_is_refused_by_name(family, shape, reason):
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape, vocab_size=50))
    with pytest.raises(ValueError, match=f"{family}.*{reason}"):
        LimitedMemoryForCausalLM.from_model(stock)


def test_asking_for_eager_attention_keeps_the_limit():
    model = tiny_wrapped(memory="alibi")
    expected = model(IDS).logits
    model.set_attn_implementation("eager")
    assert_close(model(IDS, output_attentions=True).logits, expected, atol=1e-4, rtol=1e-4)


def test_naming_a_memory_leaves_nothing_of_the_one_before(tmp_path):
    noisy = tiny_wrapped(memory="fading", half_life=3).with_memory(memory="noisy")
    assert (noisy.config.memory_noise, noisy.config.half_life) == (True, 30)
    assert not noisy.with_memory(memory="fading").config.memory_noise
    tiny_lm().save_pretrained(tmp_path)
    assert not WMGPT2ForCausalLM.from_pretrained(tmp_path, memory="fading").config.memory_noise


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"half_life": 8}, "belongs to memory='fading'"),
        ({"memory": "alibi", "memory_noise": True}, "False under alibi"),
        ({"memory": "fleeting", "training_context": 4}, "below the fleeting memory's length of 4"),
    ],
)
@pytest.mark.parametrize("make", [tiny_wrapped, tiny_lm])
def test_a_field_that_would_do_nothing_is_refused(make, fields, message):
    with pytest.raises(ValueError, match=message):
        make(**fields)


@pytest.mark.parametrize("family", ["llama", "mistral", "opt"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}])
def test_cached_generation_equals_uncached(family, options):
    model, mask = tiny_wrapped(family, **MEMORIES["power"]), torch.ones_like(IDS)
    model.calibrate_memory(CALIBRATION)
    mask[0, :5] = 0
    common = {"attention_mask": mask, "max_new_tokens": 8, "pad_token_id": 0, "num_beams": options.get("num_beams", 1)}
    assert_close(model.generate(IDS, **common | options), model.generate(IDS, use_cache=False, **common))


def test_each_packed_text_keeps_its_own_first_token():
    model = tiny_wrapped(**MEMORIES["alibi"])
    packed = model(IDS.view(1, 24), position_ids=torch.arange(12).repeat(1, 2)).logits
    assert_close(packed.view(2, 12, -1), model(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "opt"])
def test_saving_and_loading_in_either_class_and_in_bf16(tmp_path, family):
    model = tiny_wrapped(family, **MEMORIES["noisy fading"], logit_temperature=2.0)
    model.calibrate_memory(CALIBRATION)
    model.save_pretrained(tmp_path)
    expected = model(IDS, labels=IDS, output_hidden_states=True)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and loaded.config.format_version == 2
    assert_close(loaded(IDS).logits, expected.logits)
    assert_close(loaded(IDS, labels=IDS, skip_logits=True).loss, expected.loss)
    assert_close(AutoModel.from_pretrained(tmp_path)(IDS).last_hidden_state, expected.hidden_states[-1])
    half = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert half.memory.value_variance.dtype == torch.float32
    assert_close(half(IDS, labels=IDS).loss, expected.loss, rtol=0.02, atol=0)


@pytest.mark.parametrize("fields", [{"memory": "alibi"}, {"keep_first": True}, {"logit_temperature": 2}])
def test_a_wmgpt2_that_an_older_release_would_misread_has_format_2(fields):
    assert (tiny_lm().config.to_dict()["format_version"], tiny_lm(**fields).config.to_dict()["format_version"]) == (
        1,
        2,
    )


@pytest.mark.parametrize("how", ["plain", "checkpointing", "lora", "bf16"])
def test_the_trainer_learns_a_wrapped_models_decay(tmp_path, how):
    model = tiny_wrapped(precision_penalty=0.01)
    before = model.decay_rates().clone()
    if how == "lora":
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    settings = {"gradient_checkpointing": how == "checkpointing", "bf16": how == "bf16"}
    args = TrainingArguments(tmp_path, max_steps=3, save_strategy="no", use_cpu=True, **settings)
    trainer = WMTrainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in IDS])
    trainer.train()
    assert (model.decay_rates() > before).all()
    if how == "lora":
        trainer.save_model()
        again = PeftModel.from_pretrained(tiny_wrapped(), tmp_path)
        assert again.decay_rates().equal(model.decay_rates()) and again.is_calibrated()
