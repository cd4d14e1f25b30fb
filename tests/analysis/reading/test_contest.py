import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from support import cli, prose, read_tsv

from cogformers.analysis import reading_times
from cogformers.errors import InputError

VARIANTS = [f"v{number}" for number in range(10)]
PLAIN = {"frequency_column": "zipf", "lags": 0, "trust_row_order": True}


def words(seed, effect=3.0, count=400):
    """Eleven models that are equally good: each has the true surprisal, with errors of its own."""
    random = np.random.default_rng(seed)
    true = random.gamma(4, 2, count)
    table = pd.DataFrame({"text_id": np.arange(count) // 100, "word": prose().split()[:count]})
    table = table.assign(zipf=random.normal(4, 1, count), time=300 + effect * true + random.normal(0, 30, count))
    return table.assign(true=true, **{name: true + random.normal(0, 2, count) for name in ["plain", *VARIANTS]})


def by_statsmodels(table, names):
    """Each row's held-out log-likelihood, and each fold's likelihood of its training rows."""
    length = table.word.str.len()
    design = sm.add_constant(pd.concat([length, table.zipf, length * table.zipf, table[names]], axis=1).to_numpy(float))
    folds = np.random.default_rng(0).permutation(len(table)) % 10
    held_out, training = np.empty(len(table)), []
    for fold in range(10):
        test = folds == fold
        fit = sm.OLS(table.time[~test].to_numpy(), design[~test]).fit()
        held_out[test] = stats.norm.logpdf(table.time[test], fit.predict(design[test]), np.sqrt(fit.ssr / fit.nobs))
        training.append(fit.llf)
    return held_out, np.array(training)[folds]


def test_selection_and_its_tests_equal_an_independent_calculation():
    table = words(3)
    fit = reading_times([], table, surprisal_column=["plain", *VARIANTS], reference="plain", **PLAIN)
    held_out, training = np.array([by_statsmodels(table, [name]) for name in VARIANTS]).transpose(1, 0, 2)
    assert len(set(training.argmax(0))) > 1
    chosen = held_out[training.argmax(0), np.arange(len(table))]
    gain = stats.ttest_1samp(chosen - by_statsmodels(table, [])[0], 0)
    (row,) = fit.selection.itertuples()
    assert (row.delta_ll_low, row.delta_ll_high, row.p_value) == pytest.approx(
        (*gain.confidence_interval(), gain.pvalue)
    )
    plain = by_statsmodels(table, ["plain"])[0]
    assert row.difference == pytest.approx((chosen - plain).mean())
    assert row.difference_p == pytest.approx(
        2 * stats.t.sf(abs(stats.ttest_rel(chosen, plain).statistic) / 2**0.5, 399)
    )
    assert list(fit.comparisons.model) == VARIANTS and set(fit.comparisons.against) == {"plain"}
    assert_allclose(fit.comparisons.p_value, [stats.ttest_rel(own, plain).pvalue for own in held_out])


@pytest.mark.parametrize(("effect", "test"), [(0, "p_value"), (3, "difference_p")])
def test_without_a_true_effect_selection_is_rarely_significant(effect, test):
    options = PLAIN | {"surprisal_column": ["plain", *VARIANTS], "reference": "plain", "folds": 5}
    found = pd.concat(reading_times([], words(seed, effect, 200), **options).selection for seed in range(60))
    assert (found[test] < 0.05).sum() <= stats.binom.ppf(0.95, 60, 0.05)


def test_a_true_gain_is_found():
    fit = reading_times([], words(0, 10), surprisal_column=["plain", "true", *VARIANTS], reference="plain", **PLAIN)
    assert fit.selection.chosen[0] == "true (10)" and fit.selection.difference_low[0] > 0


def test_a_p_value_agrees_with_its_interval():
    for effect in (0, 1.5):
        results = reading_times([], words(0, effect), surprisal_column=VARIANTS, **PLAIN).results
        assert ((results.p_value < 0.05) == (results.delta_ll_low > 0)).all()


def test_covariates_join_the_baseline():
    table = words(0).assign(kind=np.resize(["noun", "verb", "none"], 400), trial=np.arange(400.0))
    table["time"] += 20 * (table.kind == "verb") - 0.1 * table.trial
    fit = reading_times([], table, surprisal_column="v0", covariate=["kind", "trial"], lagged_covariate="v1", **PLAIN)
    table = table.assign(noun=table.kind == "noun", verb=table.kind == "verb")
    with_it, without = (by_statsmodels(table, ["noun", "verb", "trial", "v1", *own])[0] for own in (["v0"], []))
    assert fit.results.delta_ll[0] == pytest.approx((with_it - without).mean())
    lagged = reading_times([], table, surprisal_column="v0", lagged_covariate="v1", **PLAIN | {"lags": 1}).predictors
    assert_allclose(lagged.covariate_v1_lag1, table.groupby("text_id").v1.shift())


@pytest.mark.parametrize(
    ("where", "query"),
    [
        (["list=A|C"], "list != 'B'"),
        (["list != 'A'", "trial >= 7.5"], "list != 'A' and trial >= 7.5"),
        (["right==1"], "right == 1"),
    ],
)
def test_a_filter_drops_rows_after_the_lags(where, query):
    table = words(0).assign(
        list=np.resize(list("ABC"), 400), trial=range(400), right=np.resize([1.0, 1.0, 0.0, None], 400)
    )
    fit = reading_times([], table.astype({"right": str}), surprisal_column="v0", where=where, **PLAIN | {"lags": 1})
    expected = table.eval(query) & (table.index % 100 > 0)
    assert list(fit.predictors.included_time) == list(expected)
    assert_allclose(fit.predictors.surprisal_v0_lag1, table.groupby("text_id").v0.shift())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "list!=a"}, "never holds 'a'"),
        ({"where": "zipf>2 & zipf<5"}, "one by one"),
        ({"where": "zipf>many"}, "not a number"),
        ({"where": "zipf>99"}, "No row"),
        ({"where": "lst=A"}, "no column 'lst'"),
        ({"covariate": "time"}, "cannot be a covariate"),
        ({"covariate": "word"}, "categories"),
        ({"covariate": "trial"}, "'x7', which is not a number"),
        ({"reference": "v0"}, "without another model"),
        ({"reference": "v00"}, "Did you mean 'v0'"),
    ],
)
def test_what_would_mislead_is_refused(options, message):
    table = words(0).assign(list=np.resize(list("AB"), 400), trial=["x7", *map(str, range(399))])
    with pytest.raises(InputError, match=message):
        reading_times([], table, surprisal_column="v0", **options, **PLAIN)


def test_the_monte_carlo_error_is_the_spread_between_other_noises(lm_folder, monkeypatch):
    from cogformers.analysis.lm.scorer import Scorer

    table = words(0, count=100)
    seeded = Scorer.seeded
    results = []
    for noise in range(12):  # The seed would change the folds too.
        monkeypatch.setattr(Scorer, "seeded", lambda self, *key, noise=noise: seeded(self, noise, *key))
        results.append(reading_times(f"{lm_folder},decay=1,floor=20", table, samples=10, **PLAIN).results)
    results = pd.concat(results)
    assert np.sqrt((results.delta_ll_mc_se**2).mean()) == pytest.approx(results.delta_ll.std(), rel=0.5)


def test_the_command_chooses_within_each_sweep_and_scores_the_reference(lm_folder, tmp_path):
    words(0, count=100).to_csv(tmp_path / "a.csv")
    sweep = [f"{lm_folder},memory={memory}" for memory in ("alibi,slope=1", "alibi,slope=2", "fading")]
    files = "--selection", tmp_path / "chosen.tsv", "--figure", tmp_path / "a.svg", "--output", tmp_path / "out.tsv"
    cli(
        "reading-times",
        *sweep,
        "--reference",
        f"{lm_folder},memory=none",
        "--data",
        tmp_path / "a.csv",
        "--lags",
        0,
        *files,
    )
    assert list(read_tsv(tmp_path / "chosen.tsv").models) == [2, 3] and len(read_tsv(tmp_path / "out.tsv")) == 4
    assert "chosen inside the training folds" in (tmp_path / "a.svg").read_text(encoding="utf-8")


def test_a_condition_takes_no_missing_number_and_no_other_id():
    table = words(0).assign(correct=["1", "0", "", "1"] * 100, passage=["1.1", "1.10"] * 200)

    def rows(condition):
        return reading_times([], table, surprisal_column="true", where=condition, **PLAIN).results.rows[0]

    assert rows("correct!=0") == rows("correct=1") == rows('passage!="1.1"') == 200
    with pytest.raises(InputError, match=r"both 1\.1 and 1\.10"):
        rows("passage!=1.1")


@pytest.mark.parametrize("twice", [{"covariate": "true"}, {"lagged_covariate": "True"}, {"covariate": ["v1", "v1"]}])
def test_a_column_is_one_predictor(twice):
    with pytest.raises(InputError, match="named twice"):
        reading_times([], words(0), surprisal_column="true", **twice, **PLAIN)


def test_the_reference_is_known_under_another_spelling(lm_folder):
    models = [f"{lm_folder},memory={memory}" for memory in ("none", "alibi", "fleeting")]
    fit = reading_times(models, words(0, count=60), reference=f"{lm_folder}/,memory=none", **PLAIN)
    assert fit.results.model.tolist() == models and set(fit.comparisons.against) == {models[0]}
