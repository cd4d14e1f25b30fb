"""The one step that decides what a table with a word a row is: which column plays which role, and the words' order.

Names suggest the roles, and the data must bear them out. Where it allows two readings, the error names the option.
"""

from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import islice, pairwise
from typing import NamedTuple

import pandas as pd

from ...errors import InputError, option
from ...tabular.cells import cells_as_text
from ...tabular.column_names import (
    CONDITIONS,
    COUNTERS,
    LAYOUT_PREFIXES,
    PARTICIPANT,
    POSITION,
    TEXT_ID,
    WHOLE_STIMULUS,
    WORD,
    column_key,
    is_among,
)
from ...tabular.reader import Table
from ..options import WordTableOptions
from .word_tables import WordColumns, describe

SHORTEST_TEXT = 3  # Shorter runs of rows are no sign of a text.


def named_roles(table: Table, options: WordTableOptions, needs_word: bool = True) -> WordColumns:
    """The roles that the options and the columns' names give."""
    text_id = [table.column(name) for name in options.text_id_column]
    if not text_id and (usual := table.find(TEXT_ID)):
        text_id = [usual]
    return WordColumns(
        word=table.require(WORD, options.word_column) if needs_word else table.find(WORD, options.word_column),
        text_id=text_id,
        position=table.find(POSITION, options.position_column),
        participant=table.find(PARTICIPANT, options.participant_column),
    )


def checked_roles(columns: WordColumns, rows: pd.DataFrame, options: WordTableOptions) -> WordColumns:
    """The roles, completed from rows that hold whole texts and checked against them."""
    if options.word_column is None and columns.word is not None:
        _refuse_missing_words(rows, columns.word)
    if options.trust_row_order:
        return columns
    if not options.text_id_column:
        columns = _with_condition(columns, rows)
    if columns.position is not None and columns.text_id:
        return columns
    return _checked_order(columns, rows.reset_index(drop=True), options)


class _Rows(NamedTuple):
    """A table's cells as text."""

    texts: pd.Series  # the name of each row's text
    words: pd.Series
    others: dict[str, pd.Series]  # the columns that have no role yet


def _checked_order(columns: WordColumns, frame: pd.DataFrame, options: WordTableOptions) -> WordColumns:
    """For a table that lacks a position or a text id: look for a column that counts the words, or that ends texts."""
    has_role = (columns.word, *columns.text_id)
    rows = _Rows(
        texts=columns.text_names(frame),
        words=pd.Series("", frame.index) if columns.word is None else cells_as_text(frame[columns.word]),
        others={name: frame[name].astype(str).fillna("") for name in frame if name not in has_role},
    )
    if columns.position is None:
        columns = _with_counter(columns, rows)
    if columns.word is None:
        return columns
    if columns.text_id and not options.text_id_column and is_among(columns.text_id[0], TEXT_ID.rarer_names):
        _refuse_texts_of_one_word(columns.text_id[0], rows)
    if columns.position is None:
        _refuse_another_order(rows)
    else:
        rows = _each_word_once(rows, columns, columns.positions(frame))
    _refuse_hidden_texts(columns, rows)
    return columns


def _each_word_once(rows: _Rows, columns: WordColumns, positions: pd.Series) -> _Rows:
    """One row for each word, in the order of its text."""
    order = (
        pd.DataFrame({"text": rows.texts, "place": positions}).drop_duplicates().sort_values(["text", "place"]).index
    )
    has_role = (columns.participant, columns.position)
    others = {name: cells[order] for name, cells in rows.others.items() if name not in has_role}
    return _Rows(rows.texts[order], rows.words[order], others)


def _or_trust() -> str:
    return f"If the rows are right as they stand, pass {option('trust_row_order', True)}."


def _refuse_texts_of_one_word(text_id: str, rows: _Rows) -> None:
    if len(rows.words) > 1 and rows.words.groupby(rows.texts).nunique().max() == 1:
        raise InputError(
            f"Column {text_id!r} makes each word a text of its own, without context. If that is meant, "
            f"name it with {option('text_id_column')}. Otherwise name the texts' column, or add one called text_id."
        )


def _refuse_missing_words(rows: pd.DataFrame, word: str) -> None:
    """`NA` is a word, unless another column of words has a real one there, as in Provo."""
    lacking = cells_as_text(rows[word]).isin(["", "NA"])
    for name in rows:
        if is_among(name, tuple(WORD.candidates())) and not cells_as_text(rows[name][lacking]).isin(["", "NA"]).all():
            raise InputError(
                f"Column {word!r} lacks words that column {name!r} has. Choose one with {option('word_column')}."
            )


def _with_condition(columns: WordColumns, rows: pd.DataFrame) -> WordColumns:
    """A condition is part of a text's identity if one place holds different words under different conditions."""
    conditions = [name for name in rows if is_among(name, CONDITIONS) and name not in columns.text_id]
    counters = [columns.position] if columns.position else list(filter(_has_counter_name, rows))
    if len(conditions) != 1 or not counters or columns.word is None:
        return columns
    finer = replace(columns, text_id=[*columns.text_id, *conditions])
    cells = cells_as_text(rows[counters[0]])
    words = cells_as_text(rows[columns.word])
    if _places(cells, columns.text_names(rows), words) is not None:
        return columns
    texts = finer.text_names(rows)
    places = _places(cells, texts, words)
    return finer if places is not None and places.groupby(texts).min().isin([0, 1]).all() else columns


def _has_counter_name(name: str) -> bool:
    return is_among(name, COUNTERS)


def _places(cells: pd.Series, texts: pd.Series, words: pd.Series) -> pd.Series | None:
    """A column as whole numbers, if each of them stands for one word of a text."""
    places = pd.to_numeric(cells, errors="coerce")
    if places.isna().any() or (places % 1 != 0).any():
        return None
    return places if words.groupby([texts, places]).nunique().max() == 1 else None


def _has_no_gaps(places: pd.Series, texts: pd.Series) -> bool:
    by_text = places.groupby(texts)
    return bool((by_text.max() - by_text.min() + 1 == by_text.nunique()).all())


def _runs_through(places: pd.Series, texts: pd.Series) -> bool:
    """Whether the count goes on from one text to the next, instead of starting again."""
    is_one_count = places.max() - places.min() + 1 == places.nunique() and texts.groupby(places).nunique().max() == 1
    return texts.nunique() > 1 and is_one_count and _has_no_gaps(places, texts)


def _with_counter(columns: WordColumns, rows: _Rows) -> WordColumns:
    """The roles with a column of a usual name as the position, if one does count the words."""
    texts, words, others = rows
    named = {name: _places(cells, texts, words) for name, cells in others.items() if _has_counter_name(name)}
    counters = {name: places for name, places in named.items() if places is not None}
    if not counters:
        return columns
    (name, places), *rivals = counters.items()
    for rival, theirs in rivals:
        if not places.groupby(texts).rank("dense").equals(theirs.groupby(texts).rank("dense")):
            raise InputError(
                f"Columns {name!r} and {rival!r} order the words differently. Pass {option('position_column')}."
            )
    return replace(columns, position=name, counts_through=_runs_through(places, texts))


def _refuse_another_order(rows: _Rows) -> None:
    """Without a position, the order of the rows must be that of the words."""
    texts, words, others = rows
    remedy = f"Name the column of each word's place in its text with {option('position_column')}. {_or_trust()}"
    same_text = texts == texts.shift()
    for name, cells in others.items():
        steps = pd.to_numeric(cells, errors="coerce").diff().dropna()
        belies_its_name = _has_counter_name(name) and texts.nunique() == 1 and (steps != 1).mean() > 0.5
        if belies_its_name or _counts_in_another_order(cells, texts, words) or _is_a_shuffled_counter(cells):
            raise InputError(f"Column {name!r} seems to count the words, and the rows are not in its order. {remedy}")

    if (~same_text).sum() > texts.nunique():
        returning = texts[~same_text & texts.duplicated()].iloc[0]
        raise InputError(f"The rows of {describe(returning)} do not stand together. {remedy}")
    pairs = same_text & (words != "")
    repeats = pairs & (words == words.shift())
    if repeats.sum() >= SHORTEST_TEXT and repeats.sum() > pairs.sum() / 3 and words.nunique() > 1:
        raise InputError(f"Words come several times in a row, as if once for each reader. {remedy}")
    letters = words.str.casefold().str.replace(r"\W", "", regex=True)
    for spelling in (words, letters):  # programs sort in either way
        differ = pairs & (spelling != spelling.shift())
        rising = (spelling > spelling.shift(fill_value=""))[differ]
        if len(rising) >= 5 and not 0.05 < rising.mean() < 0.95:
            raise InputError(f"The rows seem to be sorted by word. {remedy}")


def _counts_in_another_order(cells: pd.Series, texts: pd.Series, words: pd.Series) -> bool:
    places = _places(cells, texts, words)
    if places is None or not _has_no_gaps(places, texts) or places.nunique() < SHORTEST_TEXT:
        return False
    counts = places.groupby(texts).min().isin([0, 1]).all() or _runs_through(places, texts)
    is_vocabulary = (places - places.min() == pd.factorize(words)[0]).all()  # Each new word gets the next number.
    is_out_of_order = (places.diff()[texts == texts.shift()] != 1).any()
    return counts and not is_vocabulary and is_out_of_order


def _is_a_shuffled_counter(cells: pd.Series) -> bool:
    """This needs no text ids: every text has a first, a second and a third word, so those are equally common."""
    places = pd.to_numeric(cells, errors="coerce")
    if places.isna().any() or places.min() not in (0, 1):
        return False
    rows_at = places.value_counts().sort_index()
    is_counter = (
        len(rows_at) > SHORTEST_TEXT
        and (rows_at.index.diff()[1:] == 1).all()
        and rows_at.is_monotonic_decreasing
        and rows_at.iloc[0] == rows_at.iloc[SHORTEST_TEXT - 1] > 1
    )
    return is_counter and places.diff().isin([0, 1]).mean() < 0.5


def _refuse_hidden_texts(columns: WordColumns, rows: _Rows) -> None:
    """A column may cut the words into passages that are texts of their own, such as the conditions of an item."""
    texts, words, others = rows
    new_text = texts != texts.shift()
    for name, cells in others.items():
        if column_key(name).startswith(LAYOUT_PREFIXES):
            continue
        is_counter = _has_counter_name(name)
        changes = pd.to_numeric(cells, errors="coerce").diff() <= 0 if is_counter else cells != cells.shift()
        passage = (new_text | changes).cumsum()
        if passage.max() == new_text.sum() or passage.value_counts().median() < SHORTEST_TEXT:
            continue
        may_identify = is_counter or passage.max() == len(set(zip(texts, cells, strict=True)))  # no value comes back
        is_condition = is_among(name, CONDITIONS)
        if may_identify and (is_condition or not columns.text_id or _are_versions(passage, texts, words)):
            raise InputError(
                f"Column {name!r} cuts {'a text' if columns.text_id else 'the rows'} into passages that may be texts "
                f"of their own. Name all the columns that identify a text with {option('text_id_column')}. "
                f"{_or_trust()}"
            )


def _are_versions(passage: pd.Series, texts: pd.Series, words: pd.Series) -> bool:
    """Whether most passages share most of their words with the one before them in their text."""

    def likeness() -> Iterator[float]:
        passages = ((texts[part.index[0]], part.tolist()[:200]) for _, part in words.groupby(passage))
        for (text, one), (next_text, other) in pairwise(passages):
            if text == next_text:
                yield SequenceMatcher(None, one, other).ratio()

    return bool(pd.Series(islice(likeness(), 200)).median() >= 0.5)


def refuse_one_word_of_each_sentence(rows: pd.DataFrame, word: str) -> None:
    """Beside a column of sentences, a `word` column may hold each sentence's critical word and not all its words."""
    for name in [name for name in rows if is_among(name, WHOLE_STIMULUS)]:
        words_given = cells_as_text(rows[word]).groupby(cells_as_text(rows[name])).nunique()
        words_there = [max(len(set(text.split())), 1) for text in words_given.index]
        if (words_given / words_there).median() < 0.5:
            raise InputError(
                f"Column {word!r} holds only some of the words of column {name!r}, so they would lack their context. "
                f"Pass {option('text_column', name)} to score the sentences, or {option('word_column', word)} to score "
                "the rows alone."
            )
