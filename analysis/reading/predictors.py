"""The predictors of each row of reading times, at every lag, and the rows that a fit leaves out."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy

from ...common.messages import log
from ...errors import InputError
from ...tabular.cells import MISSING, cells_as_text, holds_numbers, numbers
from . import paper_exclusions
from .data import ReadingData
from .paper_exclusions import Exclusion
from .words import all_words

MOST_CATEGORIES = 100


class Predictors:
    """Lag 1 is the word before a row's own, since its effect spills over.

    Attributes:
        baseline: the predictors that every regression has.
        before_lags: the paper's exclusions that come before the lags, under its convention.
        surprisals: those that each model adds, by its name.
    """

    def __init__(self, reading: ReadingData) -> None:
        self.reading = reading
        self.as_paper = reading.options.convention == "paper"
        self.before_lags: list[Exclusion] = []
        if self.as_paper:
            words = all_words(reading.texts)[reading.word_of_row]
            times = pd.DataFrame(reading.times)
            self.before_lags += paper_exclusions.before_lags(
                reading.table, reading.frame, words, times, reading.options
            )
        self.baseline = pd.concat([self._baseline(), *map(self._covariate, reading.options.covariate)], axis=1)
        self.surprisals: dict[str, pd.DataFrame] = {}

    def add_surprisals(self) -> None:
        """Lag the surprisals that the reading data has by now."""
        self.surprisals = {
            name: self._lagged(self.reading.words, [f"surprisal_{name}"]) for name in self.reading.surprisals
        }

    def replicates(self, name: str) -> Iterator[pd.DataFrame]:
        """A noisy model's predictors without each part of its samples. Another model has none."""
        words = self.reading.words
        for bits in self.reading.replicates.get(name, ()):
            yield self._lagged(words.assign(replicate=bits[words.index]), ["replicate"])

    def all(self) -> pd.DataFrame:
        return pd.concat([self.baseline, *self.surprisals.values()], axis=1)

    def exclusions(self, times: np.ndarray) -> Iterator[Exclusion]:
        """Each reason to drop rows, in the order in which they apply."""
        reading = self.reading
        options = reading.options
        yield from self.before_lags
        for condition, is_met in reading.meets.items():
            yield Exclusion(f"not {condition}", ~is_met)
        yield Exclusion("no time", np.isnan(times))
        if reading.log_times or (options.time_unit != "other" and not options.keep_zero_times):
            yield Exclusion("time of 0 or less", times <= 0)
        elif options.time_unit != "other":
            yield Exclusion("time below 0", times < 0)
        if options.min_time is not None:
            yield Exclusion(f"time below {options.min_time:g}", times < options.min_time)
        if options.max_time is not None:
            yield Exclusion(f"time above {options.max_time:g}", times > options.max_time)
        if options.exclude_sentence_edges:
            yield Exclusion("sentence edge", reading.by_row(reading.words.edge).eq(True).to_numpy())
        if options.exclude_punctuation:
            yield Exclusion("punctuation", reading.by_row(reading.words.punctuated).eq(True).to_numpy())
        predictors = self.all()
        yield Exclusion("no predictor at some lag", predictors.isna().any(axis=1).to_numpy())
        if self.as_paper:
            yield paper_exclusions.after_lags(predictors[[f"surprisal_{name}_lag0" for name in self.surprisals]])

    def _baseline(self) -> pd.DataFrame:
        words = self.reading.words
        names = ["length", "frequency", *self.reading.lagged_covariates]
        if self.reading.has_participants:
            return self._lagged(words, names).assign(sentence_position=self.reading.by_row(words.sentence_position))
        words = words.assign(length_by_frequency=words.length * words.frequency)
        return self._lagged(words, [*names, "length_by_frequency"])

    def _covariate(self, name: str) -> pd.DataFrame:
        """Numbers as they are, or a column of 0 and 1 for each category but the first."""
        reading = self.reading
        column = reading.frame[reading.table.column(name)].reset_index(drop=True)
        if holds_numbers(column, least_share=0.5):  # Then a stray word is an error, and not a category.
            log.info("The covariate %s holds numbers.", name)
            return numbers(column, reading.options.decimal).to_frame(f"covariate_{name}")
        cells = cells_as_text(column)
        cells = cells.mask(cells.str.lower().isin(set(MISSING) - {"none", "."}))  # Those two may name a category.
        if not 2 <= cells.nunique() <= MOST_CATEGORIES:
            raise InputError(
                f"A covariate has 2 to {MOST_CATEGORIES} categories, and {name!r} has {cells.nunique():,}."
            )
        log.info("The covariate %s holds %d categories.", name, cells.nunique())
        return pd.get_dummies(cells, f"covariate_{name}", drop_first=True, dtype=float).mask(cells.isna(), axis=0)

    def _lagged(self, words: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
        """Our lags stay inside a text, and come before any exclusion."""
        if self.as_paper:
            return self._lagged_as_paper(words, names)
        return self.reading.by_row(self._shifted(words.groupby("text"), names))

    def _lagged_as_paper(self, words: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
        """Lags inside a sentence, among the rows that each reader has left after the paper's first exclusions."""
        reading = self.reading
        rows = reading.by_row(words.assign(sentence=(words.sentence_position == 1).cumsum()))
        rows = rows.assign(reader=reading.participants, word=reading.word_of_row)
        is_dropped = np.any([exclusion.drops for exclusion in self.before_lags], axis=0)
        left = rows[~is_dropped].sort_values("word", kind="stable")
        if left.duplicated(["reader", "word"]).any():
            raise InputError("The paper's lags need one row for each participant and word, and some words have more.")
        return self._shifted(left.groupby(["reader", "sentence"]), names).reindex(rows.index)

    def _shifted(self, groups: DataFrameGroupBy, names: Sequence[str]) -> pd.DataFrame:
        lags = range(self.reading.lags + 1)
        return pd.DataFrame({f"{name}_lag{lag}": groups[name].shift(lag) for name in names for lag in lags})
