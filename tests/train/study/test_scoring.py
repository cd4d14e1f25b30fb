import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from support import LM_OPTIONS, cli, prose, read_tsv

from cogformers.analysis import effects, reading_times, suites
from cogformers.errors import InputError
from cogformers.train import run_study

DESIGN = {"contrast": ["a", "b"], "spillover": 0}
ANALYSES = {
    "reading_times": {"times": {"data": "reading.csv", "lags": 1, "samples": 2}},
    "effects": {"paths": {"data": "items.csv", "calibrate": "times", "samples": 2, **DESIGN}},
    "suites": {"pairs": {"data": "pairs.csv", "samples": 2}},
}
MODELS = {"<plain>": "model,memory=none", "007": "model,memory=alibi", "noisy": "model"}


@pytest.fixture
def write(tmp_path, lm_folder):
    shutil.copytree(lm_folder, tmp_path / "model")
    times = np.random.default_rng(0).normal(300, 30, 90)
    pd.DataFrame({"text_id": 1, "word": prose().split()[:90], "time": times}).to_csv(tmp_path / "reading.csv")
    items = {"item": [1, 2], "a": ["It *is*.", "A *name*."], "b": ["One *is*.", "The *name*."]}
    pd.DataFrame(items).to_csv(tmp_path / "items.csv")
    pd.DataFrame({"sentence_good": ["It is.", "A b."], "sentence_bad": ["It are.", "B a."]}).to_csv(
        tmp_path / "pairs.csv"
    )

    def write(**fields):
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(fields))
        return tmp_path / "study.yaml"

    return write


def test_a_scoring_study_gives_the_commands_results_resumes_and_keeps_to_its_plan(write, tmp_path, monkeypatch):
    plan = {"task": "scoring", "plan": "Is <b> better?", "models": MODELS, "reference": "<plain>"}
    out = tmp_path / "out"
    cli("study", write(**plan, reading_times=ANALYSES["reading_times"]), "--output", out)
    first = (out / "reading_times" / "times" / "results.tsv").stat().st_mtime_ns
    page = run_study(write(**plan, **ANALYSES), out).report.read_text(encoding="utf-8")
    assert (out / "reading_times" / "times" / "results.tsv").stat().st_mtime_ns == first
    assert "Is &lt;b&gt; better?" in page and "<plain>" not in page and ">007<" in page and page.count("<img") == 3
    assert (out / "suites" / "pairs" / "figure.pdf").read_bytes().startswith(b"%PDF")

    monkeypatch.chdir(tmp_path)
    models = dict(sorted(MODELS.items()))
    reading_times(models, "reading.csv", lags=1, samples=2).results.to_csv("fits.csv")
    expected = effects(models, "items.csv", calibrate="fits.csv", samples=2, **DESIGN).results
    np.testing.assert_allclose(read_tsv(out / "effects" / "paths" / "results.tsv").effect_ms, expected.effect_ms)

    for change in ({"plan": "Something else."}, {"models": MODELS | {"noisy": "model,decay=2"}}, {"reference": "007"}):
        with pytest.raises(InputError, match="holds another study"):
            run_study(write(**plan | ANALYSES | change), out)
    (tmp_path / "pairs.csv").write_text("sentence_good,sentence_bad\nIt is.,It am.\n")
    with pytest.raises(InputError, match=r"suites\.pairs\.records"):
        run_study(write(**plan, **ANALYSES), out)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reference": "plain"}, "not among the models"),
        ({"suites": {"a": {"data": "pairs.csv", "trust-remote-code": True}}}, "cannot hold trust_remote_code"),
        ({"effects": {"a": {"data": "items.csv", "calibrate": "other", **DESIGN}}}, "names an entry of reading_times"),
        ({"effects": {"a": {"data": "items.csv", "contrast": ["a", "c"]}}}, "column"),
    ],
)
def test_a_faulty_plan_is_refused_before_any_work(write, tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        run_study(write(task="scoring", models=MODELS, **ANALYSES | fields), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_all_three_analyses_are_metrics_of_trained_models(write, tmp_path):
    (tmp_path / "corpus.txt").write_text(prose(8000), encoding="utf-8")
    grid = {"datasets": {"a": {"data": "corpus.txt"}}, "penalties": [0.01], "settings": LM_OPTIONS}
    found = run_study(write(task="lm", **grid, **ANALYSES), tmp_path / "out", keep_weights=True)
    assert set(found.contrasts.metric) >= {"delta_ll_times", "effect_paths", "effect_ms_paths", "accuracy_pairs"}
    saved = tmp_path / "out" / "runs" / "a" / "no-noise" / "seed-0"
    assert found.runs.effect_paths[0] == pytest.approx(
        effects(saved, tmp_path / "items.csv", **DESIGN).results.effect[0], abs=1e-4
    )
    assert found.runs.accuracy_pairs[0] == suites(saved, tmp_path / "pairs.csv").results.accuracy[0]


def test_what_has_no_result_yet_may_be_corrected(write, tmp_path):
    study = {"task": "scoring", "suites": ANALYSES["suites"]}
    with pytest.raises(InputError, match="half_life does not apply"):
        run_study(write(**study, models=["model,half_life=3"]), tmp_path / "out")
    assert run_study(write(**study, models=["model,memory=fading,half_life=3"]), tmp_path / "out").report.exists()
    with pytest.raises(InputError, match="must be a path"):
        run_study(write(task="scoring", models=["model"], suites={"pairs": {"data": None}}), tmp_path / "other")


@pytest.mark.parametrize("fitted", [{"time_unit": "other"}, {"boundary_correction": False}, {"context_words": 2}])
def test_slopes_of_another_kind_give_no_milliseconds(write, tmp_path, fitted):
    model = f"{tmp_path / 'model'},memory=none"
    reading_times(model, tmp_path / "reading.csv", lags=1, **fitted).results.to_csv(tmp_path / "fits.csv")
    with pytest.raises(InputError, match=r"not in ms|fitted with another"):
        effects(model, tmp_path / "items.csv", calibrate=tmp_path / "fits.csv", **DESIGN)
