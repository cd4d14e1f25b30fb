"""A table of reading times, aligned with the words of its texts."""

import numpy as np
import pandas as pd

from ...common.messages import log
from ...errors import InputError, option
from ...tabular.cells import cells_as_text, numbers
from ...tabular.column_names import TIME, WORD, column_key
from ...tabular.reader import Source, open_table
from ..lm.word_roles import checked_roles, named_roles, refuse_one_word_of_each_sentence
from ..lm.word_tables import WordColumns, rebuild
from ..options import ReadingTimeOptions
from . import units
from .row_filter import meets
from .stimuli import WordSource, all_rows, read_stimuli
from .words import all_words, as_seen, describe_words, may_omit_a_sentence_end


class ReadingData:
    """The rows of a table, and the words of its texts.

    Args:
        needs_context: whether a model is to score the texts, which must then be complete.

    Attributes:
        frame: the table's rows.
        times: each time column, in ms.
        participants: each row's reader, counted from 0.
        texts: each text's words.
        words: a row for each of those words in turn, with its predictors. Surprisals are added to it.
        word_of_row: for each row of the table, its word's index in `words`.
        surprisals: the names of the surprisals in `words`.
        replicates: for a noisy model, [replicates, words]: its surprisals without each part of its samples.
        meets: for each condition of `where`, whether each row does.
        lagged_covariates: their names in `words`.
    """

    def __init__(self, source: Source, options: ReadingTimeOptions, needs_context: bool = True) -> None:
        _refuse_idle_options(source, options)
        self.options = options
        self.table = open_table(
            source, options.time_column or [*WORD.candidates(options.word_column), *TIME.names], options
        )
        columns = named_roles(self.table, options, needs_word=options.stimuli is None)
        time_columns = [self.table.column(name) for name in options.time_column] or [self.table.require(TIME)]
        self.frame = all_rows(self.table)
        if needs_context and options.word_column is None and options.stimuli is None:
            refuse_one_word_of_each_sentence(self.frame, str(columns.word))
        columns = checked_roles(columns, self.frame, options)

        self.times = {
            name: units.milliseconds(numbers(self.frame[name], options.decimal), options) for name in time_columns
        }
        self.meets = {text: meets(text, self.table, self.frame, options.decimal) for text in options.where}
        self._read_participants(columns)
        self._read_texts(columns, needs_context)
        self.words = describe_words(as_seen(self.texts), self._frequencies())
        self._say_what_was_read(columns)

        self.lagged_covariates = [f"covariate_{name}" for name in options.lagged_covariate]
        for name, column in zip(options.lagged_covariate, self.lagged_covariates, strict=True):
            self.words[column] = self._word_values(name)[self.words.index]
        predictors = [*options.covariate, *options.lagged_covariate, *dict.fromkeys(options.surprisal_column)]
        keys = list(map(column_key, predictors))
        for name in predictors:
            if keys.count(column_key(name)) > 1:
                raise InputError(f"Column {name!r} is named twice as a covariate or a surprisal, and can be only one.")
        for name in (*options.covariate, *options.lagged_covariate):
            if self.table.column_if_any(name) in self.times:
                raise InputError(f"Column {name!r} holds the times that are fitted, so it cannot be a covariate.")

        self.replicates: dict[str, np.ndarray] = {}
        self.surprisals: list[str] = []
        for name in options.surprisal_column:
            self.add_surprisal(name, units.bits(name, self._word_values(name), self._stated_units(name), options))

    def add_surprisal(self, name: str, bits: np.ndarray) -> None:
        self.surprisals.append(name)
        self.words[f"surprisal_{name}"] = bits[self.words.index]

    def by_row(self, by_word: pd.DataFrame | pd.Series) -> pd.DataFrame:
        return by_word.reindex(self.word_of_row).reset_index(drop=True)

    def _read_participants(self, columns: WordColumns) -> None:
        """With several participants, the defaults are those of the paper's regression."""
        options = self.options
        self.participants = np.zeros(len(self.frame), int)
        if columns.participant is not None:
            self.participants = pd.factorize(cells_as_text(self.frame[columns.participant], required=True))[0]
        self.has_participants = bool(self.participants.max() > 0)

        default_lags = 2 if self.has_participants else 3
        self.lags = default_lags if options.lags is None else options.lags
        logs_by_default = self.has_participants and options.time_unit != "other"
        self.log_times = logs_by_default if options.log_times is None else options.log_times
        if self.log_times:
            reason = f"to log times, since 0 has no logarithm. Pass {option('log_times', False)} too"
            options.refuse(["keep_zero_times"], reason)

    def _read_texts(self, columns: WordColumns, needs_context: bool) -> None:
        options = self.options
        self._sources = []  # the tables that may hold a column of the words' values, the stimuli first
        if options.stimuli is None:
            self.texts, self.word_of_row = rebuild(self.frame, columns, needs_context, options.trust_row_order)
        else:
            stimuli = read_stimuli(options.stimuli, self.frame, columns, options)
            self.texts = stimuli.texts
            self.word_of_row = stimuli.word_of_time
            self._sources.append(stimuli.source)
        self._sources.append(WordSource(self.table, self.frame, self.word_of_row))

        wanted = self.word_of_row[np.all([np.ones(len(self.frame), bool), *self.meets.values()], axis=0)]
        if columns.participant is None and len(set(wanted)) < len(wanted):
            remedy = f"Name the column of their readers with {option('participant_column')}."
            raise InputError(f"Some words have several rows. {remedy}")
        needs_sentences = self.has_participants or options.exclude_sentence_edges or options.convention == "paper"
        if needs_sentences and any(map(may_omit_a_sentence_end, self.texts)):
            raise InputError(
                f"{self.table.name} omits words that may end sentences, and this analysis needs to know where those "
                f"end. Give the whole texts with {option('stimuli')}."
            )

    def _frequencies(self) -> np.ndarray:
        if self.options.frequency_column:
            return self._word_values(self.options.frequency_column)
        return units.zipf_frequencies(all_words(as_seen(self.texts)), self.options.language)

    def _word_values(self, name: str) -> np.ndarray:
        """A column of numbers that belong to words, from the stimuli if they have it."""
        source = next((source for source in self._sources if source.table.column_if_any(name)), self._sources[-1])
        by_word = numbers(source.frame[source.table.column(name)], self.options.decimal).groupby(source.word_of_row)
        differs = by_word.max() - by_word.min() > 1e-9
        if differs.any():
            word = all_words(self.texts)[differs.idxmax()]
            raise InputError(f"Column {name!r} differs between rows of the word {word!r}.")
        return by_word.first().reindex(range(sum(map(len, self.texts)))).to_numpy()

    def _stated_units(self, name: str) -> set[str]:
        """What a table that `surprisal` wrote says of one of its columns."""
        stated: set[str] = set()
        for source in self._sources:
            column = source.table.column_if_any(f"{name.removesuffix('_uncorrected')}_unit")
            if column is not None:
                stated |= set(cells_as_text(source.frame[column])) & {"bits", "nats"}
        return stated

    def _say_what_was_read(self, columns: WordColumns) -> None:
        frequencies = self.options.frequency_column or f"wordfreq's {self.options.language or 'en'}"
        roles = f"{columns.described()}; times: {', '.join(self.times)}; frequencies: {frequencies}"
        readers = f"{self.participants.max() + 1} participants" if self.has_participants else "word means"
        log.info("Reading %s (%s). It starts: %r.", self.table.name, roles, " ".join(self.texts[0][:8]))
        log.info("Read %d texts with %s words, as %s.", len(self.texts), f"{len(self.words):,}", readers)


def _refuse_idle_options(source: Source, options: ReadingTimeOptions) -> None:
    options.check_formats([source, options.stimuli])
    if not options.surprisal_column:
        options.refuse(["unit", "log_probabilities"], f"without a {option('surprisal_column')}")
    if options.frequency_column:
        options.refuse(["language"], f"beside {option('frequency_column')}")
