"""JSON, Parquet and xlsx for the table reader, each within its limits."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from ..common.files import MAX_LINE, open_text, read_lines
from ..common.options import InputOptions
from ..errors import InputError, option
from .cells import Row, characters
from .header import HEADER_SEARCH, Content, header_index, no_header, under_header

MAX_ARRAY = 50_000_000  # characters of a JSON array, which is read whole
MAX_INFLATION = 100  # An xlsx or Parquet file may unpack to this many times its size …
ALWAYS_UNPACKED = 100_000_000  # … or to this many bytes.
PARQUET_BATCH = 16  # rows. One stored string may stand for many cells, so a file's size does not bound a batch's.


def open_json(path: Path, needs: Sequence[str], options: InputOptions) -> Content:
    names = list({name: None for record in _records(path, options) for name in record})

    def rows() -> Iterator[Row]:
        return ([record.get(name) for name in names] for record in _records(path, options))

    return Content(names, lambda: _within_limit(rows(), path))


def _records(path: Path, options: InputOptions) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(_json_lines(path, options), 1):
        try:
            record = json.loads(line) if line.strip() else {}
            if "\\ud" in line.lower():  # Half of a surrogate pair is no text, and fails here.
                json.dumps(record, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            raise InputError(f"Line {number} of {path} is not one JSON object: {error}") from error
        if not isinstance(record, dict):
            raise InputError(f"Line {number} of {path} is not one JSON object. Write one object a line.")
        if record:
            yield record


def _json_lines(path: Path, options: InputOptions) -> Iterator[str]:
    """The file's lines, or a line for each element if it is one array."""
    with open_text(path, options.encoding) as file:
        start = file.read(1000)
        if not start.lstrip().startswith("["):
            return read_lines(path, options.encoding)
        array = start + file.read(MAX_ARRAY)
    if len(array) > MAX_ARRAY:
        raise InputError(f"{path} is longer than the limit of {MAX_ARRAY:,} characters. Write JSON Lines.")
    try:
        return map(json.dumps, json.loads(array))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is neither one JSON array nor one object a line: {error}") from error


def open_parquet(path: Path, needs: Sequence[str], options: InputOptions) -> Content:
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(path)
    except ArrowException as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from error
    _refuse_inflation(path, sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)))

    def rows() -> Iterator[Row]:
        for batch in file.iter_batches(PARQUET_BATCH, use_threads=False):
            yield from (list(row.values()) for row in batch.to_pylist())

    return Content(file.schema_arrow.names, lambda: _within_limit(rows(), path))


def open_workbook(path: Path, needs: Sequence[str], options: InputOptions) -> Content:
    from openpyxl import load_workbook

    try:
        with ZipFile(path) as archive:
            _refuse_inflation(path, sum(part.file_size for part in archive.infolist()))
        sheets = {sheet.title: sheet for sheet in load_workbook(path, read_only=True, data_only=True).worksheets}
    except (BadZipFile, KeyError) as error:
        raise InputError(f"{path} is not an xlsx workbook: {error}") from error
    if options.sheet is not None:
        if options.sheet not in sheets:
            raise InputError(f"{path} has no sheet {options.sheet!r}.")
        sheets = {options.sheet: sheets[options.sheet]}

    tops = {}
    for title, sheet in sheets.items():
        sheet.reset_dimensions()  # Some programs store a wrong size, which would lose rows.
        tops[title] = list(_within_limit(islice(sheet.values, HEADER_SEARCH), path))
    headers = {title: index for title, top in tops.items() if (index := header_index(top, needs)) is not None}
    if len(headers) > 1:
        titles = ", ".join(map(repr, headers))
        raise InputError(f"The sheets {titles} of {path} each hold a table. Pass {option('sheet')}.")
    if not headers:
        raise no_header(str(path), needs, next((top[0] for top in tops.values() if top), ()))

    ((title, index),) = headers.items()
    found = Content(
        list(tops[title][index]), lambda: _within_limit(islice(sheets[title].values, index + 1, None), path)
    )
    return under_header(str(path), needs, tops[title][:index], found)


def _within_limit(rows: Iterable[Row], path: Path) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        if characters(row) > MAX_LINE:
            raise InputError(f"Row {number} of {path} is longer than the limit of {MAX_LINE:,} characters.")
        yield row


def _refuse_inflation(path: Path, unpacked: int) -> None:
    if unpacked > max(ALWAYS_UNPACKED, MAX_INFLATION * path.stat().st_size):
        raise InputError(f"{path} unpacks to {unpacked:,} bytes, past the limit of {MAX_INFLATION} times its size.")
