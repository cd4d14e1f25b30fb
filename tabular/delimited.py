"""CSV and TSV for the table reader, and the question that they leave open: do quotation marks enclose cells?"""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from ..common.files import MAX_LINE, has_utf8_mark, read_lines, suffix
from ..common.options import InputOptions
from ..errors import InputError, option
from .cells import is_blank, restored, width
from .header import HEADER_SEARCH, Content, header_index, no_header, under_header

DELIMITERS = "\t,; "  # a file with one column has the first

Dialect = dict[str, Any]
LITERAL: Dialect = {"quoting": csv.QUOTE_NONE}
DOUBLED: Dialect = {"strict": True}
ESCAPED: Dialect = {"strict": True, "escapechar": "\\", "doublequote": False}  # R's write.table

csv.field_size_limit(MAX_LINE)


def open_delimited(path: Path, needs: Sequence[str], options: InputOptions) -> Content:
    """Try each delimiter, and take the one that gives the best header: of several cells, early, and wide."""
    readings = [DelimitedFile(path, options, delimiter) for delimiter in DELIMITERS]
    if not (readings[0].lines and is_header_from_r(readings[0].lines[0])):
        readings = [file for file in readings if file.delimiter != " "]
    headers = {file: index for file in readings if (index := header_index(file.top, needs)) is not None}
    if not headers:
        raise no_header(str(path), needs, max((file.top[0] for file in readings if file.top), key=len, default=[]))

    def rank(file: DelimitedFile) -> tuple[bool, int, int]:
        cells = len(file.top[headers[file]])
        return cells == 1, headers[file], -cells

    best = min(headers, key=rank)
    return under_header(str(path), needs, best.top[: headers[best]], best.read(headers[best]))


def is_header_from_r(line: str) -> bool:
    """R's write.table quotes its names and separates them by spaces. No other table is delimited by spaces."""
    return bool(re.fullmatch(r'"[^"]+"( "[^"]+")+\s*', line))


class _UnpairedQuotes(InputError):
    pass


class DelimitedFile:
    """A file as one delimiter would split it. `top` has a row for each of its first lines, to find the header in."""

    def __init__(self, path: Path, options: InputOptions, delimiter: str) -> None:
        self.path = path
        self.options = options
        self.delimiter = delimiter
        self.lines = list(islice(read_lines(path, options.encoding), HEADER_SEARCH))
        self.may_be_ours = suffix(path) == ".csv" and delimiter == "," and has_utf8_mark(path)
        self.top = [self._row_at(index)[0] for index in range(len(self.lines))]

    def _row_at(self, index: int) -> tuple[list[str], int]:
        """The row that starts at a line, and the line after it. A header's cell may be wrapped over a few lines."""
        reader = csv.reader(self.lines[index : index + 5], delimiter=self.delimiter, skipinitialspace=True)
        try:
            row = next(reader)
        except csv.Error as error:
            raise InputError(f"Line {index + 1} of {self.path} cannot be read: {error}") from error
        return row, index + reader.line_num

    def read(self, header: int) -> Content:
        """The names in the header at that line, and the rows under it."""
        names, self.start = self._row_at(header)
        self.width = width(names)
        self.spaced = f"{self.delimiter} " in self.lines[header]
        quoted_header = self.lines[header].lstrip().startswith('"')
        if self.delimiter == "\t" and not quoted_header and self._has_row_names(LITERAL, len(names)):
            names = ["", *names]
            self.width += 1
        if self.options.quoting is not None:
            dialect = DOUBLED if self.options.quoting == "csv" else LITERAL
        elif quoted_header:
            dialect = ESCAPED if not self._parses(DOUBLED) and self._parses(ESCAPED) else DOUBLED
        elif not any(cell.startswith('"') for row in self._rows(LITERAL) for cell in row):
            dialect = LITERAL
        elif self.delimiter != "\t" or (self.width == 1 and suffix(self.path) == ".csv"):
            dialect = self._csv_dialect()
        else:
            dialect = self._tsv_dialect()
        if quoted_header and self._has_row_names(dialect, len(names)):
            names = ["", *names]
        return Content(names, partial(self._rows, dialect))

    def _has_row_names(self, dialect: Dialect, columns: int) -> bool:
        """R numbers its rows, and leaves that column without a header."""
        last_is_filled = False  # or the extra cell comes from a delimiter at the end of each line
        for row in filter(None, self._rows(dialect)):
            if len(row) != columns + 1 or not row[0].isdigit():
                return False
            last_is_filled |= bool(row[-1].strip())
        return last_is_filled

    def _rows(self, dialect: Dialect) -> Iterator[list[str]]:
        lines = islice(read_lines(self.path, self.options.encoding), self.start, None)
        # No cell of a lone column is ever split.
        delimiter = "\0" if self.width == 1 and len(self.top[self.start - 1]) == 1 else self.delimiter
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=self.spaced, **dialect)
        try:
            for row in reader:
                yield [restored(cell) for cell in row] if self.may_be_ours else row
        except csv.Error as error:
            raise _UnpairedQuotes(
                f"The quotation marks of {self.path} do not pair up at line {reader.line_num + self.start}. "
                f"If they are part of the text, pass {option('quoting', 'none')}."
            ) from error

    def _parses(self, dialect: Dialect, full_rows: bool = False) -> bool:
        """Whether the file parses to its end and, on request, each row has the header's width."""
        try:
            for row in self._rows(dialect):
                if full_rows and not is_blank(row) and not self._is_full(row):
                    return False
        except _UnpairedQuotes:
            return False
        return True

    def _is_full(self, row: list[str]) -> bool:
        return len(row) >= self.width and is_blank(row[self.width :])

    def _csv_dialect(self) -> Dialect:
        """In a CSV the quotes enclose cells. That is in doubt only if it would swallow lines that are all full rows."""
        in_doubt = self.width > 1 and self._parses(LITERAL, full_rows=True) and self._parses(DOUBLED)
        if in_doubt and any("\n" in cell for row in self._rows(DOUBLED) for cell in row):
            raise self._ambiguous()
        return DOUBLED

    def _tsv_dialect(self) -> Dialect:
        """In a TSV they are text (corpora) or enclose cells (pandas). Take the reading that makes sense."""
        if not self._parses(DOUBLED):
            return LITERAL
        if self.width > 1 and not self._parses(LITERAL, full_rows=True):  # cells hold tabs or line breaks
            if self._parses(DOUBLED, full_rows=True):
                return DOUBLED
            raise self._ambiguous()
        for literal, quoted in zip_longest(self._rows(LITERAL), self._rows(DOUBLED), fillvalue=list[str]()):
            for cell in (cell for raw, cell in zip(literal, quoted, strict=False) if raw != cell):
                if "\n" in cell and self.width > 1:
                    return LITERAL  # every line is a full row, and pairing the quotes would swallow some
                if '"' in cell or (self.width == 1 and not cell):
                    return DOUBLED
                if not re.search("[,;\t\n]", cell):
                    return LITERAL  # a program that leaves the header bare would have left this cell bare
            if literal != quoted and any("\n" in cell for cell in quoted):
                break  # the two readings are out of step from here on
        raise self._ambiguous()

    def _ambiguous(self) -> InputError:
        return InputError(
            f"The quotation marks in {self.path} may enclose cells or be part of the text. "
            f"Pass {option('quoting', 'csv')} or {option('quoting', 'none')}."
        )
