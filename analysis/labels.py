"""Labels as people type them: names or numbers, one or several, in any case and spacing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ..cells import as_text
from ..errors import InputError

MISSING_LABELS = ("NA", "NaN", "#N/A")
Labels = tuple[str, ...]  # those of one row


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | np.ndarray)


def parse_labels(cell: Any, separator: str | None = None) -> Labels:
    """The labels in a cell. A whole number is the same label with or without its `.0`."""
    parts = cell if is_list(cell) else as_text(cell).split(separator) if separator else [cell]
    names = (re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(as_text(part).split())) for part in parts)
    return tuple(name for name in names if name)


def label_key(name: str) -> str:
    """What spellings of one label share: they may differ in case, in Unicode form and by a full stop."""
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


def class_names(rows: Iterable[Labels]) -> list[str]:
    """The classes, numbers by value and names by alphabet, each in its commonest spelling."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(name for row in rows for name in row).most_common():
        spellings.setdefault(label_key(name), name)
    numeric = all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in spellings.values())
    return sorted(spellings.values(), key=lambda name: float(name) if numeric else name.casefold())


def label_targets(rows: Iterable[Labels], names: Collection[str], multi_label: bool, where: str) -> np.ndarray:
    """Class indices or, for multi-label data, rows of 0 and 1."""
    index = {label_key(name): number for number, name in enumerate(names)}
    rows = list(rows)
    if unseen := sorted({name for row in rows for name in row if label_key(name) not in index}):
        raise InputError(f"{where} has labels that training does not: {', '.join(map(repr, unseen[:10]))}.")
    if not multi_label:
        return np.array([index[label_key(row[0])] for row in rows], np.int64)
    targets = np.zeros((len(rows), len(names)), np.float32)
    for target, row in zip(targets, rows, strict=True):
        target[[index[label_key(name)] for name in row]] = 1
    return targets
