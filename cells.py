"""The cells of a table, as text and as numbers."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from .errors import InputError

MISSING = ("", "na", "n/a", "#n/a", "nan", ".", "null", "none")
Row = Sequence[Any]


def as_text(cell: Any) -> str:
    """A cell as it reads on the screen: nothing for a missing value, and 1 for a spreadsheet's 1.0."""
    if isinstance(cell, str):
        return cell
    if cell is None or cell is pd.NA or (isinstance(cell, float) and cell != cell):
        return ""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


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
        decimal = "," if len(commas) and fits[","].sum() > fits["."].sum() else "."
    if not fits[decimal].all():
        raise InputError(f"Column {column.name!r} holds {text[~fits[decimal]].iloc[0]!r}, which is not a number.")
    plain = text.str.replace("." if decimal == "," else ",", "").str.replace(",", ".")
    return pd.Series(plain.astype(float).reindex(present.index).to_numpy()[codes], column.index, name=column.name)
