"""The one reader of tables: CSV, TSV, JSON Lines, Parquet and xlsx, as people save them.

Delimited cells stay the strings that they are, so that `NA` and `1e3` are words until a command asks for numbers.
"""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TypeAlias
from zipfile import BadZipFile

import pandas as pd

from .errors import InputError
from .files import MAX_LINE, open_text, read_lines, require_file, suffix
from .options import InputOptions

JSON_LINES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", *JSON_LINES)
HEADER_SEARCH = 50  # rows
MISSING = ("", "na", "n/a", "#n/a", "nan", ".", "null", "none")

_LITERAL: dict[str, Any] = {"quoting": csv.QUOTE_NONE}
_DOUBLED: dict[str, Any] = {"strict": True}
_ESCAPED: dict[str, Any] = {"strict": True, "escapechar": "\\", "doublequote": False}  # R's write.table

Row = Sequence[Any]
Source: TypeAlias = str | Path | pd.DataFrame
Texts: TypeAlias = Source | Sequence[str]
csv.field_size_limit(MAX_LINE)


def as_text(cell: Any) -> str:
    """A cell as it reads on the screen: nothing for a missing value, and 1 for a spreadsheet's 1.0."""
    if isinstance(cell, str):
        return cell
    if cell is None or cell is pd.NA or (isinstance(cell, float) and cell != cell):
        return ""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def _key(name: Any) -> str:
    return re.sub(r"[\s_]+", "_", as_text(name).strip().casefold())


def _is_blank(row: Row) -> bool:
    return not (row and as_text(row[0]).strip()) and not any(as_text(cell).strip() for cell in row)


def _width(header: Row) -> int:
    """The number of columns, without the empty ones that spreadsheets leave at the end."""
    return max(index for index, cell in enumerate(header, 1) if as_text(cell).strip())


class Table:
    """A table in a file or a DataFrame, read a chunk at a time.

    Args:
        needs: column names. The header is the first row that holds one of them, in any case and spacing.
    """

    def __init__(self, source: Source, needs: Iterable[str], options: InputOptions) -> None:
        self.needs, self.options = list(needs), options
        self.columns: list[str]
        self._rows: Callable[[], Iterable[Row]]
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
        wanted = {_key(name) for name in (usual if chosen is None else [chosen])}
        found = [name for name in self.columns if _key(name) in wanted]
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
        yield self.frame(islice(rows, size))
        while chunk := list(islice(rows, size)):
            yield self.frame(chunk)

    def frame(self, rows: Iterable[Row] | None = None) -> pd.DataFrame:
        return pd.DataFrame(list(self.rows() if rows is None else rows), columns=self.columns, dtype=object)

    def _lacks(self, names: Sequence[str], present: Sequence[Any]) -> InputError:
        shown = ", ".join(repr(as_text(name)[:40]) for name in present[:20]) or "nothing"
        return InputError(f"{self.name} has no column {' or '.join(map(repr, names))}. It has {shown}.")

    def _is_header(self, row: Row) -> bool:
        return not {_key(cell) for cell in row}.isdisjoint(map(_key, self.needs))

    def _set_body(self, header: Row, rows: Callable[[], Iterable[Row]]) -> None:
        """Take the rows under a header, without blank ones and with short ones filled up."""
        names = [as_text(cell) for cell in header[: _width(header)]]

        def body() -> Iterator[Row]:
            for number, row in enumerate(rows(), 1):
                if len(row) > len(names) and not _is_blank(row[len(names) :]):
                    raise InputError(
                        f"Row {number} under the header of {self.name} has {len(row)} cells, and the header has "
                        f"{len(names)}. A cell that holds the delimiter needs quotation marks around it."
                    )
                if not _is_blank(row) or (len(names) == 1 and row == [""]):  # a lone empty cell was written on purpose
                    yield row if len(row) == len(names) else [*row, *[""] * len(names)][: len(names)]

        self.columns, self._rows = names, body

    def _open_json(self, path: Path) -> None:
        def records() -> Iterator[dict[str, Any]]:
            for number, line in enumerate(read_lines(path, self.options.encoding), 1):
                try:
                    record = json.loads(line) if line.strip() else {}
                except (ValueError, RecursionError) as error:
                    raise InputError(f"Line {number} of {path} is not one JSON object: {error}") from error
                if not isinstance(record, dict):
                    raise InputError(f"Line {number} of {path} is not one JSON object. Write one object a line.")
                if record:
                    yield record

        names = list({name: None for record in records() for name in record})
        self.columns, self._rows = names, lambda: ([record.get(name) for name in names] for record in records())

    def _open_parquet(self, path: Path) -> None:
        from pyarrow import ArrowException, parquet

        try:
            file = parquet.ParquetFile(path)
        except ArrowException as error:
            raise InputError(f"{path} is not a Parquet file: {error}") from error
        self.columns = file.schema_arrow.names
        self._rows = lambda: (list(row.values()) for batch in file.iter_batches(1024) for row in batch.to_pylist())

    def _open_workbook(self, path: Path) -> None:
        from openpyxl import load_workbook

        try:
            sheets = load_workbook(path, read_only=True, data_only=True).worksheets
        except (BadZipFile, KeyError) as error:
            raise InputError(f"{path} is not an xlsx workbook: {error}") from error
        found = {}
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs store a wrong size, which would cut rows off
            top = enumerate(islice(sheet.values, HEADER_SEARCH))
            header = next(((sheet, index, row) for index, row in top if self._is_header(row)), None)
            if header and self.options.sheet in (None, sheet.title):
                found[sheet.title] = header
        if len(found) > 1:
            raise InputError(f"The sheets {', '.join(map(repr, found))} of {path} each hold a table. Pass --sheet.")
        if not found:
            if self.options.sheet not in (None, *(sheet.title for sheet in sheets)):
                raise InputError(f"{path} has no sheet {self.options.sheet!r}.")
            raise self._lacks(self.needs, next(iter(sheets[0].values), ()))
        ((sheet, index, names),) = found.values()
        self._set_body(names, lambda: islice(sheet.values, index + 1, None))

    def _open_delimited(self, path: Path) -> None:
        top = list(islice(read_lines(path, self.options.encoding), HEADER_SEARCH))
        readings = [
            (index, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            for index, line in enumerate(top)
            for delimiter in "\t,;"
        ]
        headers = [reading for reading in readings if self._is_header(reading[2])]
        if not headers:
            raise self._lacks(self.needs, max((names for _, _, names in readings[:3]), key=len, default=[]))
        index, delimiter, names = min(headers, key=lambda header: (header[0], -len(header[2])))

        def parse(dialect: dict[str, Any]) -> Iterator[list[str]]:
            lines = islice(read_lines(path, self.options.encoding), index + 1, None)
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in top[index], **dialect)
            try:
                yield from reader
            except csv.Error as error:
                raise _QuotingError(
                    f"The quotation marks of {path} do not pair up at line {reader.line_num + index + 1}. "
                    "If they are part of the text, pass --quoting none."
                ) from error

        quoted_header = top[index].lstrip().startswith('"')
        if self.options.quoting is not None:
            dialect = _DOUBLED if self.options.quoting == "csv" else _LITERAL
        elif quoted_header:
            dialect = _ESCAPED if not _fits(parse(_DOUBLED)) and _fits(parse(_ESCAPED)) else _DOUBLED
        else:
            dialect = self._choose_quoting(parse, _width(names)) if delimiter == "\t" else _DOUBLED
        if quoted_header and all(len(row) == len(names) + 1 and row[0].isdigit() for row in parse(dialect) if row):
            names = ["", *names]  # R leaves the column of row names without a header
        self._set_body(names, partial(parse, dialect))

    def _choose_quoting(self, parse: Callable[[dict[str, Any]], Iterator[list[str]]], width: int) -> dict[str, Any]:
        """A TSV's quotation marks are text (corpora) or enclose cells (pandas). Take the reading that makes sense."""
        if not any(cell.startswith('"') for row in parse(_LITERAL) for cell in row) or not _fits(parse(_DOUBLED)):
            return _LITERAL
        if width > 1 and not _fits(parse(_LITERAL), width):
            if _fits(parse(_DOUBLED), width):
                return _DOUBLED  # cells hold tabs or line breaks
        else:
            enclosed = None
            for literal, quoted in zip_longest(parse(_LITERAL), parse(_DOUBLED), fillvalue=list[str]()):
                for raw, cell in zip(literal, quoted, strict=False):
                    if "\n" in cell and width > 1:
                        return _LITERAL  # every line is a full row, and pairing the marks would swallow some
                    if raw != cell and '"' in cell:
                        return _DOUBLED
                    if raw != cell and not re.search("[,;\n]", cell) and (cell or width > 1):
                        return _LITERAL  # a program that leaves the header bare would have left this cell bare
                    enclosed = raw if raw != cell else enclosed
            if enclosed == '""':
                return _DOUBLED
        raise InputError(
            f"The quotation marks in {self.name} may enclose cells or be part of the text. "
            "Pass --quoting csv or --quoting none."
        )


class _QuotingError(InputError):
    pass


def _fits(rows: Iterator[list[str]], width: int | None = None) -> bool:
    """Whether rows parse to the end, and all have that width."""
    try:
        return all(width is None or (len(row) >= width and _is_blank(row[width:])) or _is_blank(row) for row in rows)
    except _QuotingError:
        return False


def text_or_table(source: Source, needs: Iterable[str], options: InputOptions) -> Table | None:
    """The table in `source`, or None if it is plain text. A .txt file is a table if it has a tab-separated header."""
    if isinstance(source, pd.DataFrame) or suffix(Path(source)) in TABLE_SUFFIXES:
        return Table(source, needs, options)
    with open_text(require_file(source), options.encoding) as file:
        wanted, top = set(map(_key, needs)), file.read(2**16).split("\n")[:HEADER_SEARCH]
    has_header = any("\t" in line and wanted & {_key(cell.strip('"\n')) for cell in line.split("\t")} for line in top)
    return Table(source, needs, options) if has_header else None


def text_table(source: Texts, needs: Iterable[str], options: InputOptions) -> Table:
    """A table of texts. A list of strings, or a plain file with a text a line, has the one column `text`."""
    if not isinstance(source, str | Path | pd.DataFrame):
        return Table(pd.DataFrame({"text": list(source)}, dtype=object), needs, options)
    table = text_or_table(source, needs, options)
    if table is None:
        table = Table(pd.DataFrame(columns=["text"]), needs, options)
        table.name, table._rows = str(source), lambda: ([text] for text in read_texts(Path(source), options))
    return table


def read_texts(path: Path, options: InputOptions) -> Iterator[str]:
    """The texts of a plain file, one a line."""
    return (line.strip() for line in read_lines(path, options.encoding) if line.strip())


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
