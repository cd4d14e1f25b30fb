"""Scoring the sentences of an experiment, whose conditions share their noise within each item."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ...common.allocator import each_reusing_memory
from ...common.messages import progress
from ...common.variants import Variant
from ...errors import InputError
from ...tabular.cells import visible
from ..lm.models import say_method, scorers
from ..lm.scores import TextScores
from .options import SentenceOptions

ITEMS_AT_ONCE = 5_000
JUDGEMENTS = "?#%∗＊ "  # and *, which may also mark a critical word

Words = tuple[str, ...]


class Scored(NamedTuple):
    model: str
    method: dict[str, Any]
    bits: list[dict[Words, np.ndarray]]  # for each item and each of its sentences, the surprisal of each word


def words_of(text: str) -> Words:
    return tuple(visible(text).split())


def without_judgement(sentence: str) -> str:
    """Without the marks that a linguist puts before a bad sentence, and that a model would be surprised by."""
    opens_a_span = sentence.count("*") == 2 and not sentence.startswith("**")
    return sentence.lstrip(JUDGEMENTS if opens_a_span else f"{JUDGEMENTS}*")


def score_items(
    variants: Sequence[Variant], items: Sequence[Sequence[Words]], separator: str | None, options: SentenceOptions
) -> Iterator[Scored]:
    """Each model's surprisals, in the order of `variants`."""
    if not variants:
        raise InputError("Name a model.")
    distinct = [list(dict.fromkeys(sentences)) for sentences in items]
    by_name = {scored.model: scored for scored in each_reusing_memory(_score(variants, distinct, separator, options))}
    return (by_name[variant.name] for variant in variants)


def _score(
    variants: Sequence[Variant], items: list[list[Words]], separator: str | None, options: SentenceOptions
) -> Iterator[Scored]:
    words = sum(len(sentence) for sentences in items for sentence in sentences)
    with progress(words * len(variants), "word") as bar:
        for variant, scorer in scorers(variants, None, options):
            bar.clear()
            say_method(scorer, scorer.method())
            bits = []
            for start in range(0, len(items), ITEMS_AT_ONCE):
                chunk = items[start : start + ITEMS_AT_ONCE]
                texts = [sentence for sentences in chunk for sentence in sentences]
                scores = scorer.score(texts, separator, bar, item_sizes=[len(sentences) for sentences in chunk])
                for sentences in chunk:
                    pairs = zip(sentences, islice(scores, len(sentences)), strict=True)
                    bits.append({sentence: _word_bits(sentence, text, options) for sentence, text in pairs})
            yield Scored(variant.name, scorer.method(), bits)
            del scorer, scores  # or two models would be in memory at once


def _word_bits(sentence: Words, scores: TextScores, options: SentenceOptions) -> np.ndarray:
    if not options.start_token:
        scores.take_first_token_as_given()
    bits = scores.word_bits(len(sentence), options.boundary_correction)
    for word in np.flatnonzero(np.isnan(bits)):
        raise InputError(f"The model gives no surprisal for {sentence[word]!r} in {' '.join(sentence)!r}.")
    return bits
