"""Cutting a text into the windows that a model reads.

A text of N tokens needs N + 1 predictions: one of each token, and one after the last, for the word-boundary
correction. With the start token S, the tokens a b c d e f, a window of 4 and a stride of 2:

    the model reads    the predictions that are kept    their numbers
    S a b c            a b c d                          0 1 2 3
    b c d e            e f                              4 5
    d e f              what follows f                   6

So each prediction is made once, and none after the first window has fewer than window − stride tokens before it.

With `context_words`, each word is a passage of its own, which begins that many words earlier. Every passage has its own
closing prediction, so the text then has a prediction for each token and one more for each word.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

NOTHING = 0  # stands in for the token after the last, whose probability is never used


class Window(NamedTuple):
    ids: np.ndarray  # the tokens that the model reads at once
    targets: np.ndarray  # the token that follows each of the last `len(targets)` of them
    predictions: slice  # where those stand among the text's
    closes: bool  # whether the last target is `NOTHING`


class Plan(NamedTuple):
    windows: list[Window]
    prediction_of_token: np.ndarray  # the number of each token's prediction. The next is the one after it.
    predictions: int  # how many. Without a start token, no window makes that of the first token.


class Passage(NamedTuple):
    """Places among a text's tokens."""

    context_start: int
    start: int  # of the tokens to score
    stop: int


class Sliding(NamedTuple):
    """How windows move over a text."""

    start_ids: list[int]  # the start token, or nothing
    window: int
    stride: int
    context_words: int | None = None

    def plan(self, ids: np.ndarray, word_of_token: np.ndarray) -> Plan:
        windows: list[Window] = []
        prediction_of_token = np.empty(len(ids), int)
        predictions = 0
        for passage in self._passages(word_of_token):
            tokens = passage.stop - passage.start
            windows += self._windows(ids, passage, first_prediction=predictions)
            prediction_of_token[passage.start : passage.stop] = range(predictions, predictions + tokens)
            predictions += tokens + 1
        return Plan(windows, prediction_of_token, predictions)

    def _passages(self, word_of_token: np.ndarray) -> list[Passage]:
        tokens = len(word_of_token)
        if self.context_words is None:
            return [Passage(0, 0, tokens)] if tokens else []
        starts = np.flatnonzero(np.diff(word_of_token, prepend=-1)).tolist()
        stops = [*starts[1:], tokens]
        return [
            Passage(starts[max(word - self.context_words, 0)], starts[word], stops[word]) for word in range(len(starts))
        ]

    def _windows(self, text: np.ndarray, passage: Passage, first_prediction: int) -> Iterator[Window]:
        ids = np.concatenate([self.start_ids, text[passage.context_start : passage.stop], [NOTHING]]).astype(int)
        readable = len(ids) - 1
        # Position p predicts token p + 1. This is the position that predicts the passage's first token.
        first_position = len(self.start_ids) + passage.start - passage.context_start - 1
        shift = first_prediction - first_position
        position = max(first_position, 0)  # the next whose prediction is needed
        while position < readable:
            reach = position + self.stride
            if self.context_words is not None:  # A word keeps as much of its context as fits.
                reach = min(reach, readable)
            reach = max(reach, self.window)
            end = min(reach, readable)
            yield Window(
                ids=ids[reach - self.window : end],
                targets=ids[position + 1 : end + 1],
                predictions=slice(position + shift, end + shift),
                closes=end == readable,
            )
            position = end
