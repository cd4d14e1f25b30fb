"""The input of `surprisal`, with a text or a word a row, as chunks of whole texts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...errors import InputError
from ...tabular.cells import Row, as_text, visible
from ...tabular.column_names import SENTENCE, WORD, is_among
from ...tabular.reader import Table
from ...tabular.texts import Texts, text_table
from ...tabular.writer import with_columns
from ..options import WORD_TABLE_OPTIONS, SurprisalOptions
from .alignment import check_length
from .word_roles import checked_roles, named_roles, refuse_one_word_of_each_sentence
from .word_tables import WordColumns, rebuild

CHUNK = 20_000  # rows. A chunk has more only where a text goes on.


class Chunk(NamedTuple):
    """Rows that make up whole texts."""

    frame: pd.DataFrame  # a word a row
    columns: WordColumns
    texts: list[list[str]]  # the words of each
    word_of_row: np.ndarray  # each row's index among the words of all those texts in turn

    def first_rows(self) -> list[np.ndarray]:
        """For each text, the first row of each of its words."""
        rows = np.unique(self.word_of_row, return_index=True)[1]
        return np.split(rows, np.cumsum([len(words) for words in self.texts])[:-1])


def open_words(source: Texts, options: SurprisalOptions) -> "WordRows | TextRows":
    """A table has a word a row if it has a column of words, unless the user names a column of texts."""
    options.check_formats([source])
    chosen = options.word_column or options.text_column
    table = text_table(source, [chosen] if chosen else [*WORD.candidates(), *SENTENCE.names], options)
    has_word_column = any(is_among(name, tuple(WORD.candidates())) for name in table.columns)
    if options.word_column or (has_word_column and options.text_column is None):
        return WordRows(table, options)
    options.refuse(WORD_TABLE_OPTIONS, "to a text a row")
    return TextRows(table, table.require(SENTENCE, options.text_column))


class WordRows:
    """A table with a word a row."""

    has_word_rows = True

    def __init__(self, table: Table, options: SurprisalOptions) -> None:
        self.table = table
        self.options = options
        self.columns = named_roles(table, options)

    def count_words(self) -> int:
        """Each word once, however many readers it has."""
        names = [*self.columns.text_id, self.columns.position]
        if self.columns.position is None:
            return self.table.count_rows()
        indices = [self.table.columns.index(str(name)) for name in names]
        return len({_key(row, indices) for row in self.table.rows()})

    def chunks(self) -> Iterator[Chunk]:
        for number, frame in enumerate(self._frames()):
            if number == 0 and self.options.word_column is None:
                refuse_one_word_of_each_sentence(frame, str(self.columns.word))
            self.columns = checked_roles(self.columns, frame, self.options)
            texts, word_of_row = rebuild(frame, self.columns, may_repeat=self.options.trust_row_order)
            if number == 0 and not any(map(any, texts)):
                raise InputError(f"Column {self.columns.word!r} of {self.table.name} holds no words.")
            yield Chunk(self.table.typed(frame).reset_index(drop=True), self.columns, texts, word_of_row)

    def _frames(self) -> Iterator[pd.DataFrame]:
        """The rows in order, in frames that split no text. They are small if each text's rows stand together."""
        indices = [self.table.columns.index(name) for name in self.columns.text_id]
        last_row_of_text = {_key(row, indices): number for number, row in enumerate(self.table.rows())}
        rows: list[Row] = []
        start = 0
        needed = 0  # the last row of any text in `rows`
        for number, row in enumerate(self.table.rows()):
            rows.append(row)
            needed = max(needed, last_row_of_text.get(_key(row, indices), 0))
            if number == needed and len(rows) >= CHUNK:
                yield self.table.frame(rows).set_axis(range(start, number + 1))
                rows = []
                start = number + 1
        if rows:
            yield self.table.frame(rows).set_axis(range(start, start + len(rows)))


def _key(row: Row, indices: list[int]) -> int:
    return hash(tuple(as_text(row[index]).strip() for index in indices))


class TextRows:
    """A table with a text a row. Each word gets a row with its text's other columns, and an empty text keeps one."""

    has_word_rows = False

    def __init__(self, table: Table, column: str) -> None:
        self.table = table
        self.column = column

    def count_words(self) -> int:
        return sum(len(words) for _, words in self._split_rows())

    def chunks(self) -> Iterator[Chunk]:
        rows: list[Row] = []
        texts: list[list[str]] = []
        texts_before = 0
        size = 0
        for row, words in self._split_rows():
            rows.append(row)
            texts.append(words)
            size += len(words)
            if size >= CHUNK:
                yield self._chunk(rows, texts, texts_before)
                texts_before += len(texts)
                rows, texts, size = [], [], 0
        if rows:
            yield self._chunk(rows, texts, texts_before)

    def _split_rows(self) -> Iterator[tuple[Row, list[str]]]:
        index = self.table.columns.index(self.column)
        for row in self.table.rows():
            text = as_text(row[index])
            check_length(text)
            yield row, [word for word in text.split() if visible(word)] or [""]

    def _chunk(self, rows: list[Row], texts: list[list[str]], texts_before: int) -> Chunk:
        text_of_word = np.repeat(np.arange(len(texts)), [len(words) for words in texts])
        frame = self.table.typed(self.table.frame(rows)).drop(columns=self.column)
        frame = frame.iloc[text_of_word].reset_index(drop=True)
        own_id = self.table.column_if_any("text_id")
        if own_id is None:
            frame = with_columns(frame, {"text_id": texts_before + 1 + text_of_word})
        else:
            frame = frame.rename(columns={own_id: "text_id"})
        positions = [position for words in texts for position in range(1, len(words) + 1)]
        all_words = pd.Series([word for words in texts for word in words], dtype=object)
        frame = with_columns(frame, {"position": positions, "word": all_words})
        return Chunk(frame, WordColumns("word", ["text_id"], "position", None), texts, np.arange(len(frame)))
