"""Surprisal as a table, for plain text, a table of texts or a table of words."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import pandas as pd
from scipy import sparse
from transformers import AutoModelForCausalLM

from ...common.loading import hub_commit, load_base_config, model_and_tokenizer
from ...common.messages import log
from ...errors import InputError
from ...tabular.cells import as_text, cells_as_text, visible
from ...tabular.reader import Table, Texts, column_key, text_table
from ...tabular.writer import with_columns
from ..options import WORD_TABLE_OPTIONS, ScoringOptions, SurprisalOptions
from .alignment import check_length
from .model_traits import window_size
from .scorer import Scorer, TextScores
from .word_roles import TEXT_COLUMNS, WORD_NAMES, checked_roles, named_roles, refuse_one_word_of_each_sentence
from .word_tables import CHUNK, WordColumns, rebuild, whole_text_chunks

Columns = dict[str, np.ndarray]
Settings = TypeVar("Settings", bound=ScoringOptions)


def surprisal(model: Any, texts: Texts, tokenizer: Any = None, **options: Any) -> pd.DataFrame:
    """The surprisal of each word under a causal language model, given by name or loaded.

    `texts` is a file, a DataFrame or a list of strings. A table with a `word` column comes back with the same rows in
    the same order. The keywords are the fields of `SurprisalOptions`.
    """
    return pd.concat(surprisal_chunks(model, texts, tokenizer, **options), ignore_index=True)


def surprisal_chunks(model: Any, texts: Texts, tokenizer: Any = None, **options: Any) -> Iterator[pd.DataFrame]:
    """`surprisal`, a chunk of texts at a time."""
    settings = SurprisalOptions.parse(options)
    settings.check_formats([texts])
    chosen = settings.word_column or settings.text_column
    table = text_table(texts, [chosen] if chosen else [*WORD_NAMES, *TEXT_COLUMNS], settings)
    has_words = settings.word_column or not {*map(column_key, WORD_NAMES)}.isdisjoint(map(column_key, table.columns))
    if settings.text_column is None and has_words:
        columns, by_word = named_roles(table, settings), True
        chunks = whole_text_chunks(table, columns)
    else:
        settings.refuse(WORD_TABLE_OPTIONS, "to a text a row")
        columns, by_word = WordColumns("word", ["text_id"], "position", None), False
        chunks = _split_into_words(table, table.require(settings.text_column, TEXT_COLUMNS, "--text-column"))
    region = settings.region_column and table.require(settings.region_column, [], "--region-column")
    if region and (settings.level == "token" or not by_word):
        raise InputError("--region-column needs a table with a word a row, and the word level.")

    scorer = None
    for frame in chunks:
        if by_word:
            if settings.word_column is None and scorer is None:
                refuse_one_word_of_each_sentence(table, frame, str(columns.word))
            columns = checked_roles(columns, frame, settings)
            words, rows = rebuild(frame, columns)
            frame = table.typed(frame)
        else:
            cuts = np.flatnonzero(frame["position"] == 1)[1:]
            words, rows = [part.tolist() for part in np.split(frame["word"].to_numpy(), cuts)], np.arange(len(frame))
        if scorer is None:
            if by_word and not any(map(any, words)):
                raise InputError(f"Column {columns.word!r} of {table.name} holds no words.")
            roles = columns.described() if by_word else "a text a row"
            log.info("Reading %s (%s). It starts: %r.", table.name, roles, " ".join(words[0][:8]))
            scorer = load_scorer(model, tokenizer, settings, settings.entropy)
        corrected = settings.boundary_correction and settings.level == "word"
        method = scorer.method() | {"boundary_correction": corrected, "unit": settings.unit}
        scored = _Chunk(frame, words, rows, settings).table(scorer, columns, region, by_word)
        yield with_columns(scored, {f"surprisal_{name}": value for name, value in method.items() if value is not None})
    if scorer is None:
        raise InputError(f"{table.name} holds no text.")


def load_scorer(model: Any, tokenizer: Any, options: ScoringOptions, entropy: bool = False) -> Scorer:
    loaded = model_and_tokenizer(AutoModelForCausalLM, model, tokenizer, options)
    if isinstance(model, str | Path):
        options = msgspec.structs.replace(options, revision=hub_commit(model, options.revision))
    scorer = Scorer(*loaded, options, entropy)
    method = ", ".join(f"{name} {value}" for name, value in scorer.method().items() if value is not None)
    log.info("Scoring on %s: %s.", scorer.device, method)
    return scorer


def with_one_window(models: Iterable[Any], options: Settings) -> Settings:
    """Options under which all the models read the same window, since a window changes surprisal by itself."""
    configs = (load_base_config(model, options) if isinstance(model, str | Path) else model.config for model in models)
    return msgspec.structs.replace(options, window=min(window_size(config, options) for config in configs))


def _split_into_words(table: Table, column: str) -> Iterator[pd.DataFrame]:
    """A row for each word of each text, with the text's other columns. An empty text keeps one row."""
    index, own_id = table.columns.index(column), table.find(None, ["text_id"], "a table with one such column")
    rows, ids, words, places = list[Any](), list[int](), list[str](), list[int]()

    def chunk() -> pd.DataFrame:
        frame = table.typed(table.frame(rows)).drop(columns=column)
        frame = with_columns(frame, {"text_id": ids}) if own_id is None else frame.rename(columns={own_id: "text_id"})
        return with_columns(frame, {"position": places, "word": pd.Series(words, dtype=object)})

    for number, row in enumerate(table.rows(), 1):
        check_length(as_text(row[index]))
        found = [word for word in as_text(row[index]).split() if visible(word)] or [""]
        rows += [row] * len(found)
        ids += [number] * len(found)
        words += found
        places += range(1, len(found) + 1)
        if len(words) >= CHUNK:
            yield chunk()
            rows, ids, words, places = [], [], [], []
    if rows:
        yield chunk()


def measures(text: TextScores, shares: Any, options: SurprisalOptions, noisy: bool, tokens: bool = False) -> Columns:
    """The output columns for units (tokens, words or regions) that hold these shares of a text's tokens."""
    corrected = options.boundary_correction and not tokens
    values = {"surprisal": text.surprisal(shares, corrected)}
    if noisy:
        values["surprisal_se"] = text.standard_error(shares, corrected)
    if corrected:
        values["surprisal_uncorrected"] = text.surprisal(shares, False)
    filled = np.diff(shares.indptr) > 0
    if options.entropy:
        shares.sort_indices()
        for name, edge, after in (("entropy", shares.indptr[:-1], 0), ("next_entropy", shares.indptr[1:] - 1, 1)):
            values[name] = np.zeros(len(filled))
            values[name][filled] = text.entropy[text.at[shares.indices[edge[filled]]] + after]
    unit = math.log(2) if options.unit == "bits" else 1
    values = {name: np.where(filled, column / unit, np.nan) for name, column in values.items()}
    return values if tokens else values | {"tokens": shares.sum(1)}


def concatenated(parts: Iterable[Columns]) -> pd.DataFrame:
    parts = list(parts)
    return pd.DataFrame({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


class _Chunk:
    """Rows that make up whole texts. `rows` gives each row's index among the words of those texts."""

    def __init__(
        self, frame: pd.DataFrame, words: list[list[str]], rows: np.ndarray, options: SurprisalOptions
    ) -> None:
        self.frame, self.words, self.rows, self.options = frame.reset_index(drop=True), words, rows, options
        self.offsets = np.cumsum([0, *map(len, words)])
        self.first_rows = np.unique(rows, return_index=True)[1]  # of each word

    def table(self, scorer: Scorer, columns: WordColumns, region: str | None, by_word: bool) -> pd.DataFrame:
        # Running text has its own spaces. Only rows of words need a rule for them.
        scores = scorer.score(self.words, self.options.word_separator if by_word else " ")
        if self.options.level == "token":
            return self._tokens(scorer, scores)
        if region:
            return self._regions(scorer, scores, columns, region)
        values = concatenated(
            measures(text, text.word_shares(len(words)), self.options, scorer.noisy)
            for text, words in zip(scores, self.words, strict=True)
        )
        return with_columns(self.frame, {name: values[name].to_numpy()[self.rows] for name in values})

    def _tokens(self, scorer: Scorer, scores: Iterator[TextScores]) -> pd.DataFrame:
        def columns(text: TextScores, offset: int) -> Columns:
            ids = text.aligned.ids
            names = np.array(scorer.tokenizer.convert_ids_to_tokens(ids.tolist()), object)
            values = measures(text, sparse.csr_array(sparse.identity(len(ids))), self.options, scorer.noisy, True)
            return {"row": self.first_rows[offset + text.aligned.first], "token": names, "token_id": ids, **values}

        values = concatenated(map(columns, scores, self.offsets))
        return with_columns(self.frame.iloc[values.pop("row")].reset_index(drop=True), dict(values))

    def _regions(self, scorer: Scorer, scores: Iterator[TextScores], columns: WordColumns, region: str) -> pd.DataFrame:
        names = cells_as_text(self.frame[region]).to_numpy()
        if (names != names[self.first_rows][self.rows]).any():
            raise InputError(f"Rows of the same word have different values in column {region!r}.")

        def sums(text: TextScores, words: list[str], offset: int) -> Columns:
            rows = self.first_rows[offset : offset + len(words)]
            codes, _ = pd.factorize(names[rows])
            members = sparse.csr_array((np.ones(len(words)), (codes, np.arange(len(words)))))
            joined = pd.Series(words).groupby(codes).agg(lambda part: " ".join(filter(None, part))).to_numpy(object)
            values = measures(text, members @ text.word_shares(len(words)), self.options, scorer.noisy)
            return {"row": rows[np.unique(codes, return_index=True)[1]], "words": joined, **values}

        values = concatenated(map(sums, scores, self.words, self.offsets))
        keys = self.frame.iloc[values.pop("row")][list(dict.fromkeys([*columns.text_id, region]))]
        return with_columns(keys.reset_index(drop=True), dict(values))
