"""A table of reading times, aligned with the predictors of each of its words."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import regex

from ...common.messages import log
from ...errors import InputError
from ...tabular.cells import cells_as_text, numbers, visible
from ...tabular.reader import Source, Table
from ..lm.word_roles import TEXT_COLUMNS, WORD_NAMES, checked_roles, named_roles, refuse_one_word_of_each_sentence
from ..lm.word_tables import OMITTED, WordColumns, describe, rebuild
from ..options import ReadingTimeOptions
from . import paper_exclusions
from . import units as measures

TIME_COLUMNS = ("time", "rt", "reading_time")
_FINAL_MARK = regex.compile(r"""[.!?。！？]["'\p{Pe}\p{Pf}]*$""")
_ABBREVIATION = regex.compile(r"\p{P}*(Mr|Mrs|Ms|Dr|St|Prof|(?!I)\p{Lu}|(\p{L}\.)+\p{L})\.")  # a title, J., U.S., e.g.
_LOWER_CASE = regex.compile(r"\p{P}*\p{Ll}")
_PUNCTUATED = regex.compile(r"^\p{P}|\p{P}$")


class ReadingData:
    """The rows of a table, and the words of its texts.

    Attributes:
        texts: each text's words.
        words: a row for each of those words in turn, with its text and its predictors. Surprisals are added to it.
        word_of_row: for each row of the table, its word's index in `words`.
    """

    def __init__(self, source: Source, options: ReadingTimeOptions, needs_context: bool = True) -> None:
        self.options = options
        options.check_formats([source, options.stimuli])
        if not options.surprisal_column:
            options.refuse(["unit", "log_probabilities"], "without a --surprisal-column")
        if options.frequency_column:
            options.refuse(["language"], "beside --frequency-column")
        word_names = [options.word_column] if options.word_column else WORD_NAMES
        table = Table(source, options.time_column or [*word_names, *TIME_COLUMNS], options)
        columns = named_roles(table, options, needs_word=options.stimuli is None)
        names = [table.require(name, [], "--time-column") for name in options.time_column]
        if not names:  # Natural Stories has its means both alone and beside each reader's time.
            usual = table.find(None, TIME_COLUMNS, "--time-column") or table.find(None, ["meanItemRT"], "--time-column")
            names = [table.require(usual, TIME_COLUMNS, "--time-column")]
        self.table, self.frame = table, _rows_of(table)
        if needs_context and options.word_column is None and options.stimuli is None:
            refuse_one_word_of_each_sentence(table, self.frame, str(columns.word))
        columns = checked_roles(columns, self.frame, options)
        self.times = {
            name: measures.milliseconds(numbers(self.frame[name], options.decimal), options) for name in names
        }
        self.participants = np.zeros(len(self.frame), int)
        if columns.participant is not None:
            self.participants = pd.factorize(cells_as_text(self.frame[columns.participant], required=True))[0]
        self.has_participants = bool(self.participants.max() > 0)
        self.lags = options.lags if options.lags is not None else 2 if self.has_participants else 3
        self.log_times = options.log_times
        if self.log_times is None:
            self.log_times = self.has_participants and options.time_unit != "other"
        if self.log_times:
            options.refuse(["keep_zero_times"], "to log times, since 0 has no logarithm. Pass --no-log-times too")

        if options.stimuli is None:
            self.texts, self.word_of_row = rebuild(self.frame, columns, needs_context)
            self._sources = [(table, self.frame, self.word_of_row)]
        else:
            self._use_stimuli(options.stimuli, table, replace(columns, counts_through=False))
        if columns.participant is None and len(set(self.word_of_row)) < len(self.word_of_row):
            raise InputError(
                "Some words have several rows. Name the column of their readers with --participant-column."
            )
        needs_sentences = self.has_participants or options.exclude_sentence_edges or options.convention == "paper"
        if needs_sentences and any(map(_may_omit_a_sentence_end, self.texts)):
            raise InputError(
                f"{table.name} omits words that may end sentences, and this analysis needs to know where those end. "
                "Give the whole texts with --stimuli."
            )
        self.words = self._describe_words()
        self._before_lags: list[paper_exclusions.Exclusion] = []
        if options.convention == "paper":
            row_words, times = self._all_words()[self.word_of_row], pd.DataFrame(self.times)
            self._before_lags += paper_exclusions.before_lags(table, self.frame, row_words, times, options)
        readers = f"{self.participants.max() + 1} participants" if self.has_participants else "word means"
        frequencies = options.frequency_column or f"wordfreq's {options.language or 'en'}"
        roles = f"{columns.described()}; times: {', '.join(names)}; frequencies: {frequencies}"
        log.info("Reading %s (%s). It starts: %r.", table.name, roles, " ".join(self.texts[0][:8]))
        log.info("Read %d texts with %s words, as %s.", len(self.texts), f"{len(self.words):,}", readers)
        self.surprisals: list[str] = []
        for name in options.surprisal_column:
            self.add_surprisal(name, measures.bits(name, self._word_values(name), self._stated_units(name), options))

    def _stated_units(self, name: str) -> set[str]:
        """What a table that `surprisal` wrote says of one of its columns."""
        stated: set[str] = set()
        for table, frame, _ in self._sources:
            column = table.find(None, [f"{name.removesuffix('_uncorrected')}_unit"], "a table with one such column")
            if column is not None:
                stated |= set(cells_as_text(frame[column])) & {"bits", "nats"}
        return stated

    def _use_stimuli(self, path: str, table: Table, columns: WordColumns) -> None:
        if columns.position is None:
            raise InputError("With --stimuli, the reading times need a --position-column.")
        stimuli = _as_words(
            Table(path, [self.options.word_column or "word", *TEXT_COLUMNS], self.options), self.options
        )
        find = stimuli.require
        theirs = WordColumns(
            find(self.options.word_column, ["word"], "--word-column"),
            [find(name, [], "--text-id-column") for name in columns.text_id],
            stimuli.find(None, [columns.position], "--position-column"),
            None,
        )
        if theirs.position is None and columns.word is None:  # nothing would show that they count from 0 or from 1
            raise InputError(f"{path} needs a column {columns.position!r} too, since the reading times have no words.")
        frame = _rows_of(stimuli)
        self.texts, word_of_stimulus = rebuild(frame, theirs)
        known = pd.Series(
            word_of_stimulus, pd.MultiIndex.from_arrays([theirs.text_names(frame), theirs.positions(frame)])
        )
        wanted = pd.MultiIndex.from_arrays([columns.text_names(self.frame), columns.positions(self.frame)])
        found = known[~known.index.duplicated()].reindex(wanted)
        if found.isna().any():
            name, place = found.index[found.isna()][0]
            raise InputError(f"{path} has no position {place} in {describe(name)}.")
        self.word_of_row = found.to_numpy(int)
        if columns.word is not None:
            ours, expected = cells_as_text(self.frame[columns.word]).to_numpy(), self._all_words()[self.word_of_row]
            for row in np.flatnonzero(ours != expected)[:1]:
                name, place = wanted[row]
                raise InputError(
                    f"Position {place} of {describe(name)} is {ours[row]!r}, but {expected[row]!r} in {path}."
                )
        self._sources = [(stimuli, frame, word_of_stimulus), (table, self.frame, self.word_of_row)]

    def _all_words(self) -> np.ndarray:
        return np.array([word for text in self.texts for word in text], object)

    def _word_values(self, name: str) -> np.ndarray:
        """A column of numbers that belong to words, from the stimuli if they have it."""
        holders = (source for source in self._sources if source[0].find(None, [name], "its exact name"))
        table, frame, word_of_row = next(holders, self._sources[-1])
        by_word = numbers(frame[table.require(name, [], "")], self.options.decimal).groupby(word_of_row)
        if (differ := by_word.max() - by_word.min() > 1e-9).any():
            raise InputError(
                f"Column {name!r} differs between rows of the word {self._all_words()[differ.idxmax()]!r}."
            )
        return by_word.first().reindex(range(sum(map(len, self.texts)))).to_numpy()

    def _describe_words(self) -> pd.DataFrame:
        words, name = np.array(list(map(visible, self._all_words())), object), self.options.frequency_column
        frame = pd.DataFrame({"text": np.repeat(np.arange(len(self.texts)), [len(text) for text in self.texts])})
        frame["length"] = [len(regex.findall(r"\X", word)) for word in words]  # characters as a reader counts them
        frame["frequency"] = (
            self._word_values(name) if name else measures.zipf_frequencies(words, self.options.language)
        )
        frame.loc[words == OMITTED, "frequency"] = np.nan  # so that no lag crosses it
        frame["punctuated"] = [bool(_PUNCTUATED.search(word)) for word in words]
        frame["ends"] = [
            ends for _, text in pd.Series(words).groupby(frame.text) for ends in _sentence_ends(text.tolist())
        ]
        frame = frame[frame.length > 0]  # a blank word is no word, so lags pass over it
        sentences = frame.groupby(frame.groupby("text").ends.shift(fill_value=True).cumsum())
        frame["sentence_position"] = sentences.cumcount() + 1
        frame["edge"] = (frame.sentence_position == 1) | (sentences.cumcount(ascending=False) == 0)
        return frame

    def add_surprisal(self, name: str, bits: np.ndarray) -> None:
        self.surprisals.append(name)
        self.words[f"surprisal_{name}"] = bits[self.words.index]

    def lagged(self, *names: str) -> pd.DataFrame:
        """Each row's predictors at lags 0 to `lags`. Our lags stay inside a text, and come before any exclusion."""
        if self.options.convention == "paper":
            return self._lagged_as_paper(names)
        return self.by_row(self._shifted(self.words.groupby("text"), names))

    def _lagged_as_paper(self, names: Sequence[str]) -> pd.DataFrame:
        """Lags inside a sentence, among the rows that each reader has left after the paper's first exclusions."""
        sentences = (self.words.sentence_position == 1).cumsum()
        rows = self.by_row(self.words.assign(sentence=sentences)).assign(
            reader=self.participants, word=self.word_of_row
        )
        dropped = np.any([mask for _, mask in self._before_lags], axis=0)
        left = rows[~dropped].sort_values("word", kind="stable")
        if left.duplicated(["reader", "word"]).any():
            raise InputError("The paper's lags need one row for each participant and word, and some words have more.")
        return self._shifted(left.groupby(["reader", "sentence"]), names).reindex(rows.index)

    def _shifted(self, groups: Any, names: Sequence[str]) -> pd.DataFrame:
        lags = range(self.lags + 1)
        return pd.DataFrame({f"{name}_lag{lag}": groups[name].shift(lag) for name in names for lag in lags})

    def by_row(self, by_word: pd.DataFrame | pd.Series) -> pd.DataFrame:
        return by_word.reindex(self.word_of_row).reset_index(drop=True)

    def baseline(self) -> pd.DataFrame:
        if self.has_participants:
            return self.lagged("length", "frequency").assign(
                sentence_position=self.by_row(self.words.sentence_position)
            )
        self.words["length_by_frequency"] = self.words.length * self.words.frequency
        return self.lagged("length", "frequency", "length_by_frequency")

    def exclusions(self, times: np.ndarray, predictors: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
        """Each reason to drop rows, in the order in which they apply."""
        options = self.options
        yield from self._before_lags
        yield "no time", np.isnan(times)
        if self.log_times or (options.time_unit != "other" and not options.keep_zero_times):
            yield "time of 0 or less", times <= 0
        elif options.time_unit != "other":
            yield "time below 0", times < 0
        if options.min_time is not None:
            yield f"time below {options.min_time:g}", times < options.min_time
        if options.max_time is not None:
            yield f"time above {options.max_time:g}", times > options.max_time
        if options.exclude_sentence_edges:
            yield "sentence edge", self.by_row(self.words.edge).eq(True).to_numpy()
        if options.exclude_punctuation:
            yield "punctuation", self.by_row(self.words.punctuated).eq(True).to_numpy()
        yield "no predictor at some lag", predictors.isna().any(axis=1).to_numpy()
        if options.convention == "paper":
            yield paper_exclusions.after_lags(predictors[[f"surprisal_{name}_lag0" for name in self.surprisals]])


def _as_words(table: Table, options: ReadingTimeOptions) -> Table:
    """A table with a word a row, out of one that may have a sentence or a text a row."""
    if table.find(options.word_column, ["word"], "--word-column"):
        return table
    column, rows = table.require(None, TEXT_COLUMNS, "--word-column"), _rows_of(table)
    words = rows.drop(columns=column).assign(word=cells_as_text(rows[column]).str.split()).explode("word")
    split = Table(words.dropna(subset="word"), ["word"], options)
    split.name = table.name
    return split


def _rows_of(table: Table) -> pd.DataFrame:
    frame = table.frame()
    if frame.empty:
        raise InputError(f"{table.name} has no rows.")
    return frame


def _may_omit_a_sentence_end(words: list[str]) -> bool:
    """Only one omitted word before a word in lower case, in a text with capitals, surely ends no sentence."""
    after_gaps = [following for word, following in pairwise(words) if word == OMITTED]
    has_capitals = any(word != word.lower() for word in words)
    return any(not has_capitals or not _LOWER_CASE.match(word) for word in after_gaps)


def _sentence_ends(words: list[str]) -> list[bool]:
    """Whether each word ends a sentence. In a text with capitals, the next must not start in lower case."""
    has_capitals = any(word != word.lower() for word in words)
    goes_on = [has_capitals and bool(_LOWER_CASE.match(word)) for word in words[1:]] + [False]
    return [
        bool(_FINAL_MARK.search(word)) and not _ABBREVIATION.fullmatch(word) and not lower
        for word, lower in zip(words, goes_on, strict=True)
    ]
