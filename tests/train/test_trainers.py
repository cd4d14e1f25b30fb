import math
from contextlib import nullcontext

import datasets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from scripts.one_step import after_a_muon_step, muon_weights, new_model, one_step, rows
from support import TESTS, tiny_classifier, tiny_lm, torchrun
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from cogformers.errors import InputError
from cogformers.train import TCATrainer, WMTrainer
from cogformers.train.classifier.trainer import SimilarLengths
from cogformers.train.publish.card import training_record


@pytest.fixture
def arguments(tmp_path):
    defaults = {"max_steps": 4, "per_device_train_batch_size": 4, "save_strategy": "no", "use_cpu": True}
    return lambda **fields: TrainingArguments(tmp_path, **defaults | fields)


@pytest.mark.parametrize("kind", ["lm", "classifier"])
@pytest.mark.parametrize(("batch", "accumulation"), [(8, 1), (4, 2), (4, 3)])
def test_gradients_are_those_of_the_objective_however_the_batch_is_split(tmp_path, kind, batch, accumulation):
    model = new_model(kind)
    if kind == "lm":
        model.learn_decay()
        loss = model(**torch.utils.data.default_collate(rows(kind))).loss + 1e-12 * model.precision_cost()
    else:
        model.fit_idf([row["input_ids"] for row in rows(kind)])
        loss = sum(model(row["input_ids"][None], labels=torch.tensor([row["labels"]])).loss for row in rows(kind)) / 8
    loss.backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    assert_close(one_step(kind, tmp_path, batch, accumulation)[0], expected, atol=1e-5, rtol=1e-3)
    assert kind != "lm" or expected["transformer.memory.raw_decay"].abs().min() > 0.1


def test_two_processes_give_the_same_gradients_and_metrics_with_their_own_noise(tmp_path):
    torchrun(TESTS / "scripts" / "one_step.py", tmp_path, cwd=tmp_path)
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    assert not first["noise"].equal(second["noise"])
    for kind in ("classifier", "lm"):
        gradients, scores = one_step(kind, tmp_path, 8)
        assert_close(first[kind][0], gradients, atol=1e-5, rtol=1e-3)
        assert first[kind][1] == pytest.approx(scores, rel=1e-3)
    assert_close(first["fsdp"], gradients, atol=1e-5, rtol=1e-3)
    assert_close(first["muon"], muon_weights(tmp_path, 8), atol=5e-4, rtol=0)
    assert_close(first["muon"], second["muon"], atol=0, rtol=0)
    whole = new_model("lm")
    for name, weight in whole.named_parameters():
        weight.grad = first["fsdp"][name]
    assert_close(first["fsdp_muon"], after_a_muon_step(whole), atol=1e-5, rtol=0)


def test_the_penalty_lowers_the_cost_and_is_logged_apart(arguments):
    logs = {}
    for penalty in (0, 0.1):
        model = tiny_lm(precision_penalty=penalty)
        args = arguments(max_steps=10, logging_steps=5)
        trainer = WMTrainer(model, args, train_dataset=rows("lm"), decay_learning_rate=1)
        trainer.train()
        logs[penalty] = entry = trainer.state.log_history[1]
        assert entry["loss"] == pytest.approx(entry["cross_entropy"] + penalty * entry["precision_cost"], rel=0.02)
        assert entry["perplexity"] == pytest.approx(math.exp(entry["cross_entropy"]))
        assert entry["decay_mean"] == pytest.approx(model.decay_rates().mean().item())
    assert logs[0.1]["precision_cost"] < logs[0]["precision_cost"] / 10


def test_the_stock_trainer_leaves_learned_decay_alone(arguments):
    model = tiny_lm()
    WMTrainer(model, arguments(), train_dataset=rows("lm")).train()
    decay, weight = model.decay_rates().clone(), model.lm_head.weight.clone()
    Trainer(model, arguments(weight_decay=0.1), train_dataset=rows("lm")).train()
    assert model.decay_rates().equal(decay) and not model.lm_head.weight.equal(weight)


def test_perplexity_is_per_token_and_free_of_the_penalty(arguments):
    model = new_model("lm")
    scores = WMTrainer(model, arguments(per_device_eval_batch_size=3)).evaluate(rows("lm"))
    expected = model(**torch.utils.data.default_collate(rows("lm"))).loss.item()
    assert scores["eval_perplexity"] == pytest.approx(math.exp(expected), rel=1e-5)
    assert scores["eval_loss"] == pytest.approx(expected + 1e-12 * model.precision_cost().item(), rel=1e-5)
    assert WMTrainer(model, arguments()).predict(rows("lm")).predictions.shape == (8, 12, 50)


@pytest.mark.parametrize(
    ("kind", "trainer", "name"),
    [
        ("lm", WMTrainer, "modeling_wmgpt2.WMGPT2ForCausalLM"),
        ("classifier", TCATrainer, "modeling_tca.TCAForSequenceClassification"),
    ],
)
def test_trainers_take_remote_code_and_lora_and_report_to_callbacks(tmp_path, arguments, kind, trainer, name):
    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.update(logs)

    seen, original = {}, new_model(kind)
    original.save_pretrained(tmp_path / "saved")
    model = get_class_from_dynamic_module(name, tmp_path / "saved").from_pretrained(tmp_path / "saved")
    assert not isinstance(model, type(original))
    task, targets = ("CAUSAL_LM", ["c_attn"]) if kind == "lm" else ("SEQ_CLS", ["query", "value"])
    lora = get_peft_model(model, LoraConfig(task_type=task, target_modules=targets, fan_in_fan_out=kind == "lm"))
    trainer(lora, arguments(learning_rate=0.01, logging_steps=1), None, rows(kind), callbacks=[Logger]).train()
    ids = rows("lm")[0]["input_ids"][None]
    lora.save_pretrained(tmp_path / "adapter")
    reloaded = PeftModel.from_pretrained(type(original).from_pretrained(tmp_path / "saved"), tmp_path / "adapter")
    assert_close(reloaded.eval()(ids).logits, lora.eval()(ids).logits, atol=1e-4, rtol=1e-4)
    merged = reloaded.merge_and_unload().state_dict()
    changed = [key for key, value in merged.items() if not value.equal(original.state_dict()[key])]
    assert any(key.endswith(("raw_decay", "idf")) for key in changed)
    assert kind != "lm" or merged["transformer.memory.raw_decay"].min() > 1.1
    assert any(targets[0] in key for key in changed) and not any("LayerNorm" in key or "ln_" in key for key in changed)
    assert all(isinstance(value, float) for value in seen.values()) and ("perplexity" in seen) == (kind == "lm")


@pytest.mark.parametrize(
    ("kind", "auto"), [("lm", AutoModelForCausalLM), ("classifier", AutoModelForSequenceClassification)]
)
def test_device_map_with_offloading(tmp_path, kind, auto):
    model, ids = new_model(kind), rows("lm")[0]["input_ids"][None]
    model.save_pretrained(tmp_path)
    placed = auto.from_pretrained(
        tmp_path, device_map="auto", max_memory={"cpu": 14_000}, offload_folder=tmp_path / "disk"
    )
    assert "disk" in placed.hf_device_map.values()
    assert_close(placed(ids).logits, model(ids).logits)


def test_a_non_finite_loss_stops_training_and_saves_nothing(tmp_path, arguments):
    model = tiny_lm()
    model.transformer.ln_f.weight.data[0] = math.nan
    with pytest.raises(InputError, match="not finite"):
        WMTrainer(model, arguments(save_strategy="steps", save_steps=1), train_dataset=rows("lm")).train()
    assert not list(tmp_path.glob("*/model.safetensors"))


def test_the_classifier_fits_idf_on_training_alone_and_ends_with_its_best_model(arguments):
    train = datasets.Dataset.from_list(
        [{"input_ids": [5 + i % 2, 7, 0], "attention_mask": [1, 1, 0], "label": i % 2} for i in range(8)]
    )
    opposite = [{"input_ids": [5 + i % 2, 9], "label": 1 - i % 2} for i in range(4)]
    model = tiny_classifier(fitted=False, num_labels=2)
    trainer = TCATrainer(model, arguments(max_steps=12, learning_rate=0.01), None, train, opposite)
    trainer.train()
    assert model.bert.gate.idf[[7, 9]].tolist() == [0, 1]
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert training_record(trainer)["metrics"]["eval_loss"] == min(losses)
    scores = trainer.evaluate()
    assert scores["eval_loss"] == pytest.approx(min(losses)) and min(losses) < losses[-1]
    assert {"eval_brier", "eval_attention_entropy_layer_1", "eval_score_dispersion_layer_0"} <= set(scores)


def test_the_fixed_gate_takes_the_twins_mean_budget_over_tokens(arguments):
    twin, fixed, validation = tiny_classifier(), tiny_classifier(fitted=False, gate="fixed"), rows("classifier")
    TCATrainer(fixed, arguments(), None, validation, validation, adaptive_twin=twin)
    budgets = [torch.cat(twin(row["input_ids"][None], output_budgets=True).budgets) for row in validation]
    assert_close(fixed.bert.gate.fixed_budgets, torch.cat(budgets, 1).mean(1))


@given(lengths=st.lists(st.integers(0, 99), min_size=1, max_size=300), batch=st.integers(1, 40))
def test_batching_by_length_visits_each_row_once(lengths, batch):
    assert sorted(SimilarLengths(lengths, batch, 0)) == list(range(len(lengths)))


@pytest.mark.parametrize(("asked", "is_worth_it"), [(False, False), (True, False), (False, True)])
def test_a_cpu_fuses_on_request_or_in_a_long_run_and_never_compiles_the_whole_model(
    tmp_path, monkeypatch, asked, is_worth_it
):
    monkeypatch.setattr("cogformers.train.lm.trainer.NARROWEST_TO_COMPILE", 0)
    monkeypatch.setattr("cogformers.train.lm.trainer.WORTH_COMPILING", 2 * 2 * 8 * 2 * 16 + (not is_worth_it))
    model = tiny_lm()
    fused = []
    model.fusing = lambda: fused.append(True) or nullcontext()
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (4, 8))]
    args = TrainingArguments(tmp_path, max_steps=2, per_device_train_batch_size=2, use_cpu=True, torch_compile=asked)
    trainer = WMTrainer(model, args, train_dataset=rows)
    trainer.train()
    assert len(fused) == 2 * (asked or is_worth_it) and trainer.model_wrapped is model
