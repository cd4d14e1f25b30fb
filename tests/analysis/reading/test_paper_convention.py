"""`--convention paper`, against the steps of the paper's code written out one by one."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from support import cli, read_tsv
from transformers import AutoModelForCausalLM, AutoTokenizer

from cogformers.analysis import reading_times, surprisal
from cogformers.analysis.lm.geometry import prediction_vectors
from cogformers.analysis.lm.scorer import Scorer
from cogformers.analysis.options import ScoringOptions
from cogformers.errors import InputError

TEXT = "The value , which is not found in the class or its bases , is returned by the call to it . "
WORDS = (2 * TEXT).split()
READY = {"surprisal_column": ["a", "b"], "frequency_column": "zipf", "convention": "paper"}


@torch.no_grad()
def test_surprisal(lm_folder):
    model = AutoModelForCausalLM.from_pretrained(lm_folder, memory_noise=False)
    tokenizer = AutoTokenizer.from_pretrained(lm_folder)
    table = surprisal(model, pd.DataFrame({"word": WORDS[1:]}), tokenizer, convention="paper", unit="nats")
    ids, expected = [], []
    for word in WORDS[1:]:
        expected.append(0)
        for token in tokenizer.encode(" " + word):
            expected[-1] -= model(torch.tensor([ids[-31:]])).logits[0, -1].log_softmax(-1)[token] if ids else np.nan
            ids.append(token)
    assert len(ids) > 40
    assert_allclose(table.surprisal, expected, atol=1e-4)


def test_entropy_is_the_mean_of_the_samples_entropies(lm_folder, monkeypatch):
    """Half of the samples are sure of one token, and half of another."""
    logits = 50 * torch.eye(400)[:2]
    monkeypatch.setattr(Scorer, "_logits", lambda _, states: logits.repeat_interleave(len(states) // 2, 0))
    for convention, bits in (("ours", 1), ("paper", 0)):
        table = surprisal(lm_folder, ["It is"], samples=2, entropy=True, convention=convention, precision="fp32")
        assert table.next_entropy.tolist() == pytest.approx([bits, bits], abs=1e-5)


def test_the_window_is_511_and_geometry_has_no_start_token(lm_folder):
    model = AutoModelForCausalLM.from_pretrained(lm_folder, memory_noise=False)
    tokenizer = AutoTokenizer.from_pretrained(lm_folder)
    options = ScoringOptions.parse({"convention": "paper"})
    expected = model(torch.tensor([tokenizer.encode("The value")])).logits[:, -1].log_softmax(-1).detach()
    assert_allclose(prediction_vectors(Scorer(model, tokenizer, options), ["The value"]), expected, atol=1e-4)
    model.config.n_positions = model.config.training_context = 512
    assert Scorer(model, tokenizer, options).sliding.window == 511


def test_a_users_own_option_holds_beside_the_convention(lm_folder, tmp_path):
    (tmp_path / "a.txt").write_text("It fell.")
    for flags, first_is_scored in (([], False), (["--start-token"], True)):
        options = "--convention", "paper", "--samples", 2, "--output", tmp_path / "out.tsv", *flags
        cli("surprisal", lm_folder, tmp_path / "a.txt", *options)
        assert read_tsv(tmp_path / "out.tsv").surprisal.notna().tolist() == [first_is_scored, True]


@pytest.fixture
def trials():
    random = np.random.default_rng(0)
    sentence = ["The", "dog", "didn't", "see", "a", "well-fed", "café", "cat", "run", "off", "at", "dawn."]
    words = pd.DataFrame({"text_id": np.arange(240) // 48, "position": np.arange(240) % 48 + 1, "word": sentence * 20})
    words = words.assign(sentence=np.arange(240) // 12, zipf=random.normal(4, 1, 240))
    words = words.assign(a=random.gamma(4, 3, 240), b=random.gamma(4, 3, 240))
    rows = pd.concat([words.assign(participant=who) for who in range(4)], ignore_index=True)
    rows["ffd"] = random.choice([np.nan, 99, 100, 2000, 2001, *[250] * 20], len(rows))
    rows["time"] = random.choice([99, 100, 3000, 3001, *range(300, 330)], len(rows))
    rows["right"] = random.choice(["no", *["yes"] * 12], len(rows))
    return rows.sample(frac=1, random_state=0, ignore_index=True)


@pytest.mark.parametrize("task", ["self-paced", "eye tracking", "maze"])
def test_exclusions_and_lags(trials, task):
    table = trials if task == "eye tracking" else trials.drop(columns="ffd")
    fit = reading_times([], table, **READY, maze_correct_column="right" if task == "maze" else None)

    expected = {}
    for _, sentence in trials.sort_values("position").groupby(["participant", "sentence"]):
        left = []
        for row in sentence.itertuples():
            if row.word in ("didn't", "well-fed", "dawn."):
                continue
            if task == "eye tracking" and not 100 <= row.ffd <= 2000:
                continue
            if task == "maze" and (row.right == "no" or not 100 <= row.time <= 3000):
                continue
            left.append(row)
            if len(left) >= 3 and max(row.a, row.b) <= 25:
                expected[row.Index] = [row.a, left[-2].a, left[-3].a]
    included = fit.predictors[fit.predictors.included_time]
    assert included.index.tolist() == sorted(expected) and fit.results.rows.tolist() == [len(expected)] * 2
    assert_allclose(included[[f"surprisal_a_lag{lag}" for lag in range(3)]], [expected[i] for i in included.index])
    assert fit.exclusions.rows.sum() == len(trials) - len(expected)


def test_what_the_convention_cannot_read_is_refused(trials):
    with pytest.raises(InputError, match="neither yes nor no"):
        reading_times([], trials, **READY, maze_correct_column="sentence")
    with pytest.raises(InputError, match="need `convention='paper'`"):
        reading_times([], trials, surprisal_column="a", first_fixation_column="ffd")
    with pytest.raises(InputError, match="one row for each participant and word"):
        reading_times([], pd.concat([trials, trials]), **READY)
