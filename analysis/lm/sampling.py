"""How many noise samples each prediction gets, and which of them are independent of each other.

Samples come in pairs with opposite noise. Each is a true sample, and a pair's first-order errors cancel. Pairs are
pooled in groups, whose spread gives the standard error.

By default a first round puts a pair in each of ten groups, and a window that is not yet exact enough gets more
rounds, of its uncertain predictions. Stopping by one's own samples would be biased, since an estimate that has missed a
rare event looks exact. So the groups form two streams, each stream's rounds are set by the first round of the other,
and all groups count equally.
"""

from typing import NamedTuple

import numpy as np

from ..options import ScoringOptions

STREAMS = 2
MOST_SAMPLES = 100  # by default, as many as the paper's code always takes
TARGET_ERROR = 0.01  # bits
MOST_GROUPS = 100  # so that memory does not grow with the number of samples
GROUP_TOKENS = 5_000_000  # A text of over 50,000 tokens has fewer groups, down to …
FEWEST_GROUPS = 10
FEWEST_PAIRED = 4  # samples. A single pair would have no standard error.


class Sampling(NamedTuple):
    samples: int  # the most that a prediction gets
    target_error: float | None = None  # in bits. With None, each gets them all.

    @classmethod
    def of(cls, options: ScoringOptions) -> "Sampling":
        if options.samples is not None:
            return cls(options.samples)
        return cls(MOST_SAMPLES) if options.convention == "paper" else cls(MOST_SAMPLES, TARGET_ERROR)

    @property
    def is_paired(self) -> bool:
        return self.samples >= FEWEST_PAIRED

    @property
    def streams(self) -> int:
        return 1 if self.target_error is None else STREAMS

    def first_round(self, tokens: int) -> np.ndarray:
        """The group of each sample that all the predictions of a text get. A group's stream is its number's parity."""
        samples = self.samples if self.target_error is None else 2 * FEWEST_GROUPS
        groups = np.clip(GROUP_TOKENS // max(tokens, 1), FEWEST_GROUPS, MOST_GROUPS)
        return np.arange(samples) // (2 if self.is_paired else 1) % groups

    def rounds(self, relative_variance: np.ndarray) -> np.ndarray:
        """How many rounds each stream takes in all, [streams, rows], from the variance of each stream's first pairs."""
        assert self.target_error is not None
        squared_error = relative_variance / FEWEST_GROUPS / np.log(2) ** 2  # of the first round, in bits
        # A round costs nearly as much for one row as for all, so none goes on once the whole window is exact enough.
        squared_error = np.minimum(squared_error, squared_error.mean(1, keepdims=True))
        needed = np.ceil(squared_error / self.target_error**2)
        other_streams_need = needed[::-1]
        return other_streams_need.clip(1, self.samples // (2 * FEWEST_GROUPS)).astype(int)
