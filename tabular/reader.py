"""The one reader of tables: CSV, TSV, JSON Lines, Parquet and xlsx, as people save them.

Delimited cells stay the strings that they are, so that `NA` and `1e3` are words until a command asks for numbers.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any, TypeAlias
from zipfile import BadZipFile, ZipFile

import pandas as pd

from ..common.files import MAX_LINE, open_text, read_lines, require_file, suffix
from ..common.messages import log
from ..common.options import InputOptions
from ..errors import InputError
from .cells import Row, as_text, is_blank, visible, width
from .delimited import DELIMITERS, HEADER_SEARCH, DelimitedFile

JSON_LINES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", *JSON_LINES)
MAX_ARRAY = 50_000_000  # characters of a JSON array, which is read whole
MAX_INFLATION = 100  # An xlsx or Parquet file may unpack to this many times its size …
ALWAYS_UNPACKED = 100_000_000  # … or to this many bytes.
CHUNK_CHARACTERS = 10_000_000
_NAME_IT = "Name the column with its option, such as --text-column or --word-column."

Source: TypeAlias = str | Path | pd.DataFrame
Texts: TypeAlias = Source | Sequence[str]


def column_key(name: Any) -> str:
    """A column's name without its case and what separates its words: `Word.Nr` is `word_nr`."""
    return re.sub(r"[\s_.-]+", "", visible(as_text(name)).casefold())


class Table:
    """A table in a file or a DataFrame, read a chunk at a time.

    Args:
        needs: column names. The header is the first row that holds one of them, in any case and spacing.
    """

    def __init__(self, source: Source, needs: Iterable[str], options: InputOptions) -> None:
        self.needs, self.options = list(needs), options
        self.columns: list[str]
        self._rows: Callable[[], Iterable[Row]]
        self._dtypes = list(source.dtypes) if isinstance(source, pd.DataFrame) else None
        if isinstance(source, pd.DataFrame):
            self.name = "the table"
            self.columns, self._rows = list(source.columns), partial(source.itertuples, index=False, name=None)
        else:
            self.name, path = str(source), require_file(source)
            openers = {".parquet": self._open_parquet, ".xlsx": self._open_workbook}
            (openers | dict.fromkeys(JSON_LINES, self._open_json)).get(suffix(path), self._open_delimited)(path)
        self.columns = [
            (name.strip() if isinstance(name, str) else name) or f"column_{index}"
            for index, name in enumerate(self.columns, 1)
        ]
        if twice := [name for index, name in enumerate(self.columns) if name in self.columns[:index]]:
            raise InputError(f"{self.name} has two columns named {twice[0]!r}.")

    def find(self, chosen: str | None, usual: Sequence[str], option: str) -> str | None:
        """The column that the user chose with `option`, or else the only one with a usual name."""
        if chosen in self.columns:
            return chosen
        wanted = {column_key(name) for name in (usual if chosen is None else [chosen])}
        found = [name for name in self.columns if column_key(name) in wanted]
        if len(found) > 1:
            raise InputError(f"In {self.name}, {' and '.join(map(repr, found))} could both be meant. Pass {option}.")
        if chosen is not None and not found:
            raise self._lacks([chosen], self.columns)
        return found[0] if found else None

    def require(self, chosen: str | None, usual: Sequence[str], option: str) -> str:
        if (found := self.find(chosen, usual, option)) is None:
            raise InputError(f"{self._lacks(usual, self.columns)} Name the column with {option}.")
        return found

    def rows(self) -> Iterator[Row]:
        return iter(self._rows())

    def chunks(self, size: int = 4096) -> Iterator[pd.DataFrame]:
        """The rows in frames. An empty table gives one empty frame, which still has the columns."""
        rows = self.rows()
        yield self.frame(_next_chunk(rows, size))
        while chunk := _next_chunk(rows, size):
            yield self.frame(chunk)

    def frame(self, rows: Iterable[Row] | None = None) -> pd.DataFrame:
        return pd.DataFrame(list(self.rows() if rows is None else rows), columns=self.columns, dtype=object)

    def typed(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Rows of this table with the dtypes that they had, if they came as a DataFrame."""
        return frame if self._dtypes is None else frame.astype(dict(zip(self.columns, self._dtypes, strict=True)))

    def _lacks(self, names: Sequence[str], present: Sequence[Any]) -> InputError:
        shown = ", ".join(repr(as_text(name)[:40]) for name in present[:20]) or "nothing"
        return InputError(f"{self.name} has no column {' or '.join(map(repr, names))}. It has {shown}.")

    def _header_index(self, top: Sequence[Row]) -> int | None:
        """The first row with a needed column. A title may be that one word too, so a wider row goes before it."""
        wanted = set(map(column_key, self.needs))
        found = [index for index, row in enumerate(top) if not wanted.isdisjoint(map(column_key, row))]
        return min(found, key=lambda index: (width(top[index]) == 1, index), default=None)

    def _set_body(self, above: Sequence[Row], header: Row, rows: Callable[[], Iterable[Row]]) -> None:
        """Take the rows under a header, without blank ones and with short ones filled up."""
        names = [as_text(cell) for cell in header[: width(header)]]
        titles = [row for row in above if not is_blank(row)]
        is_full = [sum(bool(as_text(cell).strip()) for cell in row) >= len(names) for row in above]
        # A title can be as wide as a narrow table, so there it takes more to show that the match is a cell of the data.
        needed = {1: 2, 2: 1}.get(len(names))
        if any(is_full) if needed is None else is_full[-needed:] == [True] * needed:
            raise InputError(f"{self._lacks(self.needs, titles[0])} {_NAME_IT}")
        if titles:
            log.warning("In %s, the header is row %d. The rows above it are left out.", self.name, len(above) + 1)

        def body() -> Iterator[Row]:
            for number, row in enumerate(rows(), 1):
                if len(row) > len(names) and not is_blank(row[len(names) :]):
                    raise InputError(
                        f"Row {number} under the header of {self.name} has {len(row)} cells, and the header has "
                        f"{len(names)}. A cell that holds the delimiter needs quotation marks around it."
                    )
                if not is_blank(row) or (len(names) == 1 and row == [""]):  # a lone empty cell was written on purpose
                    yield row if len(row) == len(names) else [*row, *[""] * len(names)][: len(names)]

        self.columns, self._rows = names, body

    def _json_lines(self, path: Path) -> Iterator[str]:
        """The file's lines, or a line for each element if it is one array."""
        with open_text(path, self.options.encoding) as file:
            start = file.read(1000)
            array = start + file.read(MAX_ARRAY) if start.lstrip().startswith("[") else None
        if array is None:
            return read_lines(path, self.options.encoding)
        if len(array) > MAX_ARRAY:
            raise InputError(f"{path} is longer than the limit of {MAX_ARRAY:,} characters. Write JSON Lines.")
        try:
            return map(json.dumps, json.loads(array))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is neither one JSON array nor one object a line: {error}") from error

    def _open_json(self, path: Path) -> None:
        def records() -> Iterator[dict[str, Any]]:
            for number, line in enumerate(self._json_lines(path), 1):
                try:
                    record = json.loads(line) if line.strip() else {}
                    if "\\ud" in line.lower():  # half of a surrogate pair is no text
                        json.dumps(record, ensure_ascii=False).encode()
                except (ValueError, RecursionError) as error:
                    raise InputError(f"Line {number} of {path} is not one JSON object: {error}") from error
                if not isinstance(record, dict):
                    raise InputError(f"Line {number} of {path} is not one JSON object. Write one object a line.")
                if record:
                    yield record

        names = list({name: None for record in records() for name in record})
        self.columns = names
        self._rows = lambda: _within_limit(([record.get(name) for name in names] for record in records()), path)

    def _open_parquet(self, path: Path) -> None:
        from pyarrow import ArrowException, parquet

        try:
            file = parquet.ParquetFile(path)
        except ArrowException as error:
            raise InputError(f"{path} is not a Parquet file: {error}") from error
        unpacked = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        _refuse_inflation(path, unpacked)
        batch_size = max(1, min(1024, CHUNK_CHARACTERS * file.metadata.num_rows // max(unpacked, 1)))

        def rows() -> Iterator[Row]:
            return (list(row.values()) for batch in file.iter_batches(batch_size) for row in batch.to_pylist())

        self.columns = file.schema_arrow.names
        self._rows = lambda: _within_limit(rows(), path)

    def _open_workbook(self, path: Path) -> None:
        from openpyxl import load_workbook

        try:
            with ZipFile(path) as archive:
                _refuse_inflation(path, sum(part.file_size for part in archive.infolist()))
            sheets = load_workbook(path, read_only=True, data_only=True).worksheets
        except (BadZipFile, KeyError) as error:
            raise InputError(f"{path} is not an xlsx workbook: {error}") from error
        found = {}
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs store a wrong size, which would cut rows off
            top = list(_within_limit(islice(sheet.values, HEADER_SEARCH), path))
            if (index := self._header_index(top)) is not None and self.options.sheet in (None, sheet.title):
                found[sheet.title] = sheet, top, index
        if len(found) > 1:
            raise InputError(f"The sheets {', '.join(map(repr, found))} of {path} each hold a table. Pass --sheet.")
        if not found:
            if self.options.sheet not in (None, *(sheet.title for sheet in sheets)):
                raise InputError(f"{path} has no sheet {self.options.sheet!r}.")
            raise self._lacks(self.needs, next(iter(sheets[0].values), ()))
        ((sheet, top, index),) = found.values()
        self._set_body(top[:index], top[index], lambda: _within_limit(islice(sheet.values, index + 1, None), path))

    def _open_delimited(self, path: Path) -> None:
        candidates = [DelimitedFile(path, self.options, delimiter) for delimiter in DELIMITERS]
        # Spaces delimit only what R writes, with a quoted header.
        candidates = [
            file for file in candidates if file.delimiter != " " or (file.lines and _is_from_r(file.lines[0]))
        ]
        found = [(index, file) for file in candidates if (index := self._header_index(file.top)) is not None]
        if not found:
            present = max((file.top[0] for file in candidates if file.top), key=len, default=[])
            raise InputError(f"{self._lacks(self.needs, present)} {_NAME_IT}")

        def rank(header: tuple[int, DelimitedFile]) -> tuple[bool, int, int]:
            index, file = header
            return len(file.top[index]) == 1, index, -len(file.top[index])

        index, file = min(found, key=rank)
        self._set_body(file.top[:index], *file.read(index))


def _characters(row: Row) -> int:
    return sum(len(cell) for cell in row if isinstance(cell, str))


def _next_chunk(rows: Iterator[Row], size: int) -> list[Row]:
    """That many rows, or fewer if they are long."""
    chunk, characters = [], 0
    for row in islice(rows, size):
        chunk.append(row)
        characters += _characters(row)
        if characters > CHUNK_CHARACTERS:
            break
    return chunk


def _within_limit(rows: Iterable[Row], path: Path) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        if _characters(row) > MAX_LINE:
            raise InputError(f"Row {number} of {path} is longer than the limit of {MAX_LINE:,} characters.")
        yield row


def _refuse_inflation(path: Path, unpacked: int) -> None:
    if unpacked > max(ALWAYS_UNPACKED, MAX_INFLATION * path.stat().st_size):
        raise InputError(f"{path} unpacks to {unpacked:,} bytes, past the limit of {MAX_INFLATION} times its size.")


def _is_from_r(line: str) -> bool:
    return bool(re.fullmatch(r'"[^"]+"( "[^"]+")+\s*', line))


def _top_lines(path: str | Path, options: InputOptions) -> list[str]:
    with open_text(require_file(path), options.encoding) as file:
        return [line for line in file.read(2**16).split("\n")[:HEADER_SEARCH] if line.strip()]


def text_or_table(source: Source, needs: Iterable[str], options: InputOptions) -> Table | None:
    """The table in `source`, or None if it is plain text. A .txt file is a table if it has a header."""
    if isinstance(source, pd.DataFrame) or suffix(Path(source)) in TABLE_SUFFIXES:
        return Table(source, needs, options)
    top = _top_lines(source, options)
    header = top[0].split() if top and _is_from_r(top[0]) else next((ln for ln in top if "\t" in ln), "").split("\t")
    names = {column_key(cell.strip('"')) for cell in header}
    return None if names.isdisjoint(map(column_key, needs)) else Table(source, needs, options)


def _refuse_columns(path: Path, options: InputOptions) -> None:
    """Lines that all have the same number of tabs are a table, whose other cells must not be read as text."""
    top = _top_lines(path, options)
    tabs = {line.strip().count("\t") for line in top[: max(2, len(top) - 1)]}  # the last may be cut short
    if len(top) > 1 and len(tabs) == 1 and tabs != {0}:
        raise InputError(
            f"{path} is a table, starting with {top[0][:60]!r}. Give it a header, and name the texts' column with "
            "--text-column."
        )


def text_table(source: Texts, needs: Iterable[str], options: InputOptions, keep_blank_lines: bool = False) -> Table:
    """A table of texts. A list of strings, or a plain file with a text a line, has the one column `text`."""
    if not isinstance(source, str | Path | pd.DataFrame):
        return Table(pd.DataFrame({"text": list(source)}, dtype=object), needs, options)
    table = text_or_table(source, needs, options)
    if table is None:
        _refuse_columns(Path(str(source)), options)
        table = Table(pd.DataFrame(columns=["text"]), needs, options)
        table.name = str(source)
        table._rows = lambda: ([text] for text in read_texts(Path(source), options, keep_blank_lines))
    return table


def read_texts(path: Path, options: InputOptions, keep_blank_lines: bool = False) -> Iterator[str]:
    """The texts of a plain file, one a line. Blank lines after the last one never count."""
    blanks = 0
    for line in read_lines(path, options.encoding):
        if line.strip():
            yield from repeat("", blanks * keep_blank_lines)
            yield line.strip()
        blanks = 0 if line.strip() else blanks + 1
