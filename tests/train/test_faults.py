import os
import resource
import signal
import subprocess
from functools import partial

import pytest
from support import (
    CLASSIFIER_OPTIONS,
    COMMAND,
    LM_OPTIONS,
    TESTS,
    assert_same_weights,
    flags,
    prose,
    python,
    reviews,
    write_study,
)

from cogformers.errors import InputError
from cogformers.train import train_lm
from cogformers.train.run_folder import RunFolder

KILLER = TESTS / "scripts" / "kill_at_random.py"
KILLS = int(os.environ.get("KILLS", 4))


@pytest.mark.parametrize("kind", ["lm", "classifier"])
def test_killed_training_ends_with_the_weights_of_an_undisturbed_run(tmp_path, kind):
    (tmp_path / "lm").write_text(prose(3000))
    reviews(110).to_csv(tmp_path / "classifier", sep="\t")
    options = (LM_OPTIONS if kind == "lm" else CLASSIFIER_OPTIONS) | {
        "max_steps": 24,
        "arguments": {"save_steps": 2, "save_total_limit": 2},
    }
    python(KILLER, KILLS, 0.1, "train", kind, "--data", kind, *flags(options), cwd=tmp_path)
    for folder in [tmp_path / "killed-0", *tmp_path.glob("killed-*")]:
        assert_same_weights(folder, tmp_path / "undisturbed")


def test_a_killed_study_ends_with_the_results_of_an_undisturbed_one(tmp_path):
    python(KILLER, KILLS // 2, 0.5, "study", write_study(tmp_path, seeds=[0, 1, 2]), "--workers", 1, cwd=tmp_path)
    for folder in [tmp_path / "killed-0", *tmp_path.glob("killed-*")]:
        assert (folder / "runs.tsv").read_text() == (tmp_path / "undisturbed" / "runs.tsv").read_text()


@pytest.mark.parametrize("room", [10_000, 200_000])  # too little for the weights, and too little for the optimiser
def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch, room):
    (text := tmp_path / "text.txt").write_text(prose())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(self, checkpoint):
        if checkpoint.name == "checkpoint-4":
            monkeypatch.setattr(
                "transformers.trainer.rotate_checkpoints",
                lambda **_: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1])),
            )

    monkeypatch.setattr("cogformers.train.trainer.CogformersTrainer._save_extras", fill_the_disk)
    try:
        with pytest.raises(OSError, match=r"disk is full|too large"):
            train_lm(text, tmp_path / "run", **LM_OPTIONS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        monkeypatch.undo()
    assert RunFolder(tmp_path / "run").last_checkpoint().name == "checkpoint-4"
    for name in ("run", "undisturbed"):
        train_lm(text, tmp_path / name, **LM_OPTIONS)
    assert_same_weights(tmp_path / "run", tmp_path / "undisturbed")


def test_a_second_command_is_turned_away_from_a_folder_in_use(tmp_path):
    (text := tmp_path / "text.txt").write_text(prose())
    with RunFolder(tmp_path / "run").claimed({}), pytest.raises(InputError, match="Another command"):
        train_lm(text, tmp_path / "run", **LM_OPTIONS)


def test_ctrl_c_prints_no_traceback(tmp_path):
    (tmp_path / "text.txt").write_text(prose())
    command = [
        COMMAND,
        "train",
        "lm",
        "--data",
        "text.txt",
        "--output",
        "run",
        *flags(LM_OPTIONS | {"max_steps": 9000}),
    ]
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore Ctrl-C.
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as process:
        next(line for line in process.stderr if line.startswith("Step"))
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().strip() == "Interrupted." and process.wait() == 130


def test_a_closed_pipe_prints_no_error(tmp_path, classifier_folder):
    reviews(5000).to_csv(tmp_path / "a.csv")
    with subprocess.Popen(
        [COMMAND, "predict", classifier_folder, tmp_path / "a.csv"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert process.stdout.readline().endswith(b"label\tscore\n")
        process.stdout.close()
        assert [line.split()[0] for line in process.stderr] == [b"Reading"]


def test_a_run_stopped_after_its_last_checkpoint_takes_no_further_step_and_keeps_asked_for_checkpoints(tmp_path):
    (text := tmp_path / "text.txt").write_text(prose())
    for name in ("run", "undisturbed"):
        train_lm(text, tmp_path / name, **LM_OPTIONS, arguments={"save_steps": 2, "lr_scheduler_type": "constant"})
    (tmp_path / "run" / "all_results.json").unlink()
    for name in ("run", "undisturbed"):
        train_lm(text, tmp_path / name, **LM_OPTIONS, arguments={"lr_scheduler_type": "constant"})
    assert_same_weights(tmp_path / "run", tmp_path / "undisturbed")
    assert len(list(tmp_path.glob("*/checkpoint-*"))) == 6
