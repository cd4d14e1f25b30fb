import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import CLASSIFIER_OPTIONS, LM_OPTIONS, TESTS, cli, prose, read_tsv, reviews, torchrun, write_study
from transformers import AutoModel

from cogformers.analysis.significance import Contrast, contrast_table, paired_test
from cogformers.errors import InputError
from cogformers.tabular.markup import latex_table, markdown_table
from cogformers.train import run_study, train_classifier
from cogformers.train.study.file import read_study


@given(st.lists(st.integers(-6, 9), min_size=2, max_size=9))
def test_the_sign_flip_test_counts_every_pattern(correct):
    patterns = np.array(list(itertools.product([1, -1], repeat=len(correct))))
    differences = (0.8 + np.array(correct) / 1821) - 0.8  # accuracies, with their rounding
    assert paired_test(differences, "sign-flip")["p_value"] == pytest.approx(
        np.mean(abs(patterns @ correct) >= abs(sum(correct)))
    )


def grid(scores):
    rows = [("d", f"c{condition}", seed, value) for (condition, seed), value in np.ndenumerate(scores)]
    planned = [Contrast(f"c{condition}", "c0", "f") for condition in range(1, len(scores))]
    return pd.DataFrame(rows, columns=["dataset", "condition", "seed", "accuracy"]), planned, ["accuracy"]


def test_contrasts_match_independent_calculations():
    scores = np.random.default_rng(0).normal(size=(4, 8)) + np.array([[0], [2], [1], [0]])
    table, tests = contrast_table(*grid(scores), "t"), [stats.ttest_rel(row, scores[0]) for row in scores[1:]]
    p = np.array([test.pvalue for test in tests])
    holm = np.minimum(np.maximum.accumulate(np.sort(p) * [3, 2, 1]), 1)[p.argsort().argsort()]
    np.testing.assert_allclose(table[["p_value", "p_holm"]].T, [p, holm])
    np.testing.assert_allclose(table[["low", "high"]], [test.confidence_interval() for test in tests])
    np.testing.assert_allclose(table.effect_size, [test.statistic / 8**0.5 for test in tests])


@pytest.mark.parametrize("test", ["sign-flip", "t"])
def test_family_wise_error_without_an_effect(test):
    random = np.random.default_rng(0)
    tables = (contrast_table(*grid(random.normal(size=(4, 8)) + random.normal(size=8)), test) for _ in range(300))
    assert stats.binomtest(int(sum(table.p_holm.min() <= 0.05 for table in tables)), 300, 0.05, "greater").pvalue > 0.1


def test_too_few_seeds_and_missing_runs_are_said():
    scores = np.random.default_rng(0).normal(size=(2, 6))
    assert contrast_table(*grid(scores), "sign-flip").note[0] == ""
    scores[1, 0] = np.nan
    assert (
        contrast_table(*grid(scores), "sign-flip").note[0]
        == "1 of 6 seeds lack a run. Too few seeds to reach significance."
    )


def test_names_stay_text_in_markdown_and_latex():
    table = pd.DataFrame({"a_b": [r"\input{x} 5% | <b>"], "n": [0.123456]})
    assert r"\textbackslash{}input\{x\} 5\% \textbar{} \textless{}b\textgreater{} & 0.1235" in latex_table(table)
    assert markdown_table(table).splitlines()[2].count("|") == 3 and "<" not in markdown_table(table)


def test_a_study_from_start_to_extension(tmp_path):
    out = tmp_path / "out"
    first = run_study(write_study(tmp_path), out, keep_weights=True)
    alone = train_classifier(
        tmp_path / "train.csv",
        tmp_path / "alone",
        test=tmp_path / "test.csv",
        condition="tca-rms-fixed",
        seed=1,
        **CLASSIFIER_OPTIONS,
    )
    assert first.runs.set_index(["condition", "seed"]).log_loss["tca-rms-fixed", 1] == pytest.approx(
        alone["test_log_loss"]
    )
    assert first.contrasts.treatment.unique().tolist() == ["tca-rms-clt"] and "<a>/" not in first.report.read_text()
    assert AutoModel.from_pretrained(next(out.glob("runs/*/sa/seed-0"))).config.gate == "none"

    torchrun("-m", "cogformers", "study", tmp_path / "study.yaml", "--output", tmp_path / "spread", cwd=tmp_path)
    assert (tmp_path / "spread" / "runs.tsv").read_text() == (out / "runs.tsv").read_text()
    assert not list(tmp_path.glob("spread/**/model.safetensors"))

    before = {path: path.read_text() for path in out.glob("runs/*/*/*.json")}
    assert len(run_study(write_study(tmp_path, seeds=[0, 1, 2], metrics=[]), out).runs) == 9
    assert {"accuracy", "log_loss"} < set(read_tsv(out / "contrasts.tsv").metric)
    assert before == {path: path.read_text() for path in before}
    with pytest.raises(InputError, match=r"settings\.max_steps was 6 and is now 7"):
        run_study(write_study(tmp_path, settings=CLASSIFIER_OPTIONS | {"max_steps": 7}), out)
    study = write_study(tmp_path)
    reviews(20, seed=2).to_csv(tmp_path / "test.csv")
    with pytest.raises(InputError, match=r"records\.test was"):
        run_study(study, out)


def test_failed_runs_are_reported(tmp_path):
    settings = CLASSIFIER_OPTIONS | {"learning_rate": 1e12, "set": {"max_grad_norm": 0}}
    with pytest.raises(InputError, match="3 of 3 runs failed"):
        cli("study", write_study(tmp_path, settings=settings, seeds=[0]), "--output", tmp_path / "out", "--workers", 1)
    errors = read_tsv(tmp_path / "out" / "runs.tsv").set_index("condition").error
    assert "not finite" in errors["sa"] and "calibrates" in errors["tca-rms-fixed"]
    assert "Failed runs" in (tmp_path / "out" / "report.html").read_text()


def test_an_lm_study_sweeps_the_penalty_beside_a_control(tmp_path):
    (tmp_path / "text.txt").write_text(prose())
    pd.DataFrame({"word": prose().split()[:150], "time": np.random.default_rng(0).normal(300, 30, 150)}).to_csv(
        tmp_path / "rt.csv"
    )
    fields = {
        "task": "lm",
        "datasets": {"manual": {"data": "text.txt"}},
        "conditions": [],
        "penalties": [0, 1],
        "seeds": [0],
        "metrics": [],
    }
    study = write_study(
        tmp_path, **fields, settings=LM_OPTIONS, reading_times={"made": {"data": "rt.csv", "samples": 2}}
    )
    runs = run_study(study, tmp_path / "out", threads=1, workers=1).runs.set_index("condition")
    assert runs.precision_cost["penalty-1"] < runs.precision_cost["penalty-0"] and np.isnan(
        runs.precision_cost["no-noise"]
    )
    assert runs.delta_ll_made.notna().all() and len(read_tsv(tmp_path / "out" / "decay.tsv")) == 2 * 2 * 2


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))
START = "task: classifier\ndatasets: {d: {data: a.csv}}\nconditions: [sa]\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task: !!python/object/apply:print [x]", "not valid YAML"),
        (BOMB, "past the limit"),
        ("a: " + "[" * 5000, "past the limit"),
        ("#" * 1_000_001, "larger than the limit"),
        (START + "conditions: [tca]", "a name twice"),
        (START + "seed: [1]", "Did you mean 'seeds'"),
        (START + "seeds: [1, 1]", "a value twice"),
        (START + "contrasts: [[tca, sa]]", "names 'tca'"),
        (START + "settings: {trust-remote-code: true}", "cannot hold trust_remote_code"),
        (START.replace("[sa]", "[tca-rsm]"), "Did you mean 'tca-rms'"),
    ],
    ids=lambda value: value if len(value) < 35 else "",
)
def test_bad_study_files_are_refused(tmp_path, text, message):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_study(tmp_path / "study.yaml")


def test_exponents_are_numbers(tmp_path):
    (tmp_path / "study.yaml").write_text(START + "settings: {set: {weight_decay: 1e-2}}")
    assert read_study(tmp_path / "study.yaml").settings == {"set": {"weight_decay": 0.01}}


@pytest.mark.parametrize("path", sorted((TESTS.parent / "examples").glob("**/*.yaml")), ids=lambda path: path.name)
def test_examples_list_their_runs(path, capsys):
    cli("study", path, "--dry-run")
    study = read_study(path)
    planned = study.analyses() if study.task == "scoring" else study.runs()
    assert len(capsys.readouterr().out.splitlines()) == len(planned) + 1 > 2
