"""From logits, which are too large to keep, to the few numbers that a text keeps of each prediction."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...common.loading import Tokenizer
from ...errors import InputError
from .alignment import word_initial_tokens
from .model_traits import end_tokens
from .scores import Masses, Predictions

CPU_LOGITS_AT_ONCE = 2**18  # so that they stay in the cache


class Extras(NamedTuple):
    """What is kept beside the probabilities that surprisal needs."""

    entropy: bool = False
    next_tokens: int = 0  # how many of the likeliest


class Reducer:
    """
    Args:
        head: the model's output matrix, [vocabulary, width].
        averages_entropies: take the mean of the samples' entropies, as the paper does, and not that of their mean.
    """

    def __init__(self, tokenizer: Tokenizer, head: Tensor, extras: Extras, averages_entropies: bool) -> None:
        self.extras = extras._replace(next_tokens=min(extras.next_tokens, len(head)))
        self.averages_entropies = extras.entropy and averages_entropies
        tokens = np.arange(len(head))
        self.starts_with_space = np.isin(tokens, word_initial_tokens(tokenizer))
        is_boundary = self.starts_with_space | np.isin(tokens, end_tokens(tokenizer))
        exact = torch.promote_types(head.dtype, torch.float32)
        self._is_boundary = torch.tensor(is_boundary, dtype=exact, device=head.device)
        self._has_no_space = torch.tensor(~self.starts_with_space, dtype=exact, device=head.device)

    def reduce(self, samples: Iterable[Tensor], rows: np.ndarray, targets: np.ndarray, groups: int) -> Predictions:
        """
        Args:
            samples: each noise sample's logits, [rows, vocabulary].
            rows: the row that makes each prediction.
            targets: the token that does follow in each.
            groups: how many groups the samples are summed in.
        """
        sums = np.zeros((len(Masses._fields), groups, len(targets)))
        distributions = None
        for sample, logits in enumerate(samples):
            distributions = distributions or _Distributions(self, logits)
            masses = self._masses(logits, rows, targets, distributions)
            sums[:, sample % groups] += masses
        if distributions is None or not np.isfinite(sums).all():
            raise InputError("The model's predictions are not finite.")
        entropy, next_tokens, next_probabilities = (part.cpu().numpy()[rows] for part in distributions.summary())
        return Predictions(Masses(*sums), entropy, next_tokens, next_probabilities)

    def _masses(self, logits: Tensor, rows: np.ndarray, targets: np.ndarray, distributions: "_Distributions") -> Masses:
        step = max(1, CPU_LOGITS_AT_ONCE // logits.shape[1]) if logits.device.type == "cpu" else len(logits)
        parts = []
        for start in range(0, len(logits), step):
            part = logits[start : start + step].to(self._is_boundary.dtype)
            highest = part.amax(1)
            weights = (part - highest[:, None]).exp_()
            total = weights.sum(1)
            parts.append(torch.stack([highest, total, weights @ self._is_boundary, weights @ self._has_no_space]))
            distributions.add(slice(start, start + step), weights, total)
        distributions.samples += 1
        highest, total, boundary, no_space = torch.cat(parts, 1).cpu().double().numpy()[:, rows]
        target_logits = logits[torch.from_numpy(rows), torch.from_numpy(targets)].cpu().double().numpy()
        target = np.exp(target_logits - highest)  # in float64, since it can underflow in float32
        return Masses(target / total, boundary / total, no_space / total)


class _Distributions:
    """Sums over the samples of what the extras need."""

    def __init__(self, reducer: Reducer, logits: Tensor) -> None:
        self.extras = reducer.extras
        self.samples = 0
        needs_mean = self.extras.next_tokens or (self.extras.entropy and not reducer.averages_entropies)
        zeros = reducer._is_boundary.new_zeros
        self.probabilities = zeros(logits.shape) if needs_mean else None
        self.entropies = zeros(len(logits)) if reducer.averages_entropies else None
        self.nothing = zeros(len(logits), 0)

    def add(self, rows: slice, weights: Tensor, total: Tensor) -> None:
        if self.probabilities is not None:
            self.probabilities[rows].addcdiv_(weights, total[:, None])
        if self.entropies is not None:
            self.entropies[rows] += torch.special.entr(weights / total[:, None]).sum(1)

    def summary(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's entropy, its likeliest tokens, and their probabilities."""
        mean = self.nothing if self.probabilities is None else self.probabilities.div_(self.samples)
        likeliest = mean.topk(self.extras.next_tokens)
        if self.entropies is not None:
            entropy = self.entropies / self.samples
        else:
            entropy = torch.special.entr(mean if self.extras.entropy else self.nothing).sum(1)
        return entropy, likeliest.indices, likeliest.values
