"""The one writer of tables. The suffix of the file picks the format, and standard output gets TSV."""

import csv
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import pandas as pd

from ..common.files import atomic, suffix, text_output
from ..errors import InputError
from .cells import defused

_SHEET_ROWS = 1_048_576
_SHEET_CELL = 32_767  # characters
_ROWS_AT_ONCE = 20_000
_SHEET_DIGITS = 15  # A spreadsheet rounds a longer number.


def with_columns(table: pd.DataFrame, new: dict[str, Any]) -> pd.DataFrame:
    """Add columns under their own names. A column of the input that has such a name becomes `input_<name>`."""
    for name in (name for name in new if name in table):
        free = f"input_{name}"
        while free in table:
            free = f"input_{free}"
        table = table.rename(columns={name: free})
    return pd.concat([table, pd.DataFrame(new, table.index)], axis=1)


def write_table(chunks: pd.DataFrame | Iterable[pd.DataFrame], output: str | Path | None = None) -> None:
    """Write a table, or its chunks as they come. A file appears only once it is whole."""
    path = None if output is None else Path(output)
    frames = iter([chunks] if isinstance(chunks, pd.DataFrame) else chunks)
    kind = ".tsv" if path is None else suffix(path)
    if path is not None and kind in (".parquet", ".xlsx"):
        with atomic(path) as scratch:
            (_write_parquet if kind == ".parquet" else _write_workbook)(frames, scratch)
    elif kind == ".csv":
        with text_output(path, "utf-8-sig") as file:  # Spreadsheets need the byte-order mark.
            csv.writer(file).writerows(map(defused, row) for row in _text_rows(frames))
    elif kind in (".jsonl", ".ndjson", ".json"):
        with text_output(path) as file:
            _write_json_lines(frames, file)
    else:
        with text_output(path) as file:
            # csv quotes a carriage return only if its own lines end with one, so that one is removed here.
            lines = SimpleNamespace(write=lambda line: file.write(f"{line[:-2]}\n"))
            csv.writer(lines, delimiter="\t").writerows(_text_rows(frames))


def _text_rows(frames: Iterator[pd.DataFrame]) -> Iterator[list[Any]]:
    for index, frame in enumerate(frames):
        if index == 0:
            yield list(frame.columns)
        yield from _values(_with_logicals_as_text(frame))


def _write_json_lines(frames: Iterator[pd.DataFrame], file: IO[str]) -> None:
    for frame in frames:
        for row in _values(frame):
            record = dict(zip(frame.columns, row, strict=True))
            file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")


def _with_logicals_as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """TRUE and FALSE, which R, pandas and spreadsheets all read as logical."""
    frame = frame.copy()
    for name in frame.select_dtypes(["bool", "boolean"]):
        frame[name] = frame[name].map({True: "TRUE", False: "FALSE"})
    return frame


def _values(frame: pd.DataFrame) -> Iterator[list[Any]]:
    """The rows as Python's values, which take much memory, with None for a missing one."""
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        part = frame.iloc[start : start + _ROWS_AT_ONCE]
        yield from part.astype(object).where(part.notna(), None).to_numpy().tolist()


def _write_parquet(frames: Iterator[pd.DataFrame], path: Path) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    tables = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    try:
        first = next(tables)
        schema = pa.schema((f.name, pa.string() if pa.types.is_null(f.type) else f.type) for f in first.schema)
        with parquet.ParquetWriter(path, schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table.cast(schema))
    except pa.ArrowException as error:
        raise InputError(f"Parquet needs one type in each column ({error}). Write TSV or JSON Lines.") from error


def _write_workbook(frames: Iterator[pd.DataFrame], path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        is_too_long = isinstance(value, int) and abs(value) >= 10**_SHEET_DIGITS
        if not is_too_long and not isinstance(value, str | list | dict) and getattr(value, "tzinfo", None) is None:
            return value
        if len(str(value)) > _SHEET_CELL or ILLEGAL_CHARACTERS_RE.search(str(value)):
            raise InputError(f"The cell {str(value)[:40]!r} is too long for xlsx or has control characters. Write TSV.")
        text = WriteOnlyCell(sheet, str(value))
        text.data_type = "s"  # not a formula
        return text

    first = next(frames)
    rows = chain([list(first.columns)], chain.from_iterable(map(_values, chain([first], frames))))
    for index, row in enumerate(rows):
        if index == _SHEET_ROWS:
            raise InputError(f"An xlsx sheet holds {_SHEET_ROWS:,} rows at most. Write TSV or Parquet.")
        sheet.append([cell(value) for value in row])
    book.save(path)
