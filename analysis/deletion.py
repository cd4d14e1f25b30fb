"""Which words decided a label: how far its log-odds fall when each is deleted."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Encoding
from torch import Tensor
from torch.nn import functional as F

from ..classification.examples import Example
from ..classification.running import is_multi_label, logits_of
from ..common.loading import Model

MOST_TOKENS_A_WORD = 8  # A longer run without a space, as in Chinese, is taken a token at a time.
# Deleting each word of a text takes time in the square of its length. So a long text is first tried in spans.
MOST_WORDS_ALONE = 64
SPANS = 32


class Word(NamedTuple):
    text: str
    places: list[int]  # of its tokens


def words_of(encoding: Encoding, texts: Sequence[str]) -> list[Word]:
    """As the tokenizer divides a text or a pair of texts. Special tokens belong to no word."""
    offsets = encoding.offsets
    owners = list(zip(encoding.sequence_ids, encoding.word_ids, strict=True))
    words = []
    for (sequence, word), group in groupby(range(len(owners)), owners.__getitem__):
        if sequence is None or word is None:
            continue
        places = list(group)
        for part in [places] if len(places) <= MOST_TOKENS_A_WORD else [[place] for place in places]:
            start = offsets[part[0]][0]
            end = offsets[part[-1]][1]
            words.append(Word(texts[sequence][start:end].strip(), part))
    return words


def importances(model: Model, example: Example, words: list[Word]) -> np.ndarray:
    """For each word, the log-odds of the model's decision minus those without the word.

    In a long text, only words of the spans that matter most are deleted alone. The others share their span's effect.
    """
    logits = logits_of(model, [example])

    def effects(deletions: Sequence[np.ndarray]) -> np.ndarray:
        shortened = [_without(example, [words[index] for index in chosen]) for chosen in deletions]
        odds = _log_odds(torch.cat([logits, logits_of(model, shortened)]).double(), is_multi_label(model.config))
        return (odds[0] - odds[1:]).numpy()

    every = np.arange(len(words))
    if len(words) <= MOST_WORDS_ALONE:
        return effects(list(every[:, None]))
    spans = np.array_split(every, SPANS)
    of_spans = effects(spans)
    found = np.concatenate(
        [np.full(len(span), effect / len(span)) for span, effect in zip(spans, of_spans, strict=True)]
    )
    strongest = np.argsort(-np.abs(of_spans))[: math.ceil(MOST_WORDS_ALONE / len(spans[0]))]
    alone = np.concatenate([spans[index] for index in strongest])
    found[alone] = effects(list(alone[:, None]))
    return found


def _without(example: Example, words: list[Word]) -> Example:
    places = [place for word in words for place in word.places]
    return {name: np.delete(values, places) for name, values in example.items()}


def _log_odds(logits: Tensor, multi_label: bool) -> Tensor:
    """Of the first row's decision, in every row. They still move where a probability is stuck at 1."""
    if multi_label:  # The decision is the whole set of labels.
        log_probability = F.logsigmoid(torch.where(logits[0] > 0, logits, -logits)).sum(1)
        return log_probability - (-log_probability.expm1()).log()
    label = logits[0].argmax()
    return logits[:, label] - logits.index_fill(1, label, -torch.inf).logsumexp(1)
