"""An option that would be ignored is refused."""

import pandas as pd
import pytest
from support import TESTS, cli, prose, reviews, write_study

from cogformers.errors import InputError
from cogformers.train import run_study

LM = "train lm --output run --data"
CLASSIFIER = "train classifier --output run --data a.csv"
READY = f"reading-times --surprisal-column surprisal --data {TESTS}/fixtures/cases/array.json"


@pytest.mark.parametrize(
    ("command", "idle"),
    [
        (f"{LM} a.txt --max-steps 2", "--epochs 2"),
        (f"{LM} a.txt --tokenizer lm", "--vocab-size 300"),
        (f"{LM} a.txt --set learning_rate=0.1", "--learning-rate 0.2"),
        (f"{LM} a.txt --config precision_penalty=1", "--penalty 2"),
        (f"{LM} a.txt --preset tiny --no-noise", "--decay-learning-rate 0.1"),
        (f"{LM} a.txt", "--public"),
        (f"{LM} a.txt", "--revision main"),
        (f"{LM} a.txt", "--data-config raw"),
        (f"{LM} a.txt", "--text-column text"),
        (f"{LM} a.csv", "--unwrap"),
        (f"{LM} a.txt", "--verbatim"),
        (CLASSIFIER, "--sheet one"),
        (CLASSIFIER, "--data-config raw"),
        (f"{CLASSIFIER} --validation a.csv", "--validation-share 0.3"),
        (f"{CLASSIFIER} --from classifier", "--encoder embeddings"),
        ("surprisal lm a.txt", "--position-column zone"),
        ("surprisal lm a.parquet", "--encoding cp1252"),
        ("predict classifier a.csv", "--explain-rows 3"),
        (READY, "--window 16"),
        (READY, "--no-boundary-correction"),
        (f"{READY} --frequency-column surprisal", "--language de"),
        (f"{READY} --log-times", "--keep-zero-times"),
        ("inspect lm --output report", "--data a.csv"),
        ("inspect classifier --output report", "--prompts a.csv"),
    ],
    ids=lambda value: value[:30],
)
def test_it_is_refused_by_name(tmp_path, monkeypatch, lm_folder, classifier_folder, command, idle):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lm").symlink_to(lm_folder)
    (tmp_path / "classifier").symlink_to(classifier_folder)
    (tmp_path / "a.txt").write_text(prose(3000))
    reviews(20).to_csv("a.csv")
    pd.DataFrame({"text": ["So."]}).to_parquet("a.parquet")
    with pytest.raises(InputError, match=f"{idle.split()[0]} does not apply"):
        cli(*command.split(), *idle.split())


def test_a_studys_shared_setting_may_apply_to_only_some_data_sets(tmp_path, monkeypatch):
    datasets = {"split": {"data": "train.csv", "validation": "test.csv"}, "whole": {"data": "train.csv"}}
    started = {}
    monkeypatch.setattr("cogformers.train.study.runner._do", lambda jobs, data, *_: started.update(data))
    run_study(write_study(tmp_path, datasets=datasets, settings={"validation_share": 0.5}), tmp_path / "out")
    assert {name: len(entry.data.splits["validation"]) for name, entry in started.items()} == {"split": 20, "whole": 30}
    with pytest.raises(InputError, match="`sheet` does not apply"):
        run_study(write_study(tmp_path, datasets=datasets, settings={"sheet": "one"}), tmp_path / "other")
