"""From a model's predictions over a text to surprisal: the word-boundary correction and the Monte Carlo error.

A token's surprisal is −log of its probability, averaged over the noise samples. A word's is the sum over its tokens.

GPT-2 and its like keep a space with the word after it, although a reader needs that space to know that the word before
it has ended. The correction (Pimentel and Meister 2024) moves it there. With B the probability of a word boundary:

    surprisal of a word = Σ surprisals of its tokens + log B(before it) − log B(after it)

A first word has no space before it, so there B is the probability of a token without a space.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from ..jackknife import jackknife_error
from .alignment import Aligned
from .sampling import FEWEST_GROUPS
from .windows import Plan, Window

NO_PREDICTION = -1  # an entry after the last prediction, which stays empty

Shares: TypeAlias = sparse.csr_array  # [units, tokens]: how much of each token is each word's or region's


class Masses(NamedTuple):
    """The three probabilities that are kept of each prediction."""

    target: np.ndarray  # of the token that does follow
    boundary: np.ndarray  # B: of any token that starts with a space or ends the text
    no_space: np.ndarray  # of any token that does not start with a space


class Predictions(NamedTuple):
    """What is kept of some predictions. The last three are empty or 0 unless they were asked for."""

    sums: Masses  # each is [groups of samples, predictions]
    entropy: np.ndarray
    next_tokens: np.ndarray  # [predictions, ranks]: the likeliest
    next_probabilities: np.ndarray

    def part(self, which: slice) -> "Predictions":
        sums = Masses(*(mass[:, which] for mass in self.sums))
        return Predictions(sums, self.entropy[which], self.next_tokens[which], self.next_probabilities[which])


class TextScores:
    """A text's predictions, which the scorer fills in. Surprisals come out in nats.

    Args:
        first_round: the group of each sample that every prediction gets. Any further ones refine those groups.
        starts_with_space: whether each token of the vocabulary does.
        ranks: how many of the likeliest next tokens are kept.
    """

    def __init__(
        self, aligned: Aligned, plan: Plan, first_round: np.ndarray, starts_with_space: np.ndarray, ranks: int
    ) -> None:
        self.aligned = aligned
        self.prediction_of_token = plan.prediction_of_token
        tokens = len(aligned.ids)
        self.first_round = first_round
        self.group_sizes = np.bincount(first_round)
        self.sums = Masses(*np.full((3, len(self.group_sizes), plan.predictions), np.nan))
        self.next_tokens = np.zeros((plan.predictions + 1, ranks), int)
        self.next_probabilities = np.full((plan.predictions + 1, ranks), np.nan)
        self.entropy = np.full(plan.predictions + 1, np.nan)

        # B applies only at whitespace and at the text's two ends. A first token without a space takes `no_space`.
        has_space = starts_with_space[aligned.ids]
        is_first = np.arange(tokens) == 0
        self.boundary_before = has_space & (aligned.after_space | is_first)
        self.no_space_before = ~has_space & is_first
        vocabulary_marks_spaces = starts_with_space.any()
        self.boundary_after = np.append(self.boundary_before[1:], vocabulary_marks_spaces)[:tokens]

    def record(self, window: Window, made: Predictions) -> None:
        for mine, theirs in zip(self.sums, made.sums, strict=True):
            mine[:, window.predictions] = theirs
        self.entropy[window.predictions] = made.entropy
        self.next_tokens[window.predictions] = made.next_tokens
        self.next_probabilities[window.predictions] = made.next_probabilities

    def leave_unscored(self, is_unscored: np.ndarray) -> None:
        self.sums.target[:, self.prediction_of_token[is_unscored]] = np.nan

    def take_first_token_as_given(self) -> None:
        """Without a start token nothing predicts it. This makes its surprisal 0, so that sums have a value."""
        for sums in self.sums:
            sums[:, self.prediction_of_token[:1]] = self.group_sizes[:, None]

    def word_shares(self, words: int) -> Shares:
        """A token that spans several words is shared equally among them."""
        spans = self.aligned.last_word - self.aligned.first_word + 1
        token = np.repeat(np.arange(len(spans)), spans)
        place_in_span = np.arange(len(token)) - (spans.cumsum() - spans)[token]
        word = self.aligned.first_word[token] + place_in_span
        return sparse.csr_array((1 / spans[token], (word, token)), (words, len(spans)))

    def surprisal(self, shares: Shares, corrected: bool) -> np.ndarray:
        means = Masses(*(sums.sum(0) / self.group_sizes.sum() for sums in self.sums))
        return shares @ self._token_surprisal(means, corrected)

    def word_bits(self, words: int, corrected: bool) -> np.ndarray:
        """Each word's surprisal in bits, which is NaN for a word without tokens."""
        shares = self.word_shares(words)
        return _in_bits(self.surprisal(shares, corrected), shares)

    def word_bit_replicates(self, words: int, corrected: bool) -> np.ndarray:
        """[replicates, words]: `word_bits` without each of up to ten parts of the samples, for `jackknife_error`."""
        shares = self.word_shares(words)
        return _in_bits(self._replicates(shares, corrected, min(len(self.group_sizes), FEWEST_GROUPS)), shares)

    def standard_error(self, shares: Shares, corrected: bool) -> np.ndarray:
        """The Monte Carlo error of `surprisal`."""
        if len(self.group_sizes) == 1:
            return np.full(shares.shape[0], np.nan)
        return jackknife_error(self._replicates(shares, corrected, len(self.group_sizes)))

    def _replicates(self, shares: Shares, corrected: bool, parts: int) -> np.ndarray:
        """`surprisal`, as each part of the samples is left out in turn."""
        totals = [sums.sum(0) for sums in self.sums]
        estimates = []
        for part in range(parts):
            left_out = slice(part, None, parts)
            samples = self.group_sizes.sum() - self.group_sizes[left_out].sum()
            rest = (
                np.maximum(total - sums[left_out].sum(0), total * 1e-15)
                for total, sums in zip(totals, self.sums, strict=True)
            )
            estimates.append(shares @ self._token_surprisal(Masses(*(sums / samples for sums in rest)), corrected))
        return np.array(estimates)

    def _token_surprisal(self, means: Masses, corrected: bool) -> np.ndarray:
        logs = Masses(*(np.log(mean.clip(np.finfo(float).tiny, 1)) for mean in means))
        before = self.prediction_of_token
        after = self.prediction_of_token + 1
        surprisal = -logs.target[before]
        if corrected:
            surprisal += np.where(self.boundary_before, logs.boundary[before], 0)
            surprisal += np.where(self.no_space_before, logs.no_space[before], 0)
            surprisal = np.maximum(surprisal, 0)  # Only rounding can make it negative.
            surprisal -= np.where(self.boundary_after, logs.boundary[after], 0)
        return surprisal + 0.0  # not −0.0


def _in_bits(nats: np.ndarray, shares: Shares) -> np.ndarray:
    return np.where(np.diff(shares.indptr) > 0, nats, np.nan) / np.log(2)
