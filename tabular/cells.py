"""The cells of a table, as text and as numbers."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError

MISSING = ("", "na", "n/a", "#n/a", "nan", ".", "null", "none", "inf", "-inf")  # R gives Inf for the log of 0
# Soft hyphens, zero-width spaces, direction marks and byte-order marks. Joiners stay: some scripts need them.
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?")
Row = Sequence[Any]


def as_text(cell: Any) -> str:
    """A cell as it reads on the screen: nothing for a missing value, and 1 for a spreadsheet's 1.0."""
    if isinstance(cell, str):
        return cell
    if cell is None or cell is pd.NA or (isinstance(cell, float) and cell != cell):
        return ""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def cells_as_text(column: pd.Series, required: bool = False) -> pd.Series:
    codes, cells = pd.factorize(column, use_na_sentinel=False)
    texts = pd.Series(np.array([as_text(cell).strip() for cell in cells], object)[codes], column.index, dtype=object)
    if required and (texts == "").any():
        raise InputError(f"Column {column.name!r} is empty in data row {(texts == '').idxmax() + 1}. Fill it in.")
    return texts


def visible(text: str) -> str:
    """A text without the characters that a reader does not see."""
    return text if text.isascii() else text.translate(_INVISIBLE)


def defused(cell: Any) -> Any:
    """A cell with an apostrophe before it, if a spreadsheet would run it as a formula or if it looks defused."""
    is_formula = isinstance(cell, str) and len(cell) > 1 and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def restored(cell: str) -> str:
    """The inverse of `defused`."""
    return cell[1:] if cell.startswith("'") and defused(cell[1:]) == cell else cell


def is_blank(row: Row) -> bool:
    return not (row and as_text(row[0]).strip()) and not any(as_text(cell).strip() for cell in row)


def width(row: Row) -> int:
    """The number of columns, without the empty ones that spreadsheets leave at the end."""
    return max(index for index, cell in enumerate(row, 1) if as_text(cell).strip())


def numbers(column: pd.Series, decimal: str | None = None) -> pd.Series:
    """A column as floats, with NaN for `NA`, `.` and the like. Decimal commas are read where they are unambiguous."""
    codes, cells = pd.factorize(column.map(as_text))
    text = pd.Series(cells, dtype=str).str.strip()
    present = ~text.str.lower().isin(MISSING)
    text = text[present].str.replace("(?<=[0-9])[ '’\u00a0\u202f](?=[0-9]{3})", "", regex=True).str.replace("−", "-")

    def pattern(mark: str, group: str) -> str:
        return rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"

    fits = {".": text.str.fullmatch(pattern(".", ",")), ",": text.str.fullmatch(pattern(",", "."))}
    if decimal is None:
        commas = text[text.str.contains(",")]
        if len(commas) and fits["."].all() and fits[","].all():
            raise InputError(
                f"In column {column.name!r}, the comma of {commas.iloc[0]!r} may mark decimals or thousands. "
                "Pass --decimal , or --decimal ."
            )
        dotted, whole = text[text.str.contains(".", regex=False)], text[text.str.fullmatch(r"\d+")].astype(float)
        could_be_thousands = len(dotted) and not len(commas) and fits[","].all() and dotted.str.count(r"\.").max() == 1
        if could_be_thousands and dotted.astype(float).max() < whole[whole > 0].median() / 10:
            raise InputError(
                f"In column {column.name!r}, the dot of {dotted.iloc[0]!r} may mark thousands, since other values are "
                f"near {whole.median():g}. Pass --decimal , or --decimal ."
            )
        decimal = "," if len(commas) and fits[","].sum() > fits["."].sum() else "."
    if not fits[decimal].all():
        raise InputError(f"Column {column.name!r} holds {text[~fits[decimal]].iloc[0]!r}, which is not a number.")
    plain = text.str.replace("." if decimal == "," else ",", "").str.replace(",", ".")
    return pd.Series(plain.astype(float).reindex(present.index).to_numpy()[codes], column.index, name=column.name)
