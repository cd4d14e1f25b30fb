"""A classifier's input: finding the text columns of a table, tokenising them, and padding batches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..common.loading import plain_backend
from ..tabular.cells import as_text
from ..tabular.reader import Table, column_key

# The usual names of a text's column, each with that of its pair's.
PAIRS = {
    "text": "text_pair",
    "premise": "hypothesis",
    "sentence1": "sentence2",
    "question1": "question2",
    "text1": "text2",
    "text_a": "text_b",
}
TEXT_COLUMNS = (*PAIRS, "sentence", "content", "review", "tweet", "comment", "message", "document", "question")
LABEL_COLUMNS = ("label", "labels", "class", "category", "target", "sentiment", "gold_label", "intent")

# A tokenizer needs a hundred times the memory of its input, so it gets no more of a text than can matter.
MOST_CHARACTERS_A_TOKEN = 500
BATCH_CHARACTERS = 1_000_000

Example = dict[str, Any]


def text_columns(table: Table, text: str | None, pair: str | None) -> list[str]:
    """The column of the texts, and that of their pairs if there is one."""
    if text is None and pair is None and {"question", "sentence"} <= set(map(column_key, table.columns)):  # QNLI
        return [table.require(name, [], "--text-column") for name in ("question", "sentence")]
    first = table.require(text, TEXT_COLUMNS, "--text-column")
    usual = {column_key(name): second for name, second in PAIRS.items()}.get(column_key(first))
    second = table.find(pair, [usual] if usual else [], "--pair-column")
    return [first] if second is None else [first, second]


def encode(tokenizer: Any, texts: pd.DataFrame, max_length: int) -> list[Example]:
    """Tokenise one or two columns of texts. Each example says whether it was `cut` to `max_length`."""
    backend = plain_backend(tokenizer)
    backend.enable_truncation(max_length)
    longest = MOST_CHARACTERS_A_TOKEN * max_length
    rows = [tuple(as_text(cell).strip()[:longest] for cell in row) for row in texts.itertuples(index=False, name=None)]
    examples: list[Example] = [{}] * len(rows)
    for indices in batches_by_length([sum(map(len, row)) for row in rows], BATCH_CHARACTERS, most=2048):
        inputs = [rows[index] if len(rows[index]) == 2 else rows[index][0] for index in indices]
        for index, encoding in zip(indices, backend.encode_batch_fast(inputs), strict=True):
            ids, types = np.array(encoding.ids, np.int32), np.array(encoding.type_ids, np.int8)
            examples[index] = {"input_ids": ids, "token_type_ids": types, "cut": bool(encoding.overflowing)}
    backend.no_truncation()
    return examples


def real_tokens(example: Mapping[str, Any], field: str = "input_ids") -> np.ndarray:
    """A field of an example without any padding that it came with."""
    values = np.asarray(example[field])
    return values[np.asarray(example["attention_mask"], bool)] if "attention_mask" in example else values


def collate(examples: Sequence[Mapping[str, Any]], limit: int) -> dict[str, Tensor]:
    """Pad a batch, to a multiple of 8 where `limit` allows: kernels are compiled anew for each length."""
    fields = [name for name in ("input_ids", "token_type_ids") if name in examples[0]]
    rows = {name: [real_tokens(example, name) for example in examples] for name in fields}
    lengths = np.array([len(row) for row in rows["input_ids"]])
    mask = np.arange(max(lengths.max(), min(-(-max(lengths.max(), 1) // 8) * 8, limit))) < lengths[:, None]
    batch = {"attention_mask": torch.from_numpy(mask.astype(np.int64))}
    for name in fields:
        padded = np.zeros(mask.shape, np.int64)
        padded[mask] = np.concatenate(rows[name])
        batch[name] = torch.from_numpy(padded)
    for name in ("label", "labels"):
        if name in examples[0]:
            labels = torch.from_numpy(np.array([np.asarray(example[name]) for example in examples]))
            batch["labels"] = labels.float() if labels.is_floating_point() else labels  # MPS has no float64
    return batch


def batches_by_length(lengths: Sequence[int], tokens: int, most: int | None = None) -> Iterator[list[int]]:
    """Indices in batches of similar length, longest first, each of about that many tokens and at `most` rows."""
    order = np.argsort(-np.asarray(lengths), kind="stable").tolist()
    start = 0
    while start < len(order):
        size = min(max(1, tokens // max(lengths[order[start]], 1)), most or len(order))
        yield order[start : start + size]
        start += size
