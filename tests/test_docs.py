"""The docs' examples. `python` and `bash` blocks run, on tiny stand-ins. In `sh` blocks, commands are only parsed."""

import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from support import GPT2, MINILM, TESTS, cli, prose, reviews
from transformers import AutoTokenizer, BertConfig, BertModel, GPT2Config, GPT2LMHeadModel

from cogformers.cli.app import build_parser

ROOT = TESTS.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())
    lines = ([name for word in words for name in without_braces(word)] for words in lines)
    return [words[words.index("cogformers") + 1 :] for words in lines if "cogformers" in words]


def without_braces(word):
    found = re.fullmatch(r"(.*)\{(.*)\}(.*)", word)
    return [f"{found[1]}{value}{found[3]}" for value in found[2].split(",")] if found else [word]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def workplace(tmp_path, monkeypatch, lm_folder, classifier_folder):
    """A folder with the files that the docs name. Hub names are folders here, which transformers prefers."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(lm_folder, "OWNER/wmgpt2"), shutil.copytree(classifier_folder, "OWNER/classifier")
    GPT2LMHeadModel(GPT2Config(vocab_size=400, n_positions=128, n_embd=16, n_layer=1, n_head=2)).save_pretrained(GPT2)
    BertModel(BertConfig(vocab_size=400, hidden_size=12, num_hidden_layers=1, intermediate_size=8)).save_pretrained(
        MINILM
    )
    for folder, source in ((GPT2, lm_folder), (MINILM, classifier_folder)):
        AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus" / "a.txt").write_text(prose(6000))
    (tmp_path / "sentences.txt").write_text("The value is returned.\nIt fell.\n")
    for name in ("reviews.csv", "held-out.csv", "new.csv", "prompts.csv"):
        reviews(30).to_csv(name, index=False)
    items = {"item": [1, 1, 2, 2], "condition": ["ambiguous", "plain"] * 2}
    pd.DataFrame(items | {"sentence": ["It *is*.", "One *is*.", "A *name*.", "The *name*."]}).to_csv("items.csv")
    pd.DataFrame({"sentence_good": ["It is."], "sentence_bad": ["It are."]}).to_csv("pairs.csv")
    words = pd.DataFrame(
        {"text_id": np.arange(120) // 40, "position": np.arange(120) % 40 + 1, "word": prose().split()[:120]}
    )
    trials = pd.concat([words.assign(participant=who) for who in "abc"])
    for name, table in (("reading.tsv", words), ("trials.tsv", trials)):
        table.assign(time=np.random.default_rng(0).normal(300, 30, len(table))).to_csv(name, sep="\t", index=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, workplace, tmp_path):
    text, names = page.read_text(encoding="utf-8"), {}
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists() and (not anchor or anchor in anchors(linked))
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, names)
        elif language == "yaml":
            (tmp_path / "study.yaml").write_text(re.sub(r"seeds: .*", "seeds: [0]", block))
        for words in commands(block) if language in ("bash", "sh") else ():
            assert build_parser().parse_args(words).run
            if language == "bash":
                cli(*words, *["--max-steps", 1] * (words[0] == "train"))


def test_the_demo_learns_something_offline(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("The demo used the network."))
    cli("demo", "--output", tmp_path)
    shown = capsys.readouterr().out
    assert (
        float(re.search(r"perplexity is (\d+)", shown)[1]) < 200 and int(re.search(r"accuracy: (\d+)%", shown)[1]) > 60
    )
    assert "Calibration" in (tmp_path / "report" / "report.html").read_text(encoding="utf-8")
