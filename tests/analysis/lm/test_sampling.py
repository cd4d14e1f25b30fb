"""Averaging over the noise: no bias, an honest error, and no more samples than are needed."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM, AutoTokenizer

from cogformers.analysis import surprisal
from cogformers.analysis.lm.reduction import Tally
from cogformers.analysis.lm.sampling import Sampling

TEXTS = ["The value is returned.", "Hello", "If a name is not found in the class, an error is raised.", "It fell."]


def with_precision(folder, precision):
    model = AutoModelForCausalLM.from_pretrained(folder, base_precision=precision, precision_floor=precision)
    model.transformer.ln_f.weight.data *= 4  # sharper predictions, which the noise moves more
    return model, AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def loud(lm_folder):
    return with_precision(lm_folder, 0.1)


@pytest.fixture(scope="module")
def quiet(lm_folder):
    return with_precision(lm_folder, 1000)


@pytest.fixture
def counts(monkeypatch):
    """How many samples each prediction of each window got."""
    found = []
    predictions = Tally.predictions
    monkeypatch.setattr(Tally, "predictions", lambda self: found.append(self.counts.sum(0)) or predictions(self))
    return found


def nats(pair, texts, **options):
    return surprisal(pair[0], texts, pair[1], unit="nats", precision="fp32", **options)


@pytest.mark.parametrize("samples", [None, 5])
def test_values_depend_on_the_seed_and_the_text_alone(loud, samples):
    state = torch.get_rng_state()
    together = nats(loud, TEXTS, samples=samples)
    alone = nats(loud, TEXTS[2:3], samples=samples, batch_size=1, entropy=True)
    assert together.surprisal[together.text_id == 3].tolist() == alone.surprisal.tolist()
    assert nats(loud, TEXTS[2:3], samples=samples, seed=1).surprisal.tolist() != alone.surprisal.tolist()
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("samples", [None, 21, 250])
def test_standard_errors_agree_with_the_spread_over_seeds(loud, samples):
    tables = [nats(loud, TEXTS[2:3], samples=samples, seed=seed) for seed in range(40)]
    spread = np.var([table.surprisal for table in tables], 0, ddof=1)
    error = np.mean([table.surprisal_se**2 for table in tables], 0)
    assert np.sqrt(error / spread).mean() == pytest.approx(1, abs=0.12)


@torch.no_grad()
def test_probabilities_are_averaged_and_not_surprisals(loud):
    model, tokenizer = loud
    ids = torch.tensor([0, *tokenizer.encode(TEXTS[0])])
    p = model(ids.expand(4000, -1)[:, :-1]).logits.softmax(-1)[:, range(len(ids) - 1), ids[1:]]
    ours = nats(loud, TEXTS[:1], samples=4000, level="token").surprisal.sum()
    assert ours == pytest.approx(-p.mean(0).log().sum().item(), abs=0.1)
    assert ours < -p.log().mean(0).sum().item() - 0.3

    by_default = [np.exp(-nats(loud, TEXTS[:1], level="token", seed=seed).surprisal) for seed in range(40)]
    error = p.std(0).numpy() * (1 / 4000 + 2 / (40 * 100)) ** 0.5
    assert (abs(np.mean(by_default, 0) - p.mean(0).numpy()) < 4 * error).all()


def test_stopping_is_unbiased_where_a_rare_event_matters():
    pairs = 1 + 20 * (np.random.default_rng(0).random((5, 2, 5, 20_000)) < 0.05)  # [rounds, streams, groups, trials]
    first = pairs[0]
    rounds = Sampling(100, target_error=0.01).rounds((first / first.mean(1, keepdims=True)).var(1, ddof=1))

    def estimate(rounds):
        return (np.take_along_axis(pairs.mean(2).cumsum(0), rounds[None] - 1, 0)[0] / rounds).mean()

    assert estimate(rounds) == pytest.approx(2, abs=0.03)
    assert estimate(rounds[::-1]) < 1.5  # had each stream decided for itself


@pytest.mark.parametrize("samples", [1, 2, 3, 4, 7, 230])
def test_a_given_number_of_samples_is_taken_exactly(quiet, counts, samples):
    table = nats(quiet, TEXTS[2:3], samples=samples, window=8)
    assert set(np.concatenate(counts)) == {samples} == set(table.surprisal_samples)
    assert table.surprisal_se.notna().all() == (samples > 1)


def test_by_default_only_uncertain_predictions_get_more_samples(quiet, loud, counts):
    nats(quiet, TEXTS[2:3])
    nats(loud, TEXTS[2:3])
    nats(quiet, TEXTS[:1], convention="paper")
    few, mixed, *papers = counts
    assert set(few) == {20} and mixed.min() < 50 and mixed.max() == 100
    assert set(np.concatenate(papers)) == {100}


def test_under_mild_noise_pairs_are_far_more_exact_than_single_samples(quiet):
    def variance(samples):
        return np.var([nats(quiet, TEXTS[:1], samples=samples, seed=seed).surprisal for seed in range(8)], 0).mean()

    assert 4 * variance(4) < 3 * variance(3) / 100


def test_the_likeliest_words_have_the_probabilities_that_surprisal_uses(loud):
    table = nats(loud, TEXTS[2:3], level="token", next_words=100)
    probabilities = table.filter(like="next_probability").to_numpy()[:-1]
    of_targets = np.exp(-table.surprisal.to_numpy()[1:])
    is_listed = of_targets > probabilities.min(1)
    assert is_listed.sum() > 3
    assert_allclose(abs(probabilities / of_targets[:, None] - 1).min(1)[is_listed], 0, atol=1e-4)


@pytest.mark.parametrize("memory_noise", [False, True])
def test_each_sample_gets_its_own_draw_of_a_hooks_noise(lm_folder, memory_noise):
    model = AutoModelForCausalLM.from_pretrained(lm_folder, memory_noise=memory_noise, base_precision=1e9)
    model.transformer.wte.register_forward_hook(lambda module, inputs, x: x + 0.05 * torch.randn_like(x))
    tables = [nats((model, AutoTokenizer.from_pretrained(lm_folder)), TEXTS[:1], seed=seed) for seed in range(10)]
    spread = np.var([table.surprisal for table in tables], 0, ddof=1).mean()
    assert np.mean([table.surprisal_se**2 for table in tables]) == pytest.approx(spread, rel=0.6)
