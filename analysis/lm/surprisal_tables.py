"""Surprisal as a table, for plain text, a table of texts or a table of words.

The way of a word: `open_words` reads the input as chunks of whole texts. The scorer joins each text's words and
tokenises them (alignment.py), runs the model over windows (windows.py), and keeps each prediction (scores.py).
`_measures` sums the tokens into words, and each value goes back to the row that its word came from.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import regex
from scipy import sparse

from ...common.allocator import each_reusing_memory, reusing_memory
from ...common.loading import Model, Name, Tokenizer
from ...common.messages import log, progress
from ...common.options import takes_keywords
from ...common.variants import Variant, as_variants
from ...errors import InputError, option
from ...tabular.cells import cells_as_text, visible
from ...tabular.texts import Texts
from ...tabular.writer import with_columns
from ..options import METHOD_COLUMNS, SurprisalOptions
from ..sentence_ends import sentence_ends
from .alignment import is_unspaced
from .models import say_method, scorers
from .reduction import Extras
from .scorer import Scorer
from .scores import NO_PREDICTION, Shares, TextScores
from .word_input import Chunk, open_words

_GOES_ON = regex.compile(r"[\p{L}\p{M}\p{N}]")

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
    if region and (options.level != "word" or not source.has_word_rows):
        raise InputError(f"{option('region_column')} needs a table with a word a row, and the word level.")

    chunks = source.chunks()
    first = next(chunks, None)  # before a model is loaded, so that a fault in the input shows at once
    if first is None:
        raise InputError(f"{source.table.name} holds no text.")
    roles = first.columns.described() if source.has_word_rows else "a text a row"
    log.info("Reading %s (%s). It starts: %r.", source.table.name, roles, " ".join(first.texts[0][:8]))

    own_sentences = [name for name in source.table.columns if regex.search(r"(?i)^sent(ence)?.?(id|n)", str(name))]
    if options.level == "sentence" and source.has_word_rows and own_sentences:
        remedy = option("region_column", own_sentences[0])
        log.warning("Sentences are found by their punctuation. For the table's own, pass %s instead.", remedy)

    separator = options.word_separator if source.has_word_rows else " "  # Running text has its own spaces.
    is_one_of_several = len(variants) > 1  # Their tables follow each other, and must then have the same columns.
    extras = Extras(options.entropy, options.next_words)
    with progress(lambda: source.count_words() * len(variants), "word") as bar:
        for number, (_, scorer) in enumerate(scorers(variants, tokenizer, options, extras)):
            method = _method(scorer, options, is_one_of_several)
            bar.clear()
            say_method(scorer, method)
            measure = partial(
                _measures, scorer=scorer, options=options, with_error=scorer.noise.present or is_one_of_several
            )
            for chunk in chain([first], chunks) if number == 0 else source.chunks():
                scores = scorer.score(chunk.texts, separator, bar)
                if options.level == "token":
                    table = _by_token(chunk, scores, measure, scorer.tokenizer)
                elif region:
                    table = _by_region(chunk, scores, measure, region)
                elif options.level != "word":
                    table = _totals(chunk, scores, measure, options, source.has_word_rows)
                else:
                    table = _by_word(chunk, scores, measure)
                yield with_columns(table, {f"surprisal_{name}": value for name, value in method.items()})
            del scorer, scores, measure  # or two models would be in memory at once


def _method(scorer: Scorer, options: SurprisalOptions, keep_empty: bool) -> dict[str, Any]:
    corrected = options.boundary_correction and options.level != "token"
    method = scorer.method() | {"boundary_correction": corrected, "unit": options.unit}
    if keep_empty:
        return {name: method.get(name) for name in ("model", *METHOD_COLUMNS, "unit")}
    return {name: value for name, value in method.items() if value is not None}


def _measures(text: TextScores, shares: Shares, scorer: Scorer, options: SurprisalOptions, with_error: bool) -> Columns:
    """The output columns for the tokens, words or regions that hold these shares of a text's tokens."""
    corrected = options.boundary_correction and options.level != "token"
    nats = {"surprisal": text.surprisal(shares, corrected)}
    if with_error:
        nats["surprisal_se"] = text.standard_error(shares, corrected)
    if corrected:
        nats["surprisal_uncorrected"] = text.surprisal(shares, corrected=False)
    has_tokens = np.diff(shares.indptr) > 0
    edges = _edge_predictions(text, shares, has_tokens, scorer.options.context_words)
    if options.entropy:
        nats["entropy"] = text.entropy[edges.before]
        nats["next_entropy"] = text.entropy[edges.after]
    unit = math.log(2) if options.unit == "bits" else 1
    columns = {name: np.where(has_tokens, values / unit, np.nan) for name, values in nats.items()}
    if options.level != "token":
        columns["tokens"] = shares.sum(1)
    for rank in range(text.next_tokens.shape[1]):
        spelt = _spelt(text.next_tokens[edges.after, rank], scorer)
        columns[f"next_word_{rank + 1}"] = np.where(edges.after != NO_PREDICTION, spelt, "")
        columns[f"next_probability_{rank + 1}"] = text.next_probabilities[edges.after, rank]
    return columns


class _Edges(NamedTuple):
    """For each row of the output, the numbers of two predictions. A row without tokens has `NO_PREDICTION`."""

    before: np.ndarray  # that of its first token
    after: np.ndarray  # the one after its last token


def _edge_predictions(text: TextScores, shares: Shares, has_tokens: np.ndarray, context_words: int | None) -> _Edges:
    shares.sort_indices()
    edges = _Edges(*np.full((2, len(has_tokens)), NO_PREDICTION))
    edges.before[has_tokens] = text.prediction_of_token[shares.indices[shares.indptr[:-1][has_tokens]]]
    # With `context_words`, the prediction that closes a word has seen one word more than the next word may.
    last = text.prediction_of_token[-1:] + 1 if context_words is None else [NO_PREDICTION]
    after_token = np.append(text.prediction_of_token[1:], last).astype(int)
    edges.after[has_tokens] = after_token[shares.indices[shares.indptr[1:][has_tokens] - 1]]
    return edges


def _spelt(ids: np.ndarray, scorer: Scorer) -> np.ndarray:
    """Tokens as words. One that continues the word before it starts with an ellipsis, and whitespace is escaped."""
    words = []
    for token in ids.tolist():
        piece = scorer.tokenizer.decode([token]).removeprefix("##")
        is_ending = not scorer.starts_with_space[token] and _GOES_ON.match(piece) and not is_unspaced(piece[0])
        words.append(f"…{piece}" if is_ending else piece.strip() or repr(piece)[1:-1])
    return np.array(words, object)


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

    regions = [pd.factorize(region_of_row[rows])[0] for rows in first_rows]
    return _by_span(chunk, scores, measure, regions, kept=list(dict.fromkeys([*chunk.columns.text_id, region])))


def _totals(
    chunk: Chunk, scores: Iterator[TextScores], measure: Measure, options: SurprisalOptions, has_word_rows: bool
) -> pd.DataFrame:
    """A row for each text or each sentence. A table of texts keeps its other columns."""
    if not options.start_token:
        scores = map(_with_first_token_given, scores)
    of_words = (chunk.columns.word, chunk.columns.position)
    kept = chunk.columns.text_id if has_word_rows else [name for name in chunk.frame if name not in of_words]
    if options.level == "text":
        return _by_span(chunk, scores, measure, [np.zeros(len(words), int) for words in chunk.texts], kept)
    sentences = [np.cumsum([0, *sentence_ends(list(map(visible, words)))[:-1]]) for words in chunk.texts]
    return _by_span(chunk, scores, measure, sentences, kept, numbered_as="sentence_number")


def _with_first_token_given(text: TextScores) -> TextScores:
    text.take_first_token_as_given()
    return text


def _by_span(
    chunk: Chunk,
    scores: Iterator[TextScores],
    measure: Measure,
    spans: list[np.ndarray],
    kept: list[str],
    numbered_as: str | None = None,
) -> pd.DataFrame:
    """Sums over spans of words. `spans` has each word's span in each text, and `kept` the input's columns to keep."""
    parts = []
    for text, words, row_of_word, span_of_word in zip(scores, chunk.texts, chunk.first_rows(), spans, strict=True):
        members = sparse.csr_array((np.ones(len(words)), (span_of_word, np.arange(len(words)))))
        numbers, first_words = np.unique(span_of_word, return_index=True)
        words_of_span = np.split(np.array(words, object)[members.indices], members.indptr[1:-1])
        phrases = np.array([" ".join(filter(None, span)) for span in words_of_span], object)
        numbered = {numbered_as: numbers + 1} if numbered_as else {}
        measures = measure(text, members @ text.word_shares(len(words)))
        parts.append({"row": row_of_word[first_words], **numbered, "words": phrases, **measures})
    columns = _joined(parts)
    return with_columns(chunk.frame.iloc[columns.pop("row")][kept].reset_index(drop=True), columns)
