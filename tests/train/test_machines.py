"""Devices, precision, revisions, several processes, and the script that sets up an environment."""

import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from support import GPT2, LM_OPTIONS, TESTS, prose, tiny_lm, torchrun, write_study
from transformers import AutoModelForCausalLM, TrainingArguments

from cogformers.errors import InputError
from cogformers.train import WMTrainer, run_study, train_lm
from cogformers.train.lm.options import LMOptions
from cogformers.train.lm.recipe import resolve


@pytest.mark.parametrize(("dtype", "bf16"), [("float32", False), ("bfloat16", True)])
def test_training_takes_a_device_and_a_dtype(tmp_path, dtype, bf16):
    (text := tmp_path / "a.txt").write_text(prose(3000))
    train_lm(text, tmp_path / "run", device="cpu", dtype=dtype, **LM_OPTIONS | {"max_steps": 1})
    assert json.loads((tmp_path / "run" / "training_record.json").read_text())["settings"]["bf16"] is bf16
    with pytest.raises(InputError, match="no device 'cuda:99'"):
        train_lm(text, tmp_path / "other", device="cuda:99")


def test_training_starts_from_the_revision(tmp_path):
    (text := tmp_path / "a.txt").write_text(prose(3000))
    with pytest.raises(InputError, match="Cannot load"):
        train_lm(text, tmp_path / "run", from_model=GPT2, revision="no-such-branch")


def test_deepspeed_and_fsdp_1_get_adamws_rate(monkeypatch):
    for version, rate in ((1, 3e-3), (2, 1.2e-2)):
        arguments = {"fsdp": True, "fsdp_config": {"version": version}}
        assert resolve(LMOptions(preset="tiny", arguments=arguments)).schedule.learning_rate == rate
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    assert resolve(LMOptions(preset="tiny")).schedule.learning_rate == 3e-3


def test_other_processes_outwait_the_timeout_for_the_first(tmp_path):
    assert torchrun(TESTS / "scripts" / "slow_main.py", cwd=tmp_path).stdout.count("waited-5") == 2


def test_a_node_of_a_study_waits_for_the_others(tmp_path, monkeypatch):
    place = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "RANK": "1", "LOCAL_RANK": "0"}
    for name, value in place.items():
        monkeypatch.setenv(name, value)
    events = []
    monkeypatch.setattr("cogformers.train.study.runner._do", lambda *_: events.append("work"))
    monkeypatch.setattr("cogformers.train.study.runner.wait_for_other_nodes", lambda: events.append("wait"))
    assert run_study(write_study(tmp_path), tmp_path / "out") is None
    assert events == ["work", "wait"]


def test_a_model_is_saved_under_a_sharded_state_dict(tmp_path, monkeypatch):
    trainer = WMTrainer(tiny_lm(), TrainingArguments(tmp_path, use_cpu=True))
    trainer.is_fsdp_enabled = True
    plugin = SimpleNamespace(state_dict_type="StateDictType.SHARDED_STATE_DICT")
    monkeypatch.setattr(trainer.accelerator.state, "fsdp_plugin", plugin, raising=False)
    trainer.save_model()
    assert AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight.equal(trainer.model.lm_head.weight)


OLD_PYTHON = "exit 1"
RECENT_PYTHON = """
case "$*" in
  *"-m venv"*) rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python" ;;
  *"import sys, torch"*) exit 1 ;;
  *"pip install"*) echo "installed" ;;
esac
"""


@pytest.mark.parametrize(("driver", "expected"), [("580.65", "installed"), ("550.54", "needs NVIDIA driver 580")])
def test_run_replaces_an_old_environment_and_minds_the_driver(tmp_path, driver, expected):
    programs = {".venv/bin/python": OLD_PYTHON, "bin/python3": OLD_PYTHON, "bin/python3.14": RECENT_PYTHON}
    for name, body in (programs | {"bin/nvidia-smi": f"echo {driver}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("run", "pyproject.toml"):
        shutil.copy(TESTS.parent / name, tmp_path)
    environment = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    result = subprocess.run([tmp_path / "run", "true"], env=environment, capture_output=True, text=True)
    assert expected in result.stdout + result.stderr
    assert (result.returncode == 0) == (expected == "installed")
