"""`train lm` and studies with other families and other memories."""

import numpy as np
import pandas as pd
import pytest
import yaml
from support import LM_OPTIONS, prose, random_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from cogformers.analysis import reading_times
from cogformers.errors import InputError
from cogformers.train import run_study, train_lm


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(prose(6000))
    return tmp_path / "text.txt"


@pytest.fixture
def neox(tmp_path, lm_folder):
    random_model("gpt_neox").save_pretrained(tmp_path / "neox")
    AutoTokenizer.from_pretrained(lm_folder).save_pretrained(tmp_path / "neox")
    return tmp_path / "neox"


def test_another_family_starts_unharmed_and_the_penalty_raises_its_decay(tmp_path, text, neox):
    metrics = train_lm(text, tmp_path / "a", from_model=neox, max_steps=8, penalty=0.01)
    assert metrics["eval_perplexity"] == pytest.approx(metrics["eval_start_perplexity"], rel=0.1)
    assert metrics["eval_decay_min"] > 4 / 64
    train_lm(text, tmp_path / "b", from_model=tmp_path / "a", max_steps=1, decay_learning_rate=0)
    first, second = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in "ab")
    assert second.decay_rates().equal(first.decay_rates())
    assert second.memory.value_variance.equal(first.memory.value_variance)


def test_settings_after_the_name_choose_the_memory(tmp_path, text, neox, lm_folder):
    for index, source in enumerate((neox, lm_folder)):
        metrics = train_lm(
            text, tmp_path / str(index), from_model=f"{source},memory=fading,half_life=5,window=16", max_steps=2
        )
        config = AutoModelForCausalLM.from_pretrained(tmp_path / str(index)).config
        assert (config.memory, config.half_life, config.keep_first, config.training_context) == ("fading", 5, True, 16)
        assert not config.memory_noise and "eval_decay_mean" not in metrics


@pytest.mark.parametrize("memory", ["fading,half_life=4,noise=true", "alibi", "fleeting"])
def test_a_new_model_learns_under_each_memory(tmp_path, memory):
    (tmp_path / "text.txt").write_text(prose())
    metrics = train_lm(tmp_path / "text.txt", tmp_path / "run", memory=memory, **LM_OPTIONS | {"max_steps": 60})
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "run").config
    assert (config.memory, config.keep_first) == (memory.split(",")[0], False)
    assert metrics["eval_perplexity"] < 0.9 * metrics["eval_unigram_perplexity"]


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (",temperature=2", {}, "temperature does not apply to training"),
        (",memory=alibi", {"memory": "fading"}, "`memory` does not apply"),
        (",memory=alibi", {"penalty": 0.1}, "no precision to penalise"),
        ("", {"memory": "alibi,window=8"}, "window does not apply"),
        ("", {"memory": "alibi", "noise": True}, "draws none"),
        ("", {"config": {"memory": "fading"}}, "Use `memory`"),
        ("", {"config": {"n_layer": 1}}, "no field 'n_layer'"),
    ],
)
def test_what_does_not_apply_is_refused(tmp_path, text, neox, settings, options, message):
    with pytest.raises(InputError, match=message):
        train_lm(text, tmp_path / "run", from_model=f"{neox}{settings}", **options)


def test_a_parameter_alone_means_the_noisy_memory(tmp_path, text, neox):
    metrics = train_lm(text, tmp_path / "run", from_model=f"{neox},decay=0.5", decay_learning_rate=0, max_steps=1)
    assert metrics["eval_decay_mean"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"penalties": [0], "settings": {"memory": "alibi"}}, "cannot hold memory"),
        ({"penalties": [0], "settings": {"from": "neox,memory=fading"}}, "the start's fading memory"),
        ({"conditions": ["memory=alibi,penalty=0.01"]}, "no precision to penalise"),
        ({"penalties": [0], "conditions": ["curve=power"], "settings": {"from": "gpt2"}}, "the paper's noise"),
    ],
)
def test_a_study_whose_conditions_are_not_what_they_say_is_refused(tmp_path, text, neox, study, message):
    random_model("gpt2").save_pretrained(tmp_path / "gpt2")
    AutoTokenizer.from_pretrained(neox).save_pretrained(tmp_path / "gpt2")
    (tmp_path / "study.yaml").write_text(yaml.safe_dump({"task": "lm", "datasets": {"a": {"data": text.name}}} | study))
    with pytest.raises(InputError, match=message):
        run_study(tmp_path / "study.yaml", tmp_path / "out")


def test_a_study_contrasts_named_conditions_and_locks_them(tmp_path, text, neox):
    rows = pd.DataFrame({"text_id": np.arange(120) // 40, "word": prose().split()[:120]})
    rows.assign(time=np.random.default_rng(0).normal(300, 30, 120)).to_csv(tmp_path / "reading.csv", index=False)
    study = {
        "task": "lm",
        "datasets": {"a": {"data": "text.txt"}},
        "conditions": {"alibi": {"memory": "alibi"}, "warm fading": "memory=fading,half_life=4,temperature=2"},
        "settings": {"from": "neox", "max_steps": 2},
        "reading_times": {"r": {"data": "reading.csv"}},
        "seeds": [0, 1],
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    results = run_study(tmp_path / "study.yaml", tmp_path / "out", keep_weights=True, workers=1)
    assert set(results.runs.status) == {"done"}
    assert set(zip(results.contrasts.treatment, results.contrasts.control, strict=True)) == {
        ("alibi", "no-noise"),
        ("warm fading", "no-noise"),
    }
    saved = tmp_path / "out" / "runs" / "a" / "warm%20fading" / "seed-1"
    expected = reading_times(f"{saved},temperature=2", tmp_path / "reading.csv").results.delta_ll[0]
    assert results.runs.delta_ll_r.iloc[-1] == pytest.approx(expected, abs=1e-5)
    assert AutoModelForCausalLM.from_pretrained(saved).config.half_life == 4

    study["conditions"]["alibi"]["slope"] = 2
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    with pytest.raises(InputError, match=r"alibi\.slope was None and is now 2"):
        run_study(tmp_path / "study.yaml", tmp_path / "out")
