"""Cutting a text into the windows that a model reads.

A text of N tokens needs N + 1 predictions: one of each token, and one after the last, for the word-boundary
correction. With the start token S, the tokens a b c d e f, a window of 4 and a stride of 2:

    the model reads    the predictions that are kept    their rows
    S a b c            a b c d                          0 1 2 3
    b c d e            e f                              4 5
    d e f              what follows f                   6

So each prediction is made once, and none after the first window has fewer than window − stride tokens before it.

With `context_words`, each word is a passage of its own, which begins that many words earlier. Every passage has its own
closing prediction, so the text then has a row for each token and one more for each word.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

NOTHING = 0  # stands in for the token after the last, whose probability is never used


class Window(NamedTuple):
    ids: np.ndarray  # the tokens that the model reads at once
    targets: np.ndarray  # the token that follows each of the last `len(targets)` of them
    rows: slice  # where those predictions go, among the text's


class Plan(NamedTuple):
    windows: list[Window]
    row_of_token: np.ndarray  # the row that predicts each token. The next row is the prediction after that token.
    rows: int  # No window fills the row of a first token that has no start token before it.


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
        row_of_token = np.empty(len(ids), int)
        rows = 0
        for passage in self._passages(word_of_token):
            tokens = passage.stop - passage.start
            windows += self._windows(ids, passage, first_row=rows)
            row_of_token[passage.start : passage.stop] = range(rows, rows + tokens)
            rows += tokens + 1
        return Plan(windows, row_of_token, rows)

    def _passages(self, word_of_token: np.ndarray) -> list[Passage]:
        tokens = len(word_of_token)
        if self.context_words is None:
            return [Passage(0, 0, tokens)] if tokens else []
        starts = np.flatnonzero(np.diff(word_of_token, prepend=-1)).tolist()
        stops = [*starts[1:], tokens]
        return [
            Passage(starts[max(word - self.context_words, 0)], starts[word], stops[word]) for word in range(len(starts))
        ]

    def _windows(self, text: np.ndarray, passage: Passage, first_row: int) -> Iterator[Window]:
        ids = np.concatenate([self.start_ids, text[passage.context_start : passage.stop], [NOTHING]]).astype(int)
        readable = len(ids) - 1
        # Position p predicts token p + 1. This is the position that predicts the passage's first token.
        first_position = len(self.start_ids) + passage.start - passage.context_start - 1
        row_shift = first_row - first_position
        position = max(first_position, 0)  # the next whose prediction is needed
        while position < readable:
            reach = max(self.window, position + self.stride)
            end = min(reach, readable)
            yield Window(
                ids=ids[reach - self.window : end],
                targets=ids[position + 1 : end + 1],
                rows=slice(position + row_shift, end + row_shift),
            )
            position = end
