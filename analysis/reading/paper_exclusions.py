"""The rows that the working-memory paper's released code drops from a table of reading times."""

import string
from collections.abc import Iterator

import numpy as np
import pandas as pd

from ...common.messages import log
from ...errors import InputError
from ...tabular.cells import MISSING, cells_as_text, numbers
from ...tabular.reader import Table
from ..options import ReadingTimeOptions

FIRST_FIXATION_COLUMNS = ("ia_first_fixation_duration", "first_fixation_duration", "first_fixation", "ffd")
FIRST_FIXATION_MS = (100, 2000)
MAZE_MS = (100, 3000)
MOST_BITS = 25
_RIGHT = ("1", "true", "t", "yes", "y", "correct")
_WRONG = ("0", "false", "f", "no", "n", "incorrect", "wrong")

Exclusion = tuple[str, np.ndarray]  # a reason, and whether it drops each row


def before_lags(
    table: Table, rows: pd.DataFrame, words: np.ndarray, times: pd.DataFrame, options: ReadingTimeOptions
) -> Iterator[Exclusion]:
    """The exclusions that come before the lags are taken. `words` and `times` are those of each row."""
    punctuation = set(string.punctuation)
    yield "ASCII punctuation", np.array([not punctuation.isdisjoint(word) for word in words])
    yield "no time in any column", times.isna().all(axis=1).to_numpy()

    first_fixation = table.find(options.first_fixation_column, FIRST_FIXATION_COLUMNS, "--first-fixation-column")
    if first_fixation is not None:
        low, high = FIRST_FIXATION_MS
        durations = numbers(rows[first_fixation], options.decimal)
        yield f"first fixation not within {low} to {high} ms", ~durations.between(low, high).to_numpy()
    if options.maze_correct_column is not None:
        low, high = MAZE_MS
        answers = rows[table.require(options.maze_correct_column, [], "--maze-correct-column")]
        yield "wrong Maze answer", ~_is_right(answers)
        yield f"Maze time not within {low} to {high} ms", ((times < low) | (times > high)).any(axis=1).to_numpy()
    elif first_fixation is None:
        log.info(
            "The paper sets no limits on self-paced times. For eye tracking pass --first-fixation-column, "
            "and for a Maze --maze-correct-column."
        )


def _is_right(answers: pd.Series) -> np.ndarray:
    cells = cells_as_text(answers).str.casefold()
    unknown = cells[~cells.isin([*_RIGHT, *_WRONG, *MISSING])]
    if len(unknown):
        raise InputError(f"Column {answers.name!r} holds {unknown.iloc[0]!r}, which is neither yes nor no.")
    return cells.isin(_RIGHT).to_numpy()


def after_lags(bits: pd.DataFrame) -> Exclusion:
    """Given each row's surprisal under each model that is compared."""
    return f"surprisal above {MOST_BITS} bits", (bits > MOST_BITS).any(axis=1).to_numpy()
