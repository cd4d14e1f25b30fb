"""The one reader of tables: CSV, TSV, JSON, Parquet and xlsx, as people save them.

Delimited cells stay the strings that they are, so that `NA` and `1e3` are words until a command asks for numbers.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from ..common.files import require_file, suffix
from ..common.options import InputOptions
from ..errors import InputError, option
from .cells import Row, characters
from .column_names import Role, column_key
from .delimited import open_delimited
from .formats import open_json, open_parquet, open_workbook
from .header import Content, lacking

_OPENERS = {
    ".csv": open_delimited,
    ".tsv": open_delimited,
    ".parquet": open_parquet,
    ".xlsx": open_workbook,
    ".jsonl": open_json,
    ".ndjson": open_json,
    ".json": open_json,
}
TABLE_SUFFIXES = tuple(_OPENERS)
CHUNK_ROWS = 4096
CHUNK_CHARACTERS = 10_000_000

Source: TypeAlias = str | Path | pd.DataFrame


def open_table(source: Source, needs: Sequence[str], options: InputOptions) -> "Table":
    """A file or a DataFrame. A file's header is the first row that holds one of the names in `needs`."""
    if isinstance(source, pd.DataFrame):
        return table_of(source)
    path = require_file(source)
    open_file = _OPENERS.get(suffix(path), open_delimited)
    return Table(str(source), open_file(path, needs, options))


def table_of(frame: pd.DataFrame, name: str = "the table") -> "Table":
    content = Content(list(frame.columns), partial(frame.itertuples, index=False, name=None))
    return Table(name, content, list(frame.dtypes))


class Table:
    """Named columns, and rows that are read when they are asked for."""

    def __init__(self, name: str, content: Content, dtypes: list[object] | None = None) -> None:
        self.name = name
        self._rows = content.rows
        self._dtypes = dtypes
        self.columns: list[str] = []
        for number, column in enumerate(content.columns, 1):
            column = (column.strip() if isinstance(column, str) else column) or f"column_{number}"
            if column in self.columns:
                raise InputError(f"{name} has two columns named {column!r}.")
            self.columns.append(column)

    def find(self, role: Role, chosen: str | None = None) -> str | None:
        """The column that the user chose, or else the only one with a usual name for the role."""
        if chosen is not None:
            return self.column(chosen)
        remedy = f"Pass {option(role.keyword)}."
        return self._only(role.names, remedy) or self._only(role.rarer_names, remedy)

    def require(self, role: Role, chosen: str | None = None) -> str:
        found = self.find(role, chosen)
        if found is None:
            raise InputError(f"{lacking(self.name, role.names, self.columns)} Name it with {option(role.keyword)}.")
        return found

    def column(self, name: str) -> str:
        """The column of that name, in any case and spacing."""
        found = self.column_if_any(name)
        if found is None:
            raise InputError(lacking(self.name, [name], self.columns))
        return found

    def column_if_any(self, name: str) -> str | None:
        return name if name in self.columns else self._only([name], "Rename one of them.")

    def _only(self, names: Sequence[str], remedy: str) -> str | None:
        wanted = set(map(column_key, names))
        found = [name for name in self.columns if column_key(name) in wanted]
        if len(found) > 1:
            raise InputError(f"In {self.name}, {' and '.join(map(repr, found))} could both be meant. {remedy}")
        return found[0] if found else None

    def rows(self) -> Iterator[Row]:
        return iter(self._rows())

    def count_rows(self) -> int:
        return sum(1 for _ in self.rows())

    def frame(self, rows: Iterable[Row] | None = None) -> pd.DataFrame:
        """Some rows, or by default all, with each cell as it was read."""
        return pd.DataFrame(list(self.rows() if rows is None else rows), columns=self.columns, dtype=object)

    def chunks(self) -> Iterator[pd.DataFrame]:
        """The rows in frames. An empty table gives one empty frame, which still has the columns."""
        rows = self.rows()
        yield self.frame(_next_chunk(rows))
        while chunk := _next_chunk(rows):
            yield self.frame(chunk)

    def typed(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Rows of this table with the dtypes that they had, if they came as a DataFrame."""
        if self._dtypes is None:
            return frame
        return frame.astype(dict(zip(self.columns, self._dtypes, strict=True)))


def _next_chunk(rows: Iterator[Row]) -> list[Row]:
    chunk = []
    size = 0
    for row in islice(rows, CHUNK_ROWS):
        chunk.append(row)
        size += characters(row)
        if size > CHUNK_CHARACTERS:
            break
    return chunk
