import inspect
import pydoc

import pytest
from support import TESTS, cli

from cogformers import analysis, train
from cogformers.errors import InputError


@pytest.mark.parametrize(
    ("function", "keyword", "default"),
    [
        (analysis.surprisal, "unit", "bits"),
        (analysis.predict, "all_scores", False),
        (analysis.reading_times, "folds", 10),
        (analysis.inspect_models, "prompts", None),
        (train.train_lm, "preset", None),
        (train.train_classifier, "min_rows", 2),
        (train.run_study, "keep_weights", False),
    ],
)
def test_help_shows_each_keyword(function, keyword, default):
    assert inspect.signature(function).parameters[keyword].default == default
    assert f"    {keyword}: " in pydoc.render_doc(function)


def test_an_error_names_a_keyword_in_python_and_a_flag_on_the_command_line():
    path = TESTS / "fixtures" / "cases" / "seconds.csv"
    with pytest.raises(InputError, match="Pass --time-unit s for seconds"):
        cli("reading-times", "--data", path, "--surprisal-column", "surprisal")
    with pytest.raises(InputError, match="Pass `time_unit='s'` for seconds"):
        analysis.reading_times([], path, surprisal_column="surprisal")
