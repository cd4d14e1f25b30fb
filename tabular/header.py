"""Finding the header of a sheet or a delimited file, which may have titles above it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..common.messages import log
from ..errors import InputError, option
from .cells import Row, as_text, is_blank, width
from .column_names import column_key

HEADER_SEARCH = 50  # rows


class Content(NamedTuple):
    """What a file of any format holds."""

    columns: list[str]
    rows: Callable[[], Iterable[Row]]  # Each call reads the file anew.


def header_index(top: Sequence[Row], needs: Sequence[str]) -> int | None:
    """The first row with a needed column. A title may be that one word too, so a wider row goes before it."""
    wanted = set(map(column_key, needs))
    found = [index for index, row in enumerate(top) if not wanted.isdisjoint(map(column_key, row))]
    return min(found, key=lambda index: (width(top[index]) == 1, index), default=None)


def lacking(table: str, wanted: Sequence[str], present: Sequence[object]) -> str:
    """The message for a missing column."""
    shown = ", ".join(repr(as_text(name)[:40]) for name in present[:20]) or "nothing"
    usual = " or ".join(map(repr, wanted[:4])) + (" or the like" if len(wanted) > 4 else "")
    return f"{table} has no column {usual}. It has {shown}."


def no_header(table: str, needs: Sequence[str], first_row: Row) -> InputError:
    remedy = f"Name the column with its option, such as {option('text_column')} or {option('word_column')}."
    return InputError(f"{lacking(table, needs, first_row)} {remedy}")


def under_header(table: str, needs: Sequence[str], above: Sequence[Row], found: Content) -> Content:
    """The rows under a header, without blank ones and with short ones filled up. `above` are the rows before it."""
    names = [as_text(cell) for cell in found.columns[: width(found.columns)]]
    titles = [row for row in above if not is_blank(row)]
    if _are_data(above, len(names)):
        raise no_header(table, needs, titles[0])
    if titles:
        log.warning("In %s, the header is row %d. The rows above it are left out.", table, len(above) + 1)

    def rows() -> Iterator[Row]:
        for number, row in enumerate(found.rows(), 1):
            if len(row) > len(names) and not is_blank(row[len(names) :]):
                raise InputError(
                    f"Row {number} under the header of {table} has {len(row)} cells, and the header has "
                    f"{len(names)}. A cell that holds the delimiter needs quotation marks around it."
                )
            is_empty_on_purpose = len(names) == 1 and row == [""]
            if is_empty_on_purpose or not is_blank(row):
                yield row if len(row) == len(names) else [*row, *[""] * len(names)][: len(names)]

    return Content(names, rows)


def _are_data(above: Sequence[Row], columns: int) -> bool:
    """Whether the rows above are as full as the table's, so that the supposed header is only a row of data."""
    is_full = [sum(bool(as_text(cell).strip()) for cell in row) >= columns for row in above]
    # A title can be as wide as a narrow table, so there it takes more to show this.
    if columns == 1:
        return is_full[-2:] == [True, True]
    if columns == 2:
        return is_full[-1:] == [True]
    return any(is_full)
