"""The one step that decides what a table with a word a row is: which column plays which role, and the words' order.

Names suggest the roles, and the data must bear them out. Where it allows two readings, the error names the option.
"""

from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import islice, pairwise

import pandas as pd

from ...errors import InputError
from ...tabular.cells import cells_as_text
from ...tabular.reader import Table, column_key
from ..options import WordTableOptions
from .word_tables import WordColumns, describe

# Each role's names, in tiers. A later tier counts only if no column has a name from an earlier one.
WORD = (("word",), ("ia_label",))
WORD_NAMES = tuple(name for tier in WORD for name in tier)
TEXT_COLUMNS = ("text", "sentence")
TEXT_ID = (
    ("text_id",),
    ("item", "item_id", "item_nr", "item_number", "story", "story_id", "passage", "passage_id", "text_nr", "doc_id"),
)
PARTICIPANT = (
    ("participant", "participant_id", "subject", "subject_id", "subj", "worker_id"),
    ("subject_nr", "subj_id", "participant_nr", "pp_nr", "subid", "reader", "reader_id", "recording_session_label"),
)
POSITION = (
    *("word_number", "word_nr", "word_num", "word_no", "word_index", "word_idx", "word_pos", "word_position"),
    *("zone", "wnum", "ianum", "ia_id"),
)
CONDITION = ("condition", "cond")
LAYOUT = ("line", "page", "screen", "region")  # These cut a text without ending it.
SHORTEST_TEXT = 3  # Shorter runs of rows are no sign of a text.
_TRUST = "If the rows are right as they stand, pass --trust-row-order."


def named_roles(table: Table, options: WordTableOptions, needs_word: bool = True) -> WordColumns:
    """The roles that the options and the columns' names give."""
    word = _find(table, options.word_column, WORD, "--word-column")
    if needs_word and word is None:
        table.require(None, WORD[0], "--word-column")
    text_id = [table.require(name, [], "--text-id-column") for name in options.text_id_column]
    if not text_id and (usual := _find(table, None, TEXT_ID, "--text-id-column")):
        text_id = [usual]
    position = table.find(options.position_column, ["position"], "--position-column")
    participant = _find(table, options.participant_column, PARTICIPANT, "--participant-column")
    return WordColumns(word, text_id, position, participant)


def _find(table: Table, chosen: str | None, tiers: tuple[tuple[str, ...], ...], option: str) -> str | None:
    return next(filter(None, (table.find(chosen, names, option) for names in tiers)), None)


def checked_roles(columns: WordColumns, rows: pd.DataFrame, options: WordTableOptions) -> WordColumns:
    """The roles, completed from rows that hold whole texts and checked against them."""
    if options.word_column is None and columns.word is not None:
        _refuse_missing_words(rows, columns.word)
    if options.trust_row_order:
        return columns
    if not options.text_id_column:
        columns = _with_condition(columns, rows)
    if columns.position is not None:
        return columns
    rows = rows.reset_index(drop=True)
    texts = columns.text_names(rows)
    words = pd.Series("", rows.index) if columns.word is None else cells_as_text(rows[columns.word])
    others = {name: rows[name].astype(str).fillna("") for name in rows if name not in (columns.word, *columns.text_id)}
    is_guessed = columns.text_id and not options.text_id_column and column_key(columns.text_id[0]) != "textid"
    if is_guessed and len(rows) > 1 and words.groupby(texts).nunique().max() == 1 and columns.word is not None:
        raise InputError(
            f"Column {columns.text_id[0]!r} makes each word a text of its own, without context. If that is meant, "
            "name it with --text-id-column. Otherwise name the texts' column, or add one called text_id."
        )
    columns = _named_counter(columns, others, texts, words) or columns
    if columns.word is None:
        return columns
    if columns.position is None:
        _refuse_another_order(others, texts, words)
    else:  # Take each word once, in the order of its text.
        places = pd.DataFrame({"text": texts, "place": columns.positions(rows)})
        order = places.drop_duplicates().sort_values(["text", "place"]).index
        others = {
            name: cells[order] for name, cells in others.items() if name not in (columns.participant, columns.position)
        }
        texts, words = texts[order], words[order]
    _refuse_hidden_texts(columns, others, texts, words)
    return columns


def _refuse_missing_words(rows: pd.DataFrame, word: str) -> None:
    """`NA` is a word, unless another column of words has a real one there, as in Provo."""
    lacking = cells_as_text(rows[word]).isin(["", "NA"])
    for name in (name for name in rows if column_key(name) in map(column_key, WORD_NAMES)):
        if not cells_as_text(rows[name][lacking]).isin(["", "NA"]).all():
            raise InputError(f"Column {word!r} lacks words that column {name!r} has. Choose one with --word-column.")


def _with_condition(columns: WordColumns, rows: pd.DataFrame) -> WordColumns:
    """A condition is part of a text's identity if one place holds different words under different conditions."""
    conditions = [name for name in rows if column_key(name) in CONDITION and name not in columns.text_id]
    counters = [columns.position] if columns.position else list(filter(_has_counter_name, rows))
    if len(conditions) != 1 or not counters or columns.word is None:
        return columns
    finer = replace(columns, text_id=[*columns.text_id, *conditions])
    cells, words = cells_as_text(rows[counters[0]]), cells_as_text(rows[columns.word])
    if _places(cells, columns.text_names(rows), words) is not None:
        return columns
    places = _places(cells, texts := finer.text_names(rows), words)
    return finer if places is not None and places.groupby(texts).min().isin([0, 1]).all() else columns


def _has_counter_name(name: str) -> bool:
    return column_key(name) in map(column_key, POSITION)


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


def _named_counter(
    columns: WordColumns, others: dict[str, pd.Series], texts: pd.Series, words: pd.Series
) -> WordColumns | None:
    """The roles with a column of a usual name as the position, if one does count the words."""
    named = {name: _places(cells, texts, words) for name, cells in others.items() if _has_counter_name(name)}
    counters = {name: places for name, places in named.items() if places is not None}
    if not counters:
        return None
    (name, places), *rivals = counters.items()
    for rival, theirs in rivals:
        if not places.groupby(texts).rank("dense").equals(theirs.groupby(texts).rank("dense")):
            raise InputError(f"Columns {name!r} and {rival!r} order the words differently. Pass --position-column.")
    return replace(columns, position=name, counts_through=_runs_through(places, texts))


def _refuse_another_order(others: dict[str, pd.Series], texts: pd.Series, words: pd.Series) -> None:
    """Without a position, the order of the rows must be that of the words."""
    remedy = f"Name the column of each word's place in its text with --position-column. {_TRUST}"
    same_text = texts == texts.shift()
    for name, cells in others.items():
        places = _places(cells, texts, words)
        if places is None or not _has_no_gaps(places, texts):
            continue
        counts = places.groupby(texts).min().isin([0, 1]).all() or _runs_through(places, texts)
        is_vocabulary = (places - places.min() == pd.factorize(words)[0]).all()  # each new word gets the next number
        if counts and not is_vocabulary and places.nunique() >= SHORTEST_TEXT and (places.diff()[same_text] != 1).any():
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


def _refuse_hidden_texts(
    columns: WordColumns, others: dict[str, pd.Series], texts: pd.Series, words: pd.Series
) -> None:
    """A column may cut the words into passages that are texts of their own, such as the conditions of an item."""
    new_text = texts != texts.shift()
    for name, cells in others.items():
        if column_key(name).startswith(LAYOUT):
            continue
        is_counter = _has_counter_name(name)
        changes = pd.to_numeric(cells, errors="coerce").diff() <= 0 if is_counter else cells != cells.shift()
        passage = (new_text | changes).cumsum()
        if passage.max() == new_text.sum() or passage.value_counts().median() < SHORTEST_TEXT:
            continue
        may_identify = is_counter or passage.max() == len(set(zip(texts, cells, strict=True)))  # no value comes back
        is_condition = column_key(name) in CONDITION
        if may_identify and (is_condition or not columns.text_id or _are_versions(passage, texts, words)):
            raise InputError(
                f"Column {name!r} cuts {'a text' if columns.text_id else 'the rows'} into passages that may be texts "
                f"of their own. Name all the columns that identify a text with --text-id-column. {_TRUST}"
            )


def _are_versions(passage: pd.Series, texts: pd.Series, words: pd.Series) -> bool:
    """Whether most passages share most of their words with the one before them in their text."""

    def likeness() -> Iterator[float]:
        passages = ((texts[part.index[0]], part.tolist()[:200]) for _, part in words.groupby(passage))
        for (text, one), (next_text, other) in pairwise(passages):
            if text == next_text:
                yield SequenceMatcher(None, one, other).ratio()

    return bool(pd.Series(islice(likeness(), 200)).median() >= 0.5)


def refuse_one_word_of_each_sentence(table: Table, rows: pd.DataFrame, word: str) -> None:
    """Beside a column of sentences, a `word` column may hold each sentence's critical word and not all its words."""
    for name in (name for name in table.columns if column_key(name) in (*TEXT_COLUMNS, "stimulus")):
        words_given = cells_as_text(rows[word]).groupby(cells_as_text(rows[name])).nunique()
        words_there = [max(len(set(text.split())), 1) for text in words_given.index]
        if (words_given / words_there).median() < 0.5:
            raise InputError(
                f"Column {word!r} holds only some of the words of column {name!r}, so they would lack their context. "
                f"Pass --text-column {name} to score the sentences, or --word-column {word} to score the rows alone."
            )
