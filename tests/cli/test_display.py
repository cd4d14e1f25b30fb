import sys

import pandas as pd
import pytest

from cogformers.cli.display import output_table

FRAME = pd.DataFrame(
    {"word": ["[bold]The", "end\x1b"], "surprisal": [12.345678, 0.5], "p": [1.23456e-7, 0.5], "seed": 0}
)


@pytest.fixture
def terminal(monkeypatch, capsys):
    def show(frame):
        monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
        monkeypatch.setenv("TERM", "dumb")
        output_table(frame, None, method=["seed"])
        return capsys.readouterr().out

    return show


def test_a_terminal_gets_few_digits_and_text_as_text(terminal):
    rows = [line.split() for line in terminal(FRAME).splitlines()]
    assert rows[0] == ["word", "surprisal", "p"]
    assert rows[2:] == [["[bold]The", "12.35", "1.235e-07"], ["end\\x1b", "0.50", "0.5"]]


def test_a_wide_result_is_turned_over(terminal):
    wide = pd.DataFrame([{f"column_number_{index}": index for index in range(12)}])
    assert terminal(wide).splitlines()[11].split() == ["column_number_11", "11"]


def test_a_long_result_and_a_pipe_keep_every_digit(terminal, capsys):
    output_table(FRAME, None, method=["seed"])
    assert capsys.readouterr().out.splitlines()[1] == "[bold]The\t12.345678\t1.23456e-07\t0"
    assert terminal(pd.concat([FRAME] * 101)).count("12.345678\t") == 101
