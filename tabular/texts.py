"""Input that may be plain text or a table."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from ..common.files import open_text, read_lines, require_file, suffix
from ..common.options import InputOptions
from ..errors import InputError, option
from .column_names import column_key
from .delimited import is_header_from_r
from .header import HEADER_SEARCH, Content
from .reader import TABLE_SUFFIXES, Source, Table, open_table, table_of

Texts: TypeAlias = Source | Sequence[str]


def table_if_any(source: Source, needs: Sequence[str], options: InputOptions) -> Table | None:
    """The table in `source`, or None if it is plain text. A .txt file is a table if it has a header."""
    if isinstance(source, pd.DataFrame) or suffix(Path(source)) in TABLE_SUFFIXES:
        return open_table(source, needs, options)
    top = _top_lines(Path(source), options)
    if top and is_header_from_r(top[0]):
        header = top[0].split()
    else:
        header = next((line for line in top if "\t" in line), "").split("\t")
    names = {column_key(cell.strip('"')) for cell in header}
    return None if names.isdisjoint(map(column_key, needs)) else open_table(source, needs, options)


def text_table(source: Texts, needs: Sequence[str], options: InputOptions, keep_blank_lines: bool = False) -> Table:
    """A table of texts. A list of strings, or a plain file with a text a line, has the one column `text`."""
    if not isinstance(source, str | Path | pd.DataFrame):
        return table_of(pd.DataFrame({"text": list(source)}, dtype=object))
    table = table_if_any(source, needs, options)
    if table is not None:
        return table
    path = Path(str(source))
    _refuse_columns(path, options)
    return Table(
        str(source), Content(["text"], lambda: ([text] for text in read_texts(path, options, keep_blank_lines)))
    )


def read_texts(path: Path, options: InputOptions, keep_blank_lines: bool = False) -> Iterator[str]:
    """The texts of a plain file, one a line. Blank lines after the last one never count."""
    blanks = 0
    for line in read_lines(path, options.encoding):
        if not line.strip():
            blanks += 1
            continue
        if keep_blank_lines:
            yield from repeat("", blanks)
        blanks = 0
        yield line.strip()


def _top_lines(path: Path, options: InputOptions) -> list[str]:
    with open_text(require_file(path), options.encoding) as file:
        return [line for line in file.read(2**16).split("\n")[:HEADER_SEARCH] if line.strip()]


def _refuse_columns(path: Path, options: InputOptions) -> None:
    """Lines that all have the same number of tabs are a table, whose other cells must not be read as text."""
    top = _top_lines(path, options)
    whole_lines = top[: max(2, len(top) - 1)]  # The last may be truncated.
    tabs = {line.strip().count("\t") for line in whole_lines}
    if len(top) > 1 and len(tabs) == 1 and tabs != {0}:
        raise InputError(
            f"{path} is a table, starting with {top[0][:60]!r}. Give it a header, and name the texts' column with "
            f"{option('text_column')}."
        )
