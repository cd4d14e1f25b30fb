"""Rebuilding texts from a table with a word a row, in which participants may repeat, reorder and omit words."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...errors import InputError
from ...tabular.cells import Row, as_text, cells_as_text, numbers
from ...tabular.reader import Table
from ..options import MAX_LAGS

OMITTED = "\ufffc"  # stands for a word that the table omits
CHUNK = 20_000  # rows


class Texts(NamedTuple):
    words: list[list[str]]  # of each text
    rows: np.ndarray  # for each row of the table, its word's index among the words of all texts in turn


@dataclass
class WordColumns:
    word: str | None
    text_id: list[str]
    position: str | None
    participant: str | None
    counts_through: bool = False  # whether the position goes on from text to text, instead of starting again

    def described(self) -> str:
        roles = {
            "words": self.word,
            "texts": " and ".join(map(str, self.text_id)) or "all rows as one",
            "order": self.position or "that of the rows",
            "readers": self.participant,
        }
        return "; ".join(f"{role}: {name}" for role, name in roles.items() if name)

    def text_names(self, frame: pd.DataFrame) -> pd.Series:
        """The text of each row, as a string."""
        parts = [cells_as_text(frame[name], required=True) for name in self.text_id]
        return parts[0].str.cat(parts[1:], sep="\x1f") if parts else pd.Series("", frame.index)

    def positions(self, frame: pd.DataFrame) -> pd.Series:
        """The place of each row in its text: as the table gives it, or else by the order of the rows, from 1."""
        if self.position is None:
            if self.participant is not None and cells_as_text(frame[self.participant]).nunique() > 1:
                raise InputError(
                    f"The words repeat for each {self.participant!r}, so the order of the rows does not give the "
                    "texts. Name the column of each word's place in its text with --position-column."
                )
            return frame.groupby(self.text_names(frame), sort=False).cumcount() + 1
        places = numbers(frame[self.position], ".")
        if (wrong := places.isna() | (places % 1 != 0)).any():
            raise InputError(
                f"Column {self.position!r} holds {frame[self.position][wrong].iloc[0]!r}, not a whole number."
            )
        if self.counts_through:
            places = places - places.groupby(self.text_names(frame)).transform("min") + 1
        return places.astype(int)


def describe(name: str) -> str:
    return f"text {name.replace(chr(31), ', ')!r}" if name else "the text"


def rebuild(frame: pd.DataFrame, columns: WordColumns, needs_context: bool = True) -> Texts:
    """The texts of a word table. Two words at one place are an error, and so is a gap if the context is needed."""
    codes, names = pd.factorize(columns.text_names(frame))
    places = pd.DataFrame(
        {"text": codes, "place": columns.positions(frame), "word": cells_as_text(frame[columns.word])}
    )
    distinct = places.drop_duplicates().sort_values(["text", "place"], kind="stable")
    if (twice := distinct.duplicated(["text", "place"], keep=False)).any():
        one, other = distinct[twice].head(2).itertuples()
        raise InputError(
            f"Position {one.place} of {describe(names[one.text])} has both {one.word!r} and {other.word!r}. "
            "If these are different texts, name all the columns that identify one with --text-id-column."
        )
    expected = distinct.groupby("text").cumcount() + min(distinct.place.min(), 1)
    if needs_context and (gaps := distinct.place != expected).any():
        raise InputError(
            f"No row has position {expected[gaps].iloc[0]} of {describe(names[distinct.text[gaps].iloc[0]])}, so the "
            "context of later words is unknown. Positions count from 0 or 1 in each text. `reading-times` can take "
            "the whole texts from --stimuli."
        )
    # Each word comes after as many placeholders as the table omits words there, as far as a lag can reach.
    omitted = (distinct.place - expected).groupby(distinct.text).diff().fillna(distinct.place - expected)
    room = omitted.clip(0, MAX_LAGS).to_numpy(int) + 1
    index = room.cumsum() - 1
    all_words = np.array([OMITTED] * (index[-1] + 1), object)
    all_words[index] = distinct.word
    starts = np.flatnonzero(np.diff(distinct.text.to_numpy().repeat(room))) + 1
    words = [part.tolist() for part in np.split(all_words, starts)]
    for name, text in zip(names, words, strict=True) if columns.position is None else ():
        _refuse_repetition(name, text)
    return Texts(words, index[places.groupby(["text", "place"]).ngroup().to_numpy()])


def _refuse_repetition(name: str, words: list[str]) -> None:
    """A text that is one passage several times over is the rows of several participants."""
    joined = "\0".join(words) + "\0"
    passage = joined[: (joined + joined).find(joined, 1)]
    if len(passage) < len(joined) and len(set(passage.split("\0"))) > 4:
        raise InputError(
            f"In {describe(name)}, the same {passage.count(chr(0))} words come {len(joined) // len(passage)} times "
            "over. If these are several readings of it, pass --participant-column and --position-column."
        )


def whole_text_chunks(table: Table, columns: WordColumns) -> Iterator[pd.DataFrame]:
    """The rows in order, in chunks that split no text. They are small if each text's rows stand together."""
    indices = [table.columns.index(name) for name in columns.text_id]

    def keyed() -> Iterator[tuple[int, int, Row]]:
        for number, row in enumerate(table.rows()):
            yield number, hash(tuple(as_text(row[index]).strip() for index in indices)), row

    last_rows = {key: number for number, key, _ in keyed()}
    rows, end = [], 0
    for number, key, row in keyed():
        rows.append(row)
        end = max(end, last_rows.get(key, 0))
        if number == end and len(rows) >= CHUNK:
            yield table.frame(rows).set_axis(range(number + 1 - len(rows), number + 1))
            rows = []
    if rows:
        yield table.frame(rows).set_axis(range(end + 1 - len(rows), end + 1))
