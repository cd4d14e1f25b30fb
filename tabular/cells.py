"""The cells of a table, as text and as numbers."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, option

MISSING = ("", "na", "n/a", "#n/a", "nan", ".", "null", "none", "inf", "-inf")  # R gives Inf for the log of 0
# Soft hyphens, zero-width spaces, direction marks and byte-order marks. Joiners stay: some scripts need them.
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_NUMBER = re.compile(r"[+-]?[\d.,]+([eE][+-]?\d+)?")
_THOUSANDS_SPACE = "(?<=[0-9])[ '’\u00a0\u202f](?=[0-9]{3})"
_NUMBER_WITH_DECIMAL_MARK = {
    mark: rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{thousands}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    for mark, thousands in ((".", ","), (",", "."))
}
Row = Sequence[Any]


def as_text(cell: Any) -> str:
    """A cell as it reads on the screen: nothing for a missing value, and 1 for a spreadsheet's 1.0."""
    if isinstance(cell, str):
        return cell
    if cell is None or cell is pd.NA or (isinstance(cell, float) and cell != cell):
        return ""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def cells_as_text(column: pd.Series, required: bool = False) -> pd.Series:
    """`as_text` of each cell, stripped. With `required`, an empty one is an error."""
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


def characters(row: Row) -> int:
    return sum(len(cell) for cell in row if isinstance(cell, str))


def is_blank(row: Row) -> bool:
    if row and as_text(row[0]).strip():  # as nearly always, and quick to see
        return False
    return not any(as_text(cell).strip() for cell in row)


def width(row: Row) -> int:
    """The number of columns, without the empty ones that spreadsheets leave at the end."""
    return max(index for index, cell in enumerate(row, 1) if as_text(cell).strip())


def holds_numbers(column: pd.Series, least_share: float) -> bool:
    """Whether at least this share of the cells that are not missing look like numbers."""
    cells = cells_as_text(column)
    present = cells[~cells.str.lower().isin(MISSING)].str.replace(_THOUSANDS_SPACE, "", regex=True)
    return bool(present.str.replace("−", "-").str.fullmatch(_NUMBER.pattern).mean() >= least_share)


def numbers(column: pd.Series, decimal: str | None = None) -> pd.Series:
    """A column as floats, with NaN for `NA`, `.` and the like. Decimal commas are read where they are unambiguous."""
    codes, cells = pd.factorize(column.map(as_text))
    text = pd.Series(cells, dtype=str).str.strip()
    is_present = ~text.str.lower().isin(MISSING)
    text = text[is_present].str.replace(_THOUSANDS_SPACE, "", regex=True).str.replace("−", "-")

    fits = {mark: text.str.fullmatch(pattern) for mark, pattern in _NUMBER_WITH_DECIMAL_MARK.items()}
    decimal = decimal or _decimal_mark(column.name, text, fits)
    if not fits[decimal].all():
        raise InputError(f"Column {column.name!r} holds {text[~fits[decimal]].iloc[0]!r}, which is not a number.")
    thousands = "." if decimal == "," else ","
    values = text.str.replace(thousands, "").str.replace(",", ".").astype(float)
    return pd.Series(values.reindex(is_present.index).to_numpy()[codes], column.index, name=column.name)


def _decimal_mark(name: object, text: pd.Series, fits: dict[str, pd.Series]) -> str:
    """The mark that a column's cells bear out. `fits` says which of them are numbers under each mark."""
    remedy = f"Pass {option('decimal', ',')} or {option('decimal', '.')}"
    with_comma = text[text.str.contains(",")]
    if len(with_comma):
        if fits["."].all() and fits[","].all():
            example = with_comma.iloc[0]
            raise InputError(f"In column {name!r}, the comma of {example!r} may mark decimals or thousands. {remedy}")
        return "," if fits[","].sum() > fits["."].sum() else "."

    with_dot = text[text.str.contains(".", regex=False)]
    if len(with_dot) and fits[","].all() and with_dot.str.count(r"\.").max() == 1:
        whole = text[text.str.fullmatch(r"\d+")].astype(float)
        if with_dot.astype(float).max() < whole[whole > 0].median() / 10:
            raise InputError(
                f"In column {name!r}, the dot of {with_dot.iloc[0]!r} may mark thousands, since other values are "
                f"near {whole.median():g}. {remedy}"
            )
    return "."
