"""A classifier's input: finding the text columns of a table, tokenising them, and padding batches."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..common.inference import batches_by_length
from ..common.loading import Tokenizer, plain_backend
from ..tabular.cells import as_text
from ..tabular.column_names import CLASSIFIED_TEXT, QUESTION_AND_ANSWER, SECOND_OF_PAIR, Role, column_key
from ..tabular.reader import Table

# A tokenizer needs a hundred times the memory of its input, so it gets no more of a text than can matter.
MOST_CHARACTERS_A_TOKEN = 500
BATCH_CHARACTERS = 1_000_000
PADDED_MULTIPLE = 8  # Kernels are compiled anew for each length.

Example = dict[str, Any]  # input_ids, and perhaps token_type_ids and labels


def text_columns(table: Table, text: str | None, pair: str | None) -> list[str]:
    """The column of the texts, and that of their pairs if there is one. `text` and `pair` are the user's choice."""
    if text is None and pair is None and all(map(table.column_if_any, QUESTION_AND_ANSWER)):
        return [table.column(name) for name in QUESTION_AND_ANSWER]
    first = table.require(CLASSIFIED_TEXT, text)
    usual = tuple(second for name, second in SECOND_OF_PAIR.items() if column_key(name) == column_key(first))
    second = table.find(Role("pair_column", usual), pair)
    return [first] if second is None else [first, second]


class Encoded(NamedTuple):
    examples: list[Example]
    truncated: int  # how many of them


def text_rows(texts: pd.DataFrame, max_length: int) -> list[tuple[str, ...]]:
    """Each row's one or two texts, as the tokenizer gets them."""
    longest = MOST_CHARACTERS_A_TOKEN * max_length
    return [tuple(as_text(cell).strip()[:longest] for cell in row) for row in texts.itertuples(index=False, name=None)]


def encode(tokenizer: Tokenizer, texts: pd.DataFrame, max_length: int) -> Encoded:
    """Tokenise one or two columns of texts."""
    backend = plain_backend(tokenizer)
    backend.enable_truncation(max_length)
    rows = text_rows(texts, max_length)
    examples: list[Example] = [{}] * len(rows)
    truncated = 0
    for indices in batches_by_length([sum(map(len, row)) for row in rows], BATCH_CHARACTERS, most_rows=2048):
        inputs = [rows[index] if len(rows[index]) == 2 else rows[index][0] for index in indices]
        for index, encoding in zip(indices, backend.encode_batch_fast(inputs), strict=True):
            examples[index] = {
                "input_ids": np.array(encoding.ids, np.int32),
                "token_type_ids": np.array(encoding.type_ids, np.int8),
            }
            truncated += bool(encoding.overflowing)
    backend.no_truncation()
    return Encoded(examples, truncated)


def real_tokens(example: Mapping[str, Any], field: str = "input_ids") -> np.ndarray:
    """A field of an example without any padding that it came with."""
    values = np.asarray(example[field])
    return values[np.asarray(example["attention_mask"], bool)] if "attention_mask" in example else values


def pad(examples: Sequence[Mapping[str, Any]], limit: int) -> dict[str, Tensor]:
    """A model's inputs, padded on the right, to a multiple of 8 where `limit` allows.

    `DataCollatorWithPadding` does the same, but needs a tokenizer and is far slower: see docs/performance.md.
    """
    fields = [name for name in ("input_ids", "token_type_ids") if name in examples[0]]
    rows = {name: [real_tokens(example, name) for example in examples] for name in fields}
    lengths = np.array([len(row) for row in rows["input_ids"]])
    rounded_up = math.ceil(max(lengths.max(), 1) / PADDED_MULTIPLE) * PADDED_MULTIPLE
    mask = np.arange(max(lengths.max(), min(rounded_up, limit))) < lengths[:, None]
    batch = {"attention_mask": torch.from_numpy(mask.astype(np.int64))}
    for name in fields:
        padded = np.zeros(mask.shape, np.int64)
        padded[mask] = np.concatenate(rows[name])
        batch[name] = torch.from_numpy(padded)
    return batch


def collate(examples: Sequence[Mapping[str, Any]], limit: int) -> dict[str, Tensor]:
    """`pad`, with the labels."""
    batch = pad(examples, limit)
    for name in ("label", "labels"):
        if name in examples[0]:
            labels = torch.from_numpy(np.array([np.asarray(example[name]) for example in examples]))
            batch["labels"] = labels.float() if labels.is_floating_point() else labels  # MPS has no float64.
    return batch
