import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import yaml
from loopback_hub import LoopbackHub
from support import CLASSIFIER_OPTIONS, COMMAND, LM_OPTIONS, TESTS, flags, prose, python, random_model, reviews, tiny_lm
from transformers import AutoModelForCausalLM

from cogformers import TCAConfig
from cogformers.common.loading import load_model
from cogformers.errors import InputError
from cogformers.train.publish.background import BackgroundPush
from cogformers.train.publish.card import model_card
from cogformers.train.tokenization import train_lm_tokenizer

pytestmark = pytest.mark.xdist_group("hub")
RUN = """
import json, sys
from cogformers.cli.app import run
from cogformers.errors import InputError
for command in json.loads(sys.argv[1]):
    try:
        run(command)
        print("done")
    except InputError as error:
        print(error)
"""


def commands(hub, folder, *lines):
    """What each command says, run against the loopback Hub in one process."""
    return python("-c", RUN, json.dumps(lines, default=str), env=hub.environment, cwd=folder).stdout.splitlines()


@pytest.fixture(scope="module")
def hub(tmp_path_factory, encoder_folder):
    """A Hub to which both models were pushed while they trained."""
    root = tmp_path_factory.mktemp("hub")
    with LoopbackHub(root / "home") as server:
        (root / "secret-corpus.txt").write_text(prose())
        reviews(40).to_csv(root / "secret.csv")
        lm = ["lm", "--data", root / "secret-corpus.txt", *flags(LM_OPTIONS), "--push-to-hub", "me/lm"]
        classifier = [
            "classifier",
            "--data",
            root / "secret.csv",
            *flags(CLASSIFIER_OPTIONS),
            "--push-to-hub",
            "me/tca",
        ]
        runs = ["train", *lm, "--output", root / "lm"], ["train", *classifier, "--public", "--output", root / "tca"]
        random_model("llama").save_pretrained(root / "llama")
        train_lm_tokenizer([prose()], [], 400, min_rows=1).save_pretrained(root / "llama")
        wrapped = ["train", "lm", "--from", root / "llama", "--data", root / "secret-corpus.txt", "--penalty", "0.01"]
        wrapped += ["--max-steps", "3", "--push-to-hub", "me/llama", "--output", root / "wrapped"]
        on_encoder = [
            "train",
            "classifier",
            "--from",
            encoder_folder,
            "--data",
            root / "secret.csv",
            "--max-steps",
            "3",
        ]
        on_encoder += ["--push-to-hub", "me/encoder", "--output", root / "encoder"]
        assert commands(server, root, *runs, wrapped, on_encoder) == ["done"] * 4
        for name in ("me/lm", "me/tca"):
            server.commits[f"{name}-early"] = server.commits[name][:2]
        server.root = root
        yield server
        server.shutdown()


def test_pushes_are_private_and_hold_nothing_of_the_machine(hub):
    assert hub.private["me/lm"] and not hub.private["me/tca"]
    for name in ("me/lm", "me/tca", "me/llama"):
        assert len(hub.commits[name]) > 2
        for files in hub.commits[name][1:]:
            assert not {"training_args.bin", "trainer_state.json", "run.json", "all_results.json"} & set(files)
            assert not any(str(hub.root).encode() in content or b"secret" in content for content in files.values())
    assert all(part in hub.files("me/lm")["README.md"].decode() for part in ("eval_perplexity", "Futrell", '"me/lm"'))
    assert not any(
        name.startswith(".trained") or str(hub.root.parent).encode() in content
        for name, content in hub.files("me/encoder").items()
    )
    assert "eval_accuracy" in hub.files("me/tca")["README.md"].decode()


@pytest.mark.parametrize("oldest", [False, True])
def test_a_colleague_without_cogformers_can_use_every_push(hub, tmp_path, oldest):
    environment = hub.environment | {"HF_HOME": str(tmp_path / "home")}
    if oldest:
        if "OLDEST_TRANSFORMERS" not in os.environ:
            pytest.skip("needs OLDEST_TRANSFORMERS, a folder with transformers 5.17")
        environment["PYTHONPATH"] = os.environ["OLDEST_TRANSFORMERS"]
    names = "me/lm", "me/lm-early", "me/tca", "me/tca-early", "me/llama", "me/encoder"
    version = python(TESTS / "scripts" / "colleague.py", *names, env=environment, cwd=tmp_path).stdout.split()[-1]
    assert version.startswith("5.17." if oldest else "5.")


def test_a_failed_push_says_what_to_do_and_can_be_repeated(hub, tmp_path):
    folder = Path(shutil.copytree(hub.root / "lm", tmp_path / "model"))
    (folder / "notes.py").write_text("private = 1")
    (folder / "README.md").write_text("My own card")
    hub.failures = {"me/a": 403, "me/b": 429, "me/c": 500, "me/d": "drop"}
    pushes = [["push", folder, name] for name in hub.failures]
    messages = commands(hub, tmp_path, *pushes)
    for message, remedy in zip(messages, ("403. Use a token", "429. Wait", "500. Check", "connection"), strict=True):
        assert remedy in message and "The model is safe" in message
    assert "'refused'" in messages[0]
    hub.failures = {}
    assert commands(hub, tmp_path, *pushes) == ["done"] * 4
    assert hub.files("me/d") == hub.files("me/lm") | {"README.md": b"My own card"}


def test_a_push_checks_first_and_loses_nothing(hub, tmp_path):
    good = hub.root / "lm"
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        path = Path(shutil.copytree(good, tmp_path / name)) / name
        path.write_bytes(path.read_bytes()[:-20])
    card = hub.files("me/lm")["README.md"]
    hub.commits |= {"me/edited": [{"README.md": card.replace(b"## Use", b"## Mine")}], "me/as-written": [{}]}
    hub.commits["me/as-written"].append({"README.md": card})
    hub.commits["me/theirs"], hub.private["me/edited"] = [{}], False
    hub.read_only.add("me/theirs")
    lines = [["push", name, "me/damaged"] for name in ("model.safetensors", "config.json", "tokenizer.json")]
    lines += [["push", good, name] for name in ("me/theirs", "me/edited", "me/as-written")]
    lm = "train", "lm", "--data", hub.root / "secret-corpus.txt", *flags(LM_OPTIONS), "--push-to-hub", "me/branch"
    lines += [[*lm, "--output", "a", "--set", "hub_strategy=all_checkpoints"]]
    lines += [[*lm, "--output", "b", "--set", "hub_revision=new", "--set", "hub_strategy=end"]]
    result = python("-c", RUN, json.dumps(lines, default=str), env=hub.environment, cwd=tmp_path)
    expected = "is damaged", "not valid JSON", "not valid JSON", "403. Use a token", "done", "done", "or end", "done"
    for said, part in zip(result.stdout.splitlines(), expected, strict=True):
        assert part in said
    assert "me/damaged" not in hub.commits and hub.commits["me/theirs"] == [{}]
    assert b"## Mine" in hub.files("me/edited")["README.md"] and "model.safetensors" in hub.files("me/edited")
    assert b"me/as-written" in hub.files("me/as-written")["README.md"]
    assert "me/edited already exists and is public" in result.stderr and ("me/branch", "new") in hub.branches


def test_a_slow_push_holds_up_nothing_and_the_newest_checkpoint_follows(tmp_path):
    started, release, pushed = threading.Event(), threading.Event(), []

    def upload(folder):
        started.set()
        assert release.wait(60)
        pushed.append((folder / "step").read_text())

    background = BackgroundPush()
    for step in "123":
        (tmp_path / "checkpoint").mkdir()
        (tmp_path / "checkpoint" / "step").write_text(step)
        background.start(tmp_path / "checkpoint", upload)
        shutil.rmtree(tmp_path / "checkpoint")
        assert started.wait(60)
    release.set()
    background.finish()
    assert pushed == ["1", "3"]


def test_the_models_own_pushes_are_private_too(hub, tmp_path):
    load = "import sys, cogformers; model = cogformers.WMGPT2Model.from_pretrained(sys.argv[1]); "
    push = "model.push_to_hub('me/own'); model.save_pretrained('saved', push_to_hub=True, repo_id='me/saved')"
    python("-c", load + push, hub.root / "lm", env=hub.environment, cwd=tmp_path)
    assert all(hub.private[name] and "modeling_wmgpt2.py" in hub.files(name) for name in ("me/own", "me/saved"))


def test_a_missing_token_is_caught_before_training(hub, tmp_path):
    environment = {name: value for name, value in hub.environment.items() if name != "HF_TOKEN"}
    command = (
        "train",
        "lm",
        "--data",
        hub.root / "secret-corpus.txt",
        "--output",
        tmp_path / "run",
        "--push-to-hub",
        "me/x",
    )
    result = python(COMMAND, *command, env=environment, check=False)
    assert result.returncode == 1 and "Step" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("Error: Pushing to me/x needs a Hub token")


def test_other_peoples_code_runs_only_when_trusted(tmp_path):
    tiny_lm().save_pretrained(tmp_path)
    for file in tmp_path.glob("*.py"):
        file.write_text("raise SystemExit('their code ran')")
    assert load_model(AutoModelForCausalLM, tmp_path).config.n_embd == 16
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"wmgpt2"', '"theirs"'))
    with pytest.raises(InputError, match="`trust_remote_code"):
        load_model(AutoModelForCausalLM, tmp_path)


def test_labels_stay_text_in_a_card():
    config = TCAConfig(id2label={0: "<script>x</script>", 1: "a|b\n---\n[x](y)"}).to_dict()
    card = model_card(config, {"base_model": "a: b\nlicense: mit"}, 'x") or print("')
    assert "<script>" not in card and "[x]" not in card and 'print(""' not in card
    assert yaml.safe_load(card.split("\n---\n")[0])["base_model"] == "a: b\nlicense: mit"
