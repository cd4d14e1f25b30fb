"""From logits, which are too large to keep, to the few numbers that a text keeps of each prediction."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...common.loading import Tokenizer
from ...errors import InputError
from .alignment import word_initial_tokens
from .model_traits import end_tokens
from .scores import Masses, Predictions

CPU_ROWS_AT_ONCE = 256  # through the head, which then reads its weights seldom enough
CPU_LOGITS_AT_ONCE = 2**18  # through the softmax, so that they stay in the cache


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
        self.is_boundary = torch.tensor(is_boundary, dtype=exact, device=head.device)
        self.has_no_space = torch.tensor(~self.starts_with_space, dtype=exact, device=head.device)


class Tally:
    """Adds up the samples of some predictions. Several predictions may come from one row of a model's states.

    Args:
        head: what makes logits of states.
        row_count: how many rows there are.
        rows: the row that makes each prediction.
        targets: the token that does follow in each.
        group_sizes: how many samples each group counts as, however many it gets.
        streams: how many streams the groups take turns in.
    """

    def __init__(
        self,
        reducer: Reducer,
        head: Callable[[Tensor], Tensor],
        row_count: int,
        rows: np.ndarray,
        targets: np.ndarray,
        group_sizes: np.ndarray,
        streams: int = 1,
    ) -> None:
        self.reducer = reducer
        self.head = head
        self.row_count = row_count
        self.rows = rows
        self.targets = targets
        self.group_sizes = group_sizes
        self.streams = streams
        self.sums = np.zeros((len(Masses._fields), len(group_sizes), len(targets)))
        self.counts = np.zeros((len(group_sizes), row_count), int)
        self.distributions = _Distributions(reducer, streams, row_count)

    def add(self, states: Tensor, groups: np.ndarray, rows: np.ndarray) -> None:
        """Some samples of some rows: their states, [samples, rows, width], and the group of each sample."""
        served = np.flatnonzero(np.isin(self.rows, rows))  # the predictions that these rows make
        # Where each sample of each of those stands, once the states are flat.
        places = np.arange(len(groups))[:, None] * len(rows) + np.searchsorted(rows, self.rows[served])
        targets = np.tile(self.targets[served], len(groups))
        slots = groups[:, None] % self.streams * self.row_count + rows  # of `_Distributions`
        masses = self._masses(states.flatten(0, 1), places.ravel(), targets, slots.ravel())
        for sums, mass in zip(self.sums, masses, strict=True):
            np.add.at(sums, (groups[:, None], served), mass.reshape(places.shape))
        np.add.at(self.counts, (groups[:, None], rows), 1)

    def relative_variance(self, last_has_no_target: bool) -> np.ndarray:
        """[streams, rows]: how far a stream's groups differ in the masses that a word's surprisal is made of."""
        masses = Masses(*self.sums)
        by_stream = np.reshape([masses.target, masses.boundary], (2, -1, self.streams, len(self.rows)))
        relative = by_stream / by_stream.mean(1, keepdims=True).clip(np.finfo(float).tiny)
        of_target, of_boundary = relative.var(1, ddof=1)
        if last_has_no_target:
            of_target[:, -1] = 0
        variance = np.zeros((self.streams, self.row_count))
        variance[:, self.rows] = of_target + of_boundary
        return variance

    def predictions(self) -> Predictions:
        if not np.isfinite(self.sums).all():
            raise InputError("The model's predictions are not finite.")
        sums = self.sums * (self.group_sizes[:, None] / self.counts[:, self.rows])
        stream_counts = self.counts.reshape(-1, self.streams, self.row_count).sum(0)
        summary = self.distributions.summary(stream_counts)
        return Predictions(Masses(*sums), *(part.cpu().numpy()[self.rows] for part in summary))

    @torch.inference_mode()
    def _masses(self, states: Tensor, places: np.ndarray, targets: np.ndarray, slots: np.ndarray) -> Masses:
        """Those of each target, at its place among the states."""
        step = CPU_ROWS_AT_ONCE if states.device.type == "cpu" else len(states)
        target_logits = np.empty(len(targets))
        totals = []
        for start in range(0, len(states), step):
            logits = self.head(states[start : start + step])
            is_here = (start <= places) & (places < start + step)
            at_targets = torch.from_numpy(places[is_here] - start), torch.from_numpy(targets[is_here])
            target_logits[is_here] = logits[at_targets].cpu().double().numpy()
            totals.append(self._totals(logits, slots[start : start + step]))
        highest, total, boundary, no_space = torch.cat(totals, 1).cpu().double().numpy()[:, places]
        target = np.exp(target_logits - highest)  # in float64, since it can underflow in float32
        return Masses(target / total, boundary / total, no_space / total)

    def _totals(self, logits: Tensor, slots: np.ndarray) -> Tensor:
        """Each row's highest logit, and Σ exp(logit − highest) over all tokens, boundaries and those without space."""
        reducer = self.reducer
        step = max(1, CPU_LOGITS_AT_ONCE // logits.shape[1]) if logits.device.type == "cpu" else len(logits)
        parts = []
        for start in range(0, len(logits), step):
            part = logits[start : start + step].to(reducer.is_boundary.dtype)
            highest = part.amax(1)
            weights = (part - highest[:, None]).exp_()
            total = weights.sum(1)
            parts.append(torch.stack([highest, total, weights @ reducer.is_boundary, weights @ reducer.has_no_space]))
            self.distributions.add(slots[start : start + step], weights, total)
        return torch.cat(parts, 1)


class _Distributions:
    """Sums over the samples of what the extras need. Each stream has a slot for each row."""

    def __init__(self, reducer: Reducer, streams: int, row_count: int) -> None:
        self.extras = reducer.extras
        needs_mean = self.extras.next_tokens or (self.extras.entropy and not reducer.averages_entropies)
        zeros = reducer.is_boundary.new_zeros
        self.probabilities = zeros(streams * row_count, len(reducer.is_boundary)) if needs_mean else None
        self.entropies = zeros(streams * row_count, 1) if reducer.averages_entropies else None
        self.nothing = zeros(row_count, 0)

    def add(self, slots: np.ndarray, weights: Tensor, total: Tensor) -> None:
        if self.probabilities is None and self.entropies is None:
            return
        index = torch.from_numpy(slots).to(weights.device)
        probabilities = weights / total[:, None]
        if self.probabilities is not None:
            self.probabilities.index_add_(0, index, probabilities)
        if self.entropies is not None:
            self.entropies.index_add_(0, index, torch.special.entr(probabilities).sum(1, keepdim=True))

    def summary(self, counts: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's entropy, its likeliest tokens, and their probabilities. `counts` are [streams, rows]."""
        mean = self.nothing if self.probabilities is None else _mean_of_streams(self.probabilities, counts)
        likeliest = mean.topk(self.extras.next_tokens)
        if self.entropies is not None:
            entropy = _mean_of_streams(self.entropies, counts)[:, 0]
        else:
            entropy = torch.special.entr(mean if self.extras.entropy else self.nothing).sum(1)
        return entropy, likeliest.indices, likeliest.values


def _mean_of_streams(sums: Tensor, counts: np.ndarray) -> Tensor:
    """In place, since these are as large as logits."""
    divisors = torch.from_numpy(len(counts) * counts).to(sums)
    first, *others = sums.unflatten(0, counts.shape).div_(divisors[..., None])
    for other in others:
        first += other
    return first
