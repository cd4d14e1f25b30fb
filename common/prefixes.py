"""Computing once what the rows of a batch share. In a causal model without noise, one prefix has one state."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .inference import FrozenLinear
from .loading import Model

LEAST_SAVING = 0.05  # the share of a batch that must repeat, to pay for gathering the rest
ROWS_MULTIPLE = 32  # oneDNN compiles, and keeps, half a megabyte of code for each shape that it meets.
SHORT_ROW = 31  # tokens. Up to here, padding costs less than parting rows that begin alike.


def batches_by_prefix(rows: list[list[int]], size: int, most_rows: int | None = None) -> Iterator[list[int]]:
    """Indices in batches of at most `size` places. Rows go by length, within a factor of two, then by ids."""
    order = sorted(range(len(rows)), key=lambda index: (-max(len(rows[index]), SHORT_ROW).bit_length(), rows[index]))
    batch: list[int] = []
    longest = 0
    for index in order:
        longest = max(longest, len(rows[index]))
        if batch and (len(batch) == most_rows or (len(batch) + 1) * longest > size):
            yield batch
            batch = []
            longest = len(rows[index])
        batch.append(index)
    if batch:
        yield batch


@contextmanager
def once_per_prefix(model: Model, rows: list[list[int]]) -> Iterator[np.ndarray]:
    """While this lasts, the body of a `parted` model skips padding and repeated prefixes, except in attention itself.

    Args:
        rows: the batch, before it is padded on the right.

    Yields:
        For each place in the padded batch, the first that has its prefix, counted through the batch.
    """
    prefix_of_place = _number_prefixes(rows)
    _, place_of_prefix = np.unique(prefix_of_place, return_index=True)
    with ExitStack() as hooks:
        if len(place_of_prefix) < (1 - LEAST_SAVING) * prefix_of_place.size:
            gathered = np.pad(place_of_prefix, (0, -len(place_of_prefix) % ROWS_MULTIPLE))
            gather = partial(_gather, torch.as_tensor(gathered, device=model.device))
            scatter = partial(_scatter, torch.as_tensor(prefix_of_place, device=model.device))
            for part in _token_wise_parts(model):
                hooks.enter_context(part.register_forward_pre_hook(gather))
                hooks.enter_context(part.register_forward_hook(scatter))
        yield place_of_prefix[prefix_of_place]


def _number_prefixes(rows: list[list[int]]) -> np.ndarray:
    """[rows, longest]: a number for the prefix that ends at each place. Padding gets that of any other place."""
    numbers = np.zeros((len(rows), max(map(len, rows))), int)
    known: dict[tuple[int, int], int] = {}  # by the prefix before it and its last token
    for index, row in enumerate(rows):
        prefix = -1
        for position, token in enumerate(row):
            prefix = numbers[index, position] = known.setdefault((prefix, token), len(known))
    return numbers


def _token_wise_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts that take each token by itself."""
    for name, child in module.named_children():
        if name == "mlp" or isinstance(child, FrozenLinear):
            yield child
        else:
            yield from _token_wise_parts(child)


def _gather(places: Tensor, module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    (states,) = inputs
    chosen = states.flatten(0, -2).index_select(0, places.to(states.device))
    return chosen[None] if states.ndim == 3 else chosen  # OPT flattens the batch for some layers.


def _scatter(prefix_of_place: Tensor, module: nn.Module, inputs: Any, states: Tensor) -> Tensor:
    places = prefix_of_place if states.ndim == 3 else prefix_of_place.flatten()
    return nn.functional.embedding(places.to(states.device), states.flatten(0, -2))
