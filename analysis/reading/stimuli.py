"""Taking the texts from a table of stimuli, when the table of reading times omits words."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...errors import InputError, option
from ...tabular.cells import cells_as_text
from ...tabular.column_names import SENTENCE, WORD, Role
from ...tabular.reader import Table, open_table, table_of
from ..lm.word_tables import WordColumns, describe, rebuild
from ..options import ReadingTimeOptions
from .words import all_words

_STIMULUS_WORD = Role(WORD.keyword, WORD.names)


class WordSource(NamedTuple):
    """A table whose rows are words of the texts."""

    table: Table
    frame: pd.DataFrame
    word_of_row: np.ndarray


class Stimuli(NamedTuple):
    texts: list[list[str]]
    source: WordSource
    word_of_time: np.ndarray  # for each row of the reading times


def all_rows(table: Table) -> pd.DataFrame:
    frame = table.frame()
    if frame.empty:
        raise InputError(f"{table.name} has no rows.")
    return frame


def read_stimuli(path: str, times: pd.DataFrame, time_columns: WordColumns, options: ReadingTimeOptions) -> Stimuli:
    """Match each row of the reading times to its word, by its text and position."""
    if time_columns.position is None:
        raise InputError(f"With {option('stimuli')}, the reading times need a {option('position_column')}.")
    time_columns = replace(time_columns, counts_through=False)
    table = _with_a_word_a_row(path, options)
    columns = WordColumns(
        word=table.require(_STIMULUS_WORD, options.word_column),
        text_id=[table.column(name) for name in time_columns.text_id],
        position=table.column_if_any(str(time_columns.position)),
        participant=None,
    )
    if columns.position is None and time_columns.word is None:  # Nothing would show whether they count from 0 or 1.
        raise InputError(f"{path} needs a column {time_columns.position!r} too, since the reading times have no words.")
    frame = all_rows(table)
    texts, word_of_row = rebuild(frame, columns)

    word_at = pd.Series(word_of_row, _places(frame, columns))
    wanted = _places(times, time_columns)
    found = word_at[~word_at.index.duplicated()].reindex(wanted)
    if found.isna().any():
        text, position = found.index[found.isna()][0]
        raise InputError(f"{path} has no position {position} in {describe(text)}.")
    word_of_time = found.to_numpy(int)

    if time_columns.word is not None:
        timed = cells_as_text(times[time_columns.word]).to_numpy()
        expected = all_words(texts)[word_of_time]
        if (timed != expected).any():
            row = np.argmax(timed != expected)
            text, position = wanted[row]
            raise InputError(
                f"Position {position} of {describe(text)} is {timed[row]!r}, but {expected[row]!r} in {path}."
            )
    return Stimuli(texts, WordSource(table, frame, word_of_row), word_of_time)


def _places(frame: pd.DataFrame, columns: WordColumns) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([columns.text_names(frame), columns.positions(frame)])


def _with_a_word_a_row(path: str, options: ReadingTimeOptions) -> Table:
    """The stimuli, which may come with a sentence or a text a row."""
    table = open_table(path, [*_STIMULUS_WORD.candidates(options.word_column), *SENTENCE.names], options)
    if table.find(_STIMULUS_WORD, options.word_column):
        return table
    column = table.require(Role(WORD.keyword, SENTENCE.names))
    rows = all_rows(table)
    words = rows.drop(columns=column).assign(word=cells_as_text(rows[column]).str.split()).explode("word")
    return table_of(words.dropna(subset="word"), table.name)
