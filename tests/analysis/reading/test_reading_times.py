import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from support import cli, prose, read_tsv

from cogformers.analysis import reading_times, surprisal
from cogformers.analysis.reading.regression import Regression, clustered_mean
from cogformers.errors import InputError

READY = {"surprisal_column": "bits", "frequency_column": "zipf"}


def simulate(seed, effect, participants=8, texts=6, length=30):
    """Words with effects of their own, read by participants with speeds of their own."""
    random = np.random.default_rng(seed)
    words = pd.DataFrame({"text_id": np.repeat(range(texts), length), "position": np.tile(range(1, length + 1), texts)})
    words = words.assign(
        word=prose().split()[: len(words)], bits=random.gamma(4, 2, len(words)), zipf=random.normal(4, 1, len(words))
    )
    words["mean"] = 5.7 + effect * words.bits - 0.02 * words.zipf + random.normal(0, 0.05, len(words))
    rows = pd.concat(
        [words.assign(participant=who, speed=random.normal(0, 0.3)) for who in range(participants)], ignore_index=True
    )
    return rows.assign(time=np.exp(rows["mean"] + rows.speed + random.normal(0, 0.15, len(rows))))


@pytest.mark.parametrize(
    ("name", "rows", "expected", "margin"), [("natural_stories", 10023, 0.0434, 0.001), ("provo", 2503, 0.0380, 0.002)]
)
def test_published_gains(corpora, name, rows, expected, margin):
    options = {"time_column": "time", "surprisal_column": "gpt2_nats", "frequency_column": "unigram_surprisal"}
    (fit,) = reading_times(
        [], corpora / "reading" / f"{name}.tsv", keep_zero_times=True, **options
    ).results.itertuples()
    assert fit.rows == rows and fit.delta_ll == pytest.approx(expected, abs=margin)


@pytest.mark.parametrize("groups", [1, 12])
def test_held_out_likelihood_is_that_of_statsmodels_fitted_to_each_fold(groups):
    random = np.random.default_rng(0)
    x, who, folds = random.normal(size=(900, 3)), random.integers(groups, size=900), np.arange(900) % 3
    y = x @ [1, 2, 0] + random.normal(size=groups)[who] + random.normal(size=900)
    regression, design, expected = Regression(x, y, who), sm.add_constant(x), np.empty(900)
    for fold in range(3):
        test, train = folds == fold, folds != fold
        if groups == 1:
            fit = sm.OLS(y[train], design[train]).fit()
            mean, variance = fit.predict(design[test]), fit.ssr / train.sum()
        else:
            fit = sm.MixedLM(y[train], design[train], who[train]).fit(reml=False)
            mean, variance = fit.predict(design[test]) + [fit.random_effects[g].iloc[0] for g in who[test]], fit.scale
        expected[test] = stats.norm.logpdf(y[test], mean, np.sqrt(variance))
    assert_allclose(regression.cross_validate(folds).held_out, expected, atol=1e-9 if groups == 1 else 0.01)
    whole = sm.OLS(y, design).fit() if groups == 1 else sm.MixedLM(y, design, who).fit(reml=False)
    assert_allclose(regression.slopes(2, np.arange(900))[0], whole.params[2:4], atol=1e-4)


def test_the_unit_of_a_test_is_the_word_and_not_the_row():
    values = np.random.default_rng(0).normal(0.2, 1, 30)
    estimate, test = clustered_mean(values.repeat(5), np.arange(30).repeat(5)), stats.ttest_1samp(values, 0)
    assert (estimate.low, estimate.high, estimate.p_two_sided) == pytest.approx(
        (*test.confidence_interval(), test.pvalue)
    )


def test_a_planted_effect_is_recovered():
    rows = simulate(0, 0.02, participants=20, texts=20)
    rows["noise"] = np.tile(np.random.default_rng(1).normal(size=600), 20)
    fit = reading_times([], rows, **READY | {"surprisal_column": ["bits", "noise"]})
    real, fake = fit.results.itertuples()
    assert real.slope_lag0 == pytest.approx(0.02 * rows.time.mean(), rel=0.08) and abs(real.slope_lag1) < 0.5
    assert real.delta_ll_low > 0 > fake.delta_ll_low and fit.comparisons.p_holm[0] < 1e-6


def test_without_an_effect_significance_is_rare():
    results = pd.concat(reading_times([], simulate(seed, 0, participants=5), **READY).results for seed in range(100))
    assert (results.p_value < 0.05).mean() <= 0.05
    assert (results.slope_sum.abs() > 1.96 * results.slope_sum_se).mean() <= 0.12


def test_lags_stay_in_their_text_and_come_before_exclusions():
    rows = simulate(0, 0.02, participants=1).assign(time=lambda rows: rows.time.mask(rows.position == 10))
    rows.loc[20, "time"] = 5000
    fit = reading_times([], rows, **READY, lags=2, max_time=3000, fold_by="text", folds=3)
    assert dict(fit.exclusions[["reason", "rows"]].values) == {
        "no time": 6,
        "time of 0 or less": 0,
        "time above 3000": 1,
        "no predictor at some lag": 12,
    }
    assert_allclose(fit.predictors.surprisal_bits_lag1, rows.groupby("text_id").bits.shift())
    assert fit.results.rows[0] == fit.predictors.included_time.sum() == 180 - 19


def test_sentence_edges_punctuation_and_wordfreq():
    words = ["Mr.", "Lee", "saw", "the", "dog,", "too.", "It", "ran", "off"]
    rows = pd.DataFrame(
        {
            "text_id": np.repeat(range(20), 9),
            "word": words * 20,
            "bits": np.arange(180) % 7,
            "rt": 300 + np.arange(180) % 11,
        }
    )
    fit = reading_times(
        [], rows, surprisal_column="bits", lags=0, exclude_sentence_edges=True, exclude_punctuation=True
    )
    assert rows.word[fit.predictors.included_rt].unique().tolist() == ["Lee", "saw", "the", "ran"]
    assert fit.predictors.frequency_lag0[3] == pytest.approx(7.7, abs=0.1)


def test_omitted_words_need_the_stimuli_and_then_have_their_whole_context(tmp_path, lm_folder):
    rows = simulate(0, 0.02, participants=3)
    stimuli = rows[rows.participant == 0][["text_id", "position", "word"]]
    stimuli.to_csv(tmp_path / "stimuli.csv")
    partial = rows[rows.position != 7].sample(frac=1, random_state=0)
    with pytest.raises(InputError, match="No row has position 7"):
        reading_times(lm_folder, partial)
    fit = reading_times({"m": lm_folder}, partial.drop(columns="word"), stimuli=tmp_path / "stimuli.csv", samples=2)
    assert_allclose(
        fit.predictors.surprisal_m_lag0, surprisal(lm_folder, stimuli, samples=2).surprisal[partial.index % 180]
    )
    with pytest.raises(InputError, match="`participant_column"):
        reading_times(lm_folder, rows.rename(columns={"participant": "who"}))
    with pytest.raises(InputError, match="is 'other', but"):
        reading_times(lm_folder, partial.assign(word="other"), stimuli=tmp_path / "stimuli.csv")


def test_the_command_reads_a_european_file_as_a_clean_one(tmp_path):
    rows = simulate(0, 0.02).assign(time=lambda rows: rows.time.mask(rows.index % 50 == 0))
    rows.to_csv(tmp_path / "a.csv", sep=";", decimal=",", na_rep=".")
    options = "--surprisal-column", "bits", "--frequency-column", "zipf", "--predictors", tmp_path / "r.tsv"
    cli("reading-times", "--data", tmp_path / "a.csv", "--output", tmp_path / "out.tsv", *options)
    assert read_tsv(tmp_path / "out.tsv").delta_ll[0] == pytest.approx(
        reading_times([], rows, **READY).results.delta_ll[0]
    )
    assert_allclose(read_tsv(tmp_path / "r.tsv").time, rows.time)
