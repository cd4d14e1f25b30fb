"""Labels as people type them: names or numbers, one or several, in any case and spacing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError
from ..tabular.cells import as_text
from ..tabular.column_names import LABEL
from ..tabular.reader import Table

MISSING_LABELS = ("na", "n/a", "#n/a", "nan", "null", "<na>")  # in any case
_ITEM = r"""'([^']*)'|"([^"]*)"|(-?[\d.]+|True|False|true|false)"""
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_ITEM})(?:[,\s]+|(?=\])))*\]")  # as pandas, NumPy and JSON print one
_FLAGS = {"0": False, "1": True, "false": False, "true": True}
Labels = tuple[str, ...]  # those of one row


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | np.ndarray)


def parse_labels(cell: Any, separator: str | None = None) -> Labels:
    """The labels in a cell. A whole number is the same label with or without its `.0`."""
    parts = cell if is_list(cell) else [cell]
    if separator and not is_list(cell):
        parts = as_text(cell).split(separator)
    names = (re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(as_text(part).split())) for part in parts)
    return tuple(name for name in names if name)


def _unprinted(cell: Any) -> Any:
    if isinstance(cell, str) and _PRINTED_LIST.fullmatch(cell.strip()):
        return ["".join(groups) for groups in re.findall(_ITEM, cell)]
    return cell


def _flags(cells: Iterable[Any]) -> list[bool | None]:
    """Each cell as yes or no, or None if it is neither."""
    return [_FLAGS.get(re.sub(r"\.0*$", "", as_text(cell).strip().lower())) for cell in cells]


class LabelReading(NamedTuple):
    rows: list[Labels | None]  # None for a row that was not labelled, and () for one to which no label applies
    multi_label: bool
    source: str  # the column or columns
    flag_columns: tuple[str, ...] = ()  # where each label has a column of its own


def read_labels(
    table: Table, frame: pd.DataFrame, texts: Collection[str], chosen: str | None, separator: str | None
) -> LabelReading | None:
    """The one step that decides what a table's labels are, or None if it has none. `texts` are its text columns."""
    column = table.find(LABEL, chosen)
    if column is None:
        return _from_label_columns(frame.drop(columns=list(texts)))
    cells = [_unprinted(cell) for cell in frame[column]]
    if _are_multi_hot(cells):
        return LabelReading(
            [_applying(count(), _flags(cell)) if is_list(cell) else None for cell in cells], True, column
        )
    rows = [parse_labels(cell, separator) or (() if is_list(cell) else None) for cell in cells]
    return LabelReading(rows, any(map(is_list, cells)) or separator is not None, column)


def _from_label_columns(frame: pd.DataFrame) -> LabelReading | None:
    """A column of 0 and 1 for each label, unless another column could be the label."""
    flags = {name: _flags(frame[name]) for name in frame}
    others = [name for name, values in flags.items() if None in values]
    names = [name for name in flags if name not in others]
    may_be_the_label = any(frame[name].map(as_text).duplicated().any() for name in others)  # unlike an id
    if len(names) < 2 or may_be_the_label or frame.empty:
        return None
    rows = zip(*(flags[name] for name in names), strict=True)
    return LabelReading(
        [_applying(names, row) for row in rows], True, ", ".join(map(str, names)), tuple(map(str, names))
    )


def _are_multi_hot(cells: list[Any]) -> bool:
    """Whether the lists all hold only 0 and 1, and the same number of those."""
    lists = [_flags(cell) for cell in cells if is_list(cell)]
    lengths = set(map(len, lists))
    return len(lengths) == 1 and min(lengths) >= 2 and not any(None in row for row in lists)


def _applying(names: Iterable[object], flags: Iterable[bool | None]) -> Labels:
    return tuple(str(name) for name in compress(names, flags))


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
