"""The rows that the working-memory paper's released code drops from a table of reading times."""

import string
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...common.messages import log
from ...errors import InputError, option
from ...tabular.cells import MISSING, cells_as_text, numbers
from ...tabular.column_names import FIRST_FIXATION
from ...tabular.reader import Table
from ..options import ReadingTimeOptions

FIRST_FIXATION_MS = (100, 2000)
MAZE_MS = (100, 3000)
MOST_BITS = 25
_RIGHT = ("1", "true", "t", "yes", "y", "correct")
_WRONG = ("0", "false", "f", "no", "n", "incorrect", "wrong")


class Exclusion(NamedTuple):
    reason: str
    drops: np.ndarray  # whether it drops each row


def before_lags(
    table: Table, rows: pd.DataFrame, words: np.ndarray, times: pd.DataFrame, options: ReadingTimeOptions
) -> Iterator[Exclusion]:
    """The exclusions that come before the lags are taken. `words` and `times` are those of each row."""
    punctuation = set(string.punctuation)
    yield Exclusion("ASCII punctuation", np.array([not punctuation.isdisjoint(word) for word in words]))
    yield Exclusion("no time in any column", times.isna().all(axis=1).to_numpy())

    first_fixation = table.find(FIRST_FIXATION, options.first_fixation_column)
    if first_fixation is not None:
        low, high = FIRST_FIXATION_MS
        durations = numbers(rows[first_fixation], options.decimal)
        yield Exclusion(f"first fixation not within {low} to {high} ms", ~durations.between(low, high).to_numpy())
    if options.maze_correct_column is not None:
        low, high = MAZE_MS
        answers = rows[table.column(options.maze_correct_column)]
        yield Exclusion("wrong Maze answer", ~_is_right(answers))
        yield Exclusion(
            f"Maze time not within {low} to {high} ms", ((times < low) | (times > high)).any(axis=1).to_numpy()
        )
    elif first_fixation is None:
        log.info(
            f"The paper sets no limits on self-paced times. For eye tracking pass {option('first_fixation_column')}, "
            f"and for a Maze {option('maze_correct_column')}."
        )


def _is_right(answers: pd.Series) -> np.ndarray:
    cells = cells_as_text(answers).str.casefold()
    unknown = cells[~cells.isin([*_RIGHT, *_WRONG, *MISSING])]
    if len(unknown):
        raise InputError(f"Column {answers.name!r} holds {unknown.iloc[0]!r}, which is neither yes nor no.")
    return cells.isin(_RIGHT).to_numpy()


def after_lags(bits: pd.DataFrame) -> Exclusion:
    """Given each row's surprisal under each model that is compared."""
    return Exclusion(f"surprisal above {MOST_BITS} bits", (bits > MOST_BITS).any(axis=1).to_numpy())
