"""Rebuilding texts from a table with a word a row, in which participants may repeat, reorder and omit words."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...errors import InputError, option
from ...tabular.cells import cells_as_text, numbers
from ..options import MAX_LAGS

OMITTED = "\ufffc"  # stands for a word that the table omits
_BETWEEN_IDS = "\x1f"  # in the name of a text that several columns identify


class RebuiltTexts(NamedTuple):
    texts: list[list[str]]  # the words of each
    word_of_row: np.ndarray  # for each row of the table, its word's index among the words of all texts in turn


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
        if not self.text_id:
            return pd.Series("", frame.index)
        first, *others = (cells_as_text(frame[name], required=True) for name in self.text_id)
        return first.str.cat(others, sep=_BETWEEN_IDS)

    def positions(self, frame: pd.DataFrame) -> pd.Series:
        """The place of each row in its text: as the table gives it, or else by the order of the rows, from 1."""
        if self.position is None:
            if self.participant is not None and cells_as_text(frame[self.participant]).nunique() > 1:
                raise InputError(
                    f"The words repeat for each {self.participant!r}, so the order of the rows does not give the "
                    f"texts. Name the column of each word's place in its text with {option('position_column')}."
                )
            return frame.groupby(self.text_names(frame), sort=False).cumcount() + 1
        places = numbers(frame[self.position], ".")
        wrong = places.isna() | (places % 1 != 0)
        if wrong.any():
            raise InputError(
                f"Column {self.position!r} holds {frame[self.position][wrong].iloc[0]!r}, not a whole number."
            )
        if self.counts_through:
            places = places - places.groupby(self.text_names(frame)).transform("min") + 1
        return places.astype(int)


def describe(name: str) -> str:
    return f"text {name.replace(_BETWEEN_IDS, ', ')!r}" if name else "the text"


def rebuild(
    frame: pd.DataFrame, columns: WordColumns, needs_context: bool = True, may_repeat: bool = False
) -> RebuiltTexts:
    """The texts of a word table. Two words at one place are an error, and so is a gap if the context is needed."""
    text_of_row, names = pd.factorize(columns.text_names(frame))
    rows = pd.DataFrame(
        {"text": text_of_row, "place": columns.positions(frame), "word": cells_as_text(frame[columns.word])}
    )
    words = rows.drop_duplicates().sort_values(["text", "place"], kind="stable")
    shares_place = words.duplicated(["text", "place"], keep=False)
    if shares_place.any():
        one, other = words[shares_place].head(2).itertuples()
        raise InputError(
            f"Position {one.place} of {describe(names[one.text])} has both {one.word!r} and {other.word!r}. "
            f"If these are different texts, name all the columns that identify one with {option('text_id_column')}."
        )

    first_position = min(words.place.min(), 1)
    place_without_gaps = words.groupby("text").cumcount() + first_position
    omitted_so_far = words.place - place_without_gaps
    if needs_context and omitted_so_far.any():
        row = omitted_so_far.ne(0).idxmax()
        raise InputError(
            f"No row has position {place_without_gaps[row]} of {describe(names[words.text[row]])}, so the context of "
            "later words is unknown. Positions count from 0 or 1 in each text. A fit of reading times can take "
            f"the whole texts from {option('stimuli')}."
        )

    texts, slot_of_word = _with_placeholders(words, omitted_so_far)
    if columns.position is None and not may_repeat:
        for name, text in zip(names, texts, strict=True):
            _refuse_repetition(name, text)
    word_of_row = rows.groupby(["text", "place"]).ngroup().to_numpy()
    return RebuiltTexts(texts, slot_of_word[word_of_row])


def _with_placeholders(words: pd.DataFrame, omitted_so_far: pd.Series) -> tuple[list[list[str]], np.ndarray]:
    """The texts, and where each word stands among them. Omitted words leave placeholders, which no lag may cross."""
    omitted_before = omitted_so_far.groupby(words.text).diff().fillna(omitted_so_far)
    slots = omitted_before.clip(0, MAX_LAGS).to_numpy(int) + 1
    slot_of_word = slots.cumsum() - 1
    all_words = np.array([OMITTED] * slots.sum(), object)
    all_words[slot_of_word] = words.word
    text_starts = np.flatnonzero(np.diff(words.text.to_numpy().repeat(slots))) + 1
    return [part.tolist() for part in np.split(all_words, text_starts)], slot_of_word


def _refuse_repetition(name: str, words: list[str]) -> None:
    """A text that is one passage several times over is the rows of several participants."""
    joined = "\0".join(words) + "\0"
    period = (joined + joined).find(joined, 1)  # the least shift under which the text equals itself
    passage = joined[:period]
    if len(passage) < len(joined) and len(set(passage.split("\0"))) > 4:
        raise InputError(
            f"In {describe(name)}, the same {passage.count(chr(0))} words come {len(joined) // len(passage)} times "
            f"over. If these are several readings of it, pass {option('participant_column')} and "
            f"{option('position_column')}."
        )
