"""Surprisal as a table, for plain text, a table of texts or a table of words.

The way of a word: `open_words` reads the input as chunks of whole texts. The scorer joins each text's words and
tokenises them (alignment.py), runs the model over windows (windows.py), and keeps each prediction (scores.py).
`_measures` sums the tokens into words, and each value goes back to the row that its word came from.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ...common.allocator import each_reusing_memory, reusing_memory
from ...common.loading import Model, Name, Tokenizer
from ...common.messages import log, progress
from ...common.options import takes_keywords
from ...common.variants import Variant, as_variants
from ...errors import InputError, option
from ...tabular.cells import cells_as_text
from ...tabular.texts import Texts
from ...tabular.writer import with_columns
from ..options import METHOD_COLUMNS, SurprisalOptions
from .models import say_method, scorers
from .scorer import Scorer
from .scores import Shares, TextScores
from .word_input import Chunk, open_words

Columns = dict[str, np.ndarray]
Measure = Callable[[TextScores, Shares], Columns]


@takes_keywords(SurprisalOptions)
@reusing_memory()
def surprisal(
    model: Name | Model | Variant | Sequence[Name | Model | Variant],
    texts: Texts,
    tokenizer: Name | Tokenizer | None = None,
    *,
    options: SurprisalOptions,
) -> pd.DataFrame:
    """The surprisal of each word under a causal language model, given by name or loaded.

    `texts` is a file, a DataFrame or a list of strings. A table with a `word` column comes back with the same rows in
    the same order. With several models, it comes once for each, and `surprisal_model` tells them apart.
    """
    return pd.concat(_scored_chunks(model, texts, tokenizer, options), ignore_index=True)


@takes_keywords(SurprisalOptions)
def surprisal_chunks(
    model: Name | Model | Variant | Sequence[Name | Model | Variant],
    texts: Texts,
    tokenizer: Name | Tokenizer | None = None,
    *,
    options: SurprisalOptions,
) -> Iterator[pd.DataFrame]:
    """`surprisal`, a chunk of texts at a time."""
    return each_reusing_memory(_scored_chunks(model, texts, tokenizer, options))


def _scored_chunks(
    models: Any, texts: Texts, tokenizer: Name | Tokenizer | None, options: SurprisalOptions
) -> Iterator[pd.DataFrame]:
    variants = as_variants(models)
    if not variants:
        raise InputError("Name a model.")
    source = open_words(texts, options)
    region = options.region_column and source.table.column(options.region_column)
    if region and (options.level == "token" or not source.has_word_rows):
        raise InputError(f"{option('region_column')} needs a table with a word a row, and the word level.")

    chunks = source.chunks()
    first = next(chunks, None)  # before a model is loaded, so that a fault in the input shows at once
    if first is None:
        raise InputError(f"{source.table.name} holds no text.")
    roles = first.columns.described() if source.has_word_rows else "a text a row"
    log.info("Reading %s (%s). It starts: %r.", source.table.name, roles, " ".join(first.texts[0][:8]))

    separator = options.word_separator if source.has_word_rows else " "  # Running text has its own spaces.
    is_one_of_several = len(variants) > 1  # Their tables follow each other, and must then have the same columns.
    with progress(lambda: source.count_words() * len(variants), "word") as bar:
        for number, (_, scorer) in enumerate(scorers(variants, tokenizer, options, options.entropy)):
            method = _method(scorer, options, is_one_of_several)
            bar.clear()
            say_method(scorer, method)
            measure = partial(_measures, options=options, with_error=scorer.noise.present or is_one_of_several)
            for chunk in chain([first], chunks) if number == 0 else source.chunks():
                scores = scorer.score(chunk.texts, separator, bar)
                if options.level == "token":
                    table = _by_token(chunk, scores, measure, scorer.tokenizer)
                elif region:
                    table = _by_region(chunk, scores, measure, region)
                else:
                    table = _by_word(chunk, scores, measure)
                yield with_columns(table, {f"surprisal_{name}": value for name, value in method.items()})
            del scorer, scores  # or two models would be in memory at once


def _method(scorer: Scorer, options: SurprisalOptions, keep_empty: bool) -> dict[str, Any]:
    corrected = options.boundary_correction and options.level == "word"
    method = scorer.method() | {"boundary_correction": corrected, "unit": options.unit}
    if keep_empty:
        return {name: method.get(name) for name in ("model", *METHOD_COLUMNS, "unit")}
    return {name: value for name, value in method.items() if value is not None}


def _measures(text: TextScores, shares: Shares, options: SurprisalOptions, with_error: bool) -> Columns:
    """The output columns for the tokens, words or regions that hold these shares of a text's tokens."""
    corrected = options.boundary_correction and options.level == "word"
    nats = {"surprisal": text.surprisal(shares, corrected)}
    if with_error:
        nats["surprisal_se"] = text.standard_error(shares, corrected)
    if corrected:
        nats["surprisal_uncorrected"] = text.surprisal(shares, corrected=False)
    has_tokens = np.diff(shares.indptr) > 0
    if options.entropy:
        shares.sort_indices()
        first_tokens = shares.indices[shares.indptr[:-1][has_tokens]]
        last_tokens = shares.indices[shares.indptr[1:][has_tokens] - 1]
        nats["entropy"] = np.zeros(len(has_tokens))
        nats["entropy"][has_tokens] = text.entropy[text.prediction_of_token[first_tokens]]
        nats["next_entropy"] = np.zeros(len(has_tokens))
        nats["next_entropy"][has_tokens] = text.entropy[text.prediction_of_token[last_tokens] + 1]
    unit = math.log(2) if options.unit == "bits" else 1
    columns = {name: np.where(has_tokens, values / unit, np.nan) for name, values in nats.items()}
    if options.level == "word":
        columns["tokens"] = shares.sum(1)
    return columns


def _joined(parts: Iterable[Columns]) -> Columns:
    parts = list(parts)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _by_word(chunk: Chunk, scores: Iterator[TextScores], measure: Measure) -> pd.DataFrame:
    by_word = _joined(
        measure(text, text.word_shares(len(words))) for text, words in zip(scores, chunk.texts, strict=True)
    )
    return with_columns(chunk.frame, {name: values[chunk.word_of_row] for name, values in by_word.items()})


def _by_token(chunk: Chunk, scores: Iterator[TextScores], measure: Measure, tokenizer: Tokenizer) -> pd.DataFrame:
    parts = []
    for text, row_of_word in zip(scores, chunk.first_rows(), strict=True):
        ids = text.aligned.ids
        each_alone = sparse.csr_array(sparse.identity(len(ids)))
        tokens = np.array(tokenizer.convert_ids_to_tokens(ids.tolist()), object)
        rows = row_of_word[text.aligned.first_word]
        parts.append({"row": rows, "token": tokens, "token_id": ids, **measure(text, each_alone)})
    columns = _joined(parts)
    return with_columns(chunk.frame.iloc[columns.pop("row")].reset_index(drop=True), columns)


def _by_region(chunk: Chunk, scores: Iterator[TextScores], measure: Measure, region: str) -> pd.DataFrame:
    region_of_row = cells_as_text(chunk.frame[region]).to_numpy()
    first_rows = chunk.first_rows()
    if (region_of_row != region_of_row[np.concatenate(first_rows)][chunk.word_of_row]).any():
        raise InputError(f"Rows of the same word have different values in column {region!r}.")

    parts = []
    for text, words, row_of_word in zip(scores, chunk.texts, first_rows, strict=True):
        region_of_word, _ = pd.factorize(region_of_row[row_of_word])
        members = sparse.csr_array((np.ones(len(words)), (region_of_word, np.arange(len(words)))))
        first_words = np.unique(region_of_word, return_index=True)[1]
        phrases = pd.Series(words).groupby(region_of_word).agg(lambda part: " ".join(filter(None, part)))
        measures = measure(text, members @ text.word_shares(len(words)))
        parts.append({"row": row_of_word[first_words], "words": phrases.to_numpy(object), **measures})
    columns = _joined(parts)
    keys = list(dict.fromkeys([*chunk.columns.text_id, region]))
    return with_columns(chunk.frame.iloc[columns.pop("row")][keys].reset_index(drop=True), columns)
