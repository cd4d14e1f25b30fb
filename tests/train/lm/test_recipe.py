"""How WMGPT2 starts, which optimiser it gets, and how fast its θ moves."""

import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from support import GPT2, LM_OPTIONS, assert_same_weights, prose, tiny_lm
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainingArguments

from cogformers import WMGPT2Config, WMGPT2ForCausalLM, modeling_wmgpt2
from cogformers.errors import InputError
from cogformers.train import WMTrainer, train_lm
from cogformers.train.lm import decay_schedule
from cogformers.train.lm.muon import MuonAdamW
from cogformers.train.lm.options import LMOptions
from cogformers.train.lm.recipe import resolve
from cogformers.train.lm.training import make_model

SHAPE = {"vocab_size": 20, "n_positions": 24, "n_embd": 32, "n_layer": 2, "n_head": 2}


def echoes(count, seed=0, score_all=True):
    """Random tokens, of which every fourth repeats the one three before it."""
    ids = torch.randint(20, (count, 24), generator=torch.Generator().manual_seed(seed))
    ids[:, 3::4] = ids[:, 0::4]
    labels = ids if score_all else ids.masked_fill(torch.arange(24) % 4 != 3, -100)
    return [{"input_ids": row, "labels": target} for row, target in zip(ids, labels, strict=True)]


def trainer_for(model, folder, arguments=None, **keywords):
    defaults = {"max_steps": 4, "per_device_train_batch_size": 16, "save_strategy": "no", "disable_tqdm": True}
    args = TrainingArguments(folder, use_cpu=True, **defaults | (arguments or {}))
    trainer = WMTrainer(model, args, train_dataset=echoes(4000), **keywords)
    trainer.remove_callback(PrinterCallback)
    return trainer


def echo_perplexity(trainer):
    return trainer.evaluate(echoes(64, seed=1, score_all=False))["eval_perplexity"]


def decay_group(trainer):
    decay = trainer.model.transformer.memory.raw_decay
    (group,) = (group for group in trainer.optimizer.param_groups if any(weight is decay for weight in group["params"]))
    return group


@pytest.mark.parametrize(("width", "heads"), [(32, 2), (128, 4), (384, 6)])
def test_a_new_model_attends_most_to_the_previous_token(width, heads):
    model = WMGPT2ForCausalLM(WMGPT2Config(vocab_size=99, n_positions=64, n_embd=width, n_head=heads, n_layer=1))
    (weights,) = model(torch.randint(99, (32, 64)), output_attentions=True).attentions
    by_distance = weights[:, :, -1].mean(0).flip(-1)
    assert by_distance.argmax(-1).tolist() == [1] * heads
    assert by_distance[:, 1].min() > 1.5 / 64
    assert_close(model.decay_rates(), torch.full((1, heads), 0.05))


def test_the_value_gain_changes_nothing_without_noise(monkeypatch):
    ids, logits = torch.randint(50, (2, 9)), []
    for gain in (modeling_wmgpt2.VALUE_GAIN, 1):
        monkeypatch.setattr(modeling_wmgpt2, "VALUE_GAIN", gain)
        torch.manual_seed(0)
        logits.append(tiny_lm(recipe="ours", memory_noise=False)(ids).logits)
    assert_close(*logits)


def test_the_control_starts_from_the_same_weights_and_loading_changes_none(tmp_path):
    models = []
    for noise in (True, False):
        torch.manual_seed(0)
        models.append(WMGPT2ForCausalLM(WMGPT2Config(**SHAPE, memory_noise=noise)))
    models[0].save_pretrained(tmp_path)
    for other in (models[1], AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert_close(other.state_dict(), models[0].state_dict(), rtol=0, atol=0)
        assert other.config.recipe == "ours"


@pytest.fixture(scope="module")
def echo_model(tmp_path_factory):
    """A plain config under ordinary arguments, saved, and its perplexity on the repeated tokens."""
    folder = tmp_path_factory.mktemp("echo")
    torch.manual_seed(0)
    trainer = trainer_for(WMGPT2ForCausalLM(WMGPT2Config(**SHAPE)), folder, {"max_steps": 300, "learning_rate": 3e-3})
    trainer.train()
    trainer.model.save_pretrained(folder)
    return folder, echo_perplexity(trainer)


@pytest.mark.xdist_group("echo")
def test_a_plain_config_learns_a_task_that_needs_an_earlier_token(echo_model):
    folder, perplexity = echo_model
    assert perplexity < 2  # of 20, for a model that sees only the last token
    assert AutoModelForCausalLM.from_pretrained(folder).precision_cost() < 20


@pytest.mark.xdist_group("echo")
@pytest.mark.parametrize("steps", [2, 7, 40])
def test_a_short_run_does_not_ruin_a_trained_model(echo_model, tmp_path, steps):
    perplexities = []
    for fields in ({"memory_noise": False}, {"precision_penalty": 0.01}):
        model = AutoModelForCausalLM.from_pretrained(echo_model[0], **fields)
        model.transformer.memory.set(torch.tensor(0.3))  # a cost in the thousands, for which ruin would pay
        trainer = trainer_for(model, tmp_path, {"max_steps": steps})
        trainer.train()
        perplexities.append(echo_perplexity(trainer))
    assert perplexities[1] < 1.25 * perplexities[0]
    assert model.decay_rates().min() > 0.3


@pytest.mark.xdist_group("echo")
def test_a_longer_run_from_a_trained_model_orders_the_cost_by_the_penalty(echo_model, tmp_path):
    costs = []
    for penalty in (0, 0.001, 0.1):
        model = AutoModelForCausalLM.from_pretrained(echo_model[0], precision_penalty=penalty)
        model.transformer.memory.set(torch.tensor(0.3))
        trainer_for(model, tmp_path, {"max_steps": 120}).train()
        costs.append(model.precision_cost().item())
    assert costs[0] > 2 * costs[1] > 4 * costs[2]


@given(st.floats(0, 1e4), st.floats(1.01, 100))
def test_pacing_keeps_the_penalty_and_the_order_of_its_gradients(penalty, factor):
    log_cost = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    penalties = torch.tensor([penalty, penalty * factor], dtype=torch.float64) * log_cost.exp()
    paced = decay_schedule.paced(penalties)
    paced.sum().backward()
    assert_close(paced, penalties)
    assert log_cost.grad[0] <= log_cost.grad[1] < 4
    if penalty <= decay_schedule.FULL_PENALTY:
        assert log_cost.grad[0].item() == pytest.approx(penalty)


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_a_rate_of_zero_freezes_decay(tmp_path, own_optimizer):
    model = tiny_lm(recipe="ours")
    decay, head = model.decay_rates().clone(), model.lm_head.weight.clone()
    optimizers = (torch.optim.AdamW(model.parameters()) if own_optimizer else None, None)
    trainer_for(model, tmp_path, {"weight_decay": 0.1}, decay_learning_rate=0, optimizers=optimizers).train()
    assert model.decay_rates().equal(decay) and not model.lm_head.weight.equal(head)


@pytest.mark.parametrize(
    ("fields", "arguments", "keywords", "expected"),
    [
        ({}, {}, {}, MuonAdamW),
        ({"memory_noise": False}, {}, {}, MuonAdamW),
        ({"recipe": "paper"}, {}, {}, torch.optim.AdamW),
        ({}, {"optim": "adamw_torch"}, {}, torch.optim.AdamW),
        ({}, {"optim": "sgd"}, {}, torch.optim.SGD),
        ({}, {}, {"muon": False}, torch.optim.AdamW),
        ({}, {}, {"optimizer_cls_and_kwargs": (torch.optim.RMSprop, {"lr": 1e-3})}, torch.optim.RMSprop),
    ],
)
def test_the_choice_of_optimiser(tmp_path, fields, arguments, keywords, expected):
    trainer = trainer_for(WMGPT2ForCausalLM(WMGPT2Config(**SHAPE | fields)), tmp_path, arguments, **keywords)
    trainer.train()
    assert type(trainer.optimizer.optimizer) is expected


def test_adapters_take_adamw(tmp_path):
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    trainer = trainer_for(get_peft_model(tiny_lm(recipe="ours"), adapter), tmp_path)
    trainer.train()
    assert type(trainer.optimizer.optimizer) is torch.optim.AdamW


def test_a_users_own_group_for_decay_is_left_as_it_is(tmp_path):
    model = tiny_lm(recipe="ours")
    decay = model.transformer.memory.raw_decay
    groups = [{"params": model.transformer.h.parameters()}, {"params": [decay], "lr": 0.007, "weight_decay": 0.2}]
    trainer = trainer_for(model, tmp_path, optimizers=(torch.optim.AdamW(groups), None))
    trainer.train()
    group = decay_group(trainer)
    assert (group["initial_lr"], group["weight_decay"], group["eps"]) == (0.007, 0.2, 1e-8)


def test_rates_that_cannot_apply_are_refused(tmp_path):
    model = tiny_lm()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(InputError, match="at least 0"):
        trainer_for(model, tmp_path, decay_learning_rate=-1)
    with pytest.raises(InputError, match="Your scheduler"):
        scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
        trainer_for(model, tmp_path, decay_learning_rate=0.1, optimizers=(optimizer, scheduler))


def test_the_penalty_does_not_clip_the_weights_gradients(tmp_path):
    start, weights = tiny_lm(recipe="ours"), []
    for penalty in (0, 1):
        model = copy.deepcopy(start)
        model.config.precision_penalty = penalty
        trainer_for(model, tmp_path, {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1}).train()
        weights.append(model.lm_head.weight)
    assert_close(*weights)


def test_resuming_with_the_checkpoints_own_model_ends_as_the_undisturbed_run(tmp_path):
    arguments = {"max_steps": 8, "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 4}
    trainer_for(tiny_lm(recipe="ours"), tmp_path / "whole", arguments).train()
    halfway = tmp_path / "whole" / "checkpoint-4"
    trainer_for(AutoModelForCausalLM.from_pretrained(halfway), tmp_path / "resumed", arguments).train(str(halfway))
    assert_same_weights(tmp_path / "whole" / "checkpoint-8", tmp_path / "resumed" / "checkpoint-8")


@pytest.mark.parametrize("loaded", [False, True])
def test_accumulation_changes_no_weight(tmp_path, loaded):
    start = tiny_lm(recipe="ours", base_precision=1e14, precision_floor=1e14, precision_penalty=1e-12)  # no noise
    start.save_pretrained(tmp_path)
    weights = []
    for batch, accumulation in ((16, 1), (4, 4)):
        model = AutoModelForCausalLM.from_pretrained(tmp_path) if loaded else copy.deepcopy(start)
        arguments = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        trainer_for(model, tmp_path, arguments | {"learning_rate": 1e-3, "adam_epsilon": 1e-4}).train()
        weights.append(model.state_dict())
    assert_close(*weights, atol=5e-4, rtol=0)
    assert model.decay_rates().min() > 0.052


def test_the_paper_preset_is_the_papers(tmp_path):
    options = resolve(LMOptions.parse({"preset": "paper"}))
    with torch.device("meta"):
        config = make_model(options, AutoTokenizer.from_pretrained(GPT2)).config
    assert (config.activation_function, config.vocab_size, config.bias) == ("gelu", 50_304, False)
    assert (
        options.schedule.learning_rate,
        options.schedule.max_steps,
        options.schedule.batch_size * options.context,
    ) == (6e-4, 16_000, 65_536)
    assert config.initial_decay == pytest.approx(1.3132617)

    trainer = trainer_for(tiny_lm(recipe=config.recipe), tmp_path, {"learning_rate": 6e-4, "weight_decay": 0.1})
    trainer.train()
    group = decay_group(trainer)
    assert (group["initial_lr"], group["weight_decay"], group["eps"], group["betas"]) == (6e-4, 0, 1e-8, (0.9, 0.999))
    assert "clipped_apart" not in group


@pytest.mark.parametrize(
    ("options", "rate"), [({}, 1.2e-2), ({"recipe": "paper"}, 3e-3), ({"arguments": {"optim": "adamw_torch"}}, 3e-3)]
)
def test_a_presets_learning_rate_suits_its_optimiser(options, rate):
    assert resolve(LMOptions.parse({"preset": "tiny"} | options)).schedule.learning_rate == rate


@pytest.mark.parametrize("arguments", [{}, {"gradient_accumulation_steps": 2}, {"max_steps": 20}])
def test_our_schedule_holds_and_then_falls_over_the_real_length_of_the_run(tmp_path, arguments):
    (tmp_path / "text.txt").write_text(prose(20_000))
    arguments = arguments | {"logging_steps": 1, "warmup_steps": 0, "eval_strategy": "no", "save_strategy": "no"}
    train_lm(tmp_path / "text.txt", tmp_path / "run", **LM_OPTIONS | {"max_steps": None, "arguments": arguments})
    history = json.loads((tmp_path / "run" / "trainer_state.json").read_text())["log_history"]
    rates = [entry["learning_rate"] for entry in history if "learning_rate" in entry]
    steps = len(rates)
    assert rates == pytest.approx([0.012 * min(1, (steps - step) / round(0.6 * steps)) for step in range(steps)])


def test_a_model_from_a_stored_config_is_new_and_a_loaded_one_is_not(tmp_path):
    tiny_lm(recipe="ours").save_pretrained(tmp_path)
    new = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    for model, rate, paced in ((new, 20 * 5e-5, False), (AutoModelForCausalLM.from_pretrained(tmp_path), 0.1, True)):
        trainer = trainer_for(model, tmp_path)
        trainer.create_optimizer_and_scheduler(100)
        assert (decay_group(trainer)["initial_lr"], "paced" in decay_group(trainer)) == (pytest.approx(rate), paced)


def test_sgd_moves_decay_by_no_more_than_its_rate(tmp_path):
    model = tiny_lm(recipe="ours", precision_penalty=1)
    before = model.transformer.memory.raw_decay.clone()
    trainer_for(model, tmp_path, {"max_steps": 1, "optim": "sgd", "learning_rate": 0.01}).train()
    assert (model.transformer.memory.raw_decay - before).norm().item() == pytest.approx(0.1, rel=0.01)


def test_a_model_built_in_bf16_has_the_same_sinusoids():
    config = WMGPT2Config(**SHAPE | {"n_positions": 512})
    tables = (AutoModelForCausalLM.from_config(config, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    assert_close(*(model.transformer.wpe.weight[:, :16].float() for model in tables), atol=1e-3, rtol=0)
