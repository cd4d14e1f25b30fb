"""What the commands show on a terminal."""

import sys
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..tabular.markup import shown
from ..tabular.writer import write_table

if TYPE_CHECKING:
    from ..analysis.evaluation import Evaluation
    from ..train.demo import Demo

MOST_SHOWN_ROWS = 200
MOST_TURNED_ROWS = 6
BAR_WIDTH = 20
SHOWN_WORDS = 8
SHOWN_ERRORS = 5


def output_table(chunks: pd.DataFrame | Iterable[pd.DataFrame], output: str | None, method: Iterable[str] = ()) -> None:
    """Write a table to a file or a pipe. On a terminal, lay a small one out for reading.

    `method` are columns that say how it was made. A terminal has had those as a message, and is spared them.
    """
    frames = iter([chunks] if isinstance(chunks, pd.DataFrame) else chunks)
    if output is not None or not sys.stdout.isatty():
        write_table(frames, output)
        return
    seen = []
    for frame in frames:
        seen.append(frame)
        if sum(map(len, seen)) > MOST_SHOWN_ROWS:
            write_table(chain(seen, frames))
            return
    _print_readable(pd.concat(seen).drop(columns=list(method), errors="ignore"), Console())


def _print_readable(frame: pd.DataFrame, console: Console) -> None:
    if len(frame) > MOST_TURNED_ROWS and _width(frame) > console.width:
        frame = _after_constants(frame, console)
    names = [str(name) for name in frame.columns]
    columns = [_readable_cells(frame[name]) for name in frame.columns]
    are_numbers = [pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes]
    if _width(frame) > console.width and len(frame) <= MOST_TURNED_ROWS:  # Turned over, a few wide rows fit.
        table = Table(box=None, show_header=False)
        for name, cells in zip(names, columns, strict=True):
            table.add_row(Text(name, "bold"), *map(printable, cells))
    else:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for name, is_number in zip(names, are_numbers, strict=True):
            table.add_column(printable(name), justify="right" if is_number else "left")
        for row in zip(*columns, strict=True):
            table.add_row(*map(printable, row))
    for column in table.columns:
        column.overflow = "fold"  # A number must never lose digits to an ellipsis.
    console.print(table)


def _width(frame: pd.DataFrame) -> int:
    return sum(max(map(len, [str(name), *_readable_cells(frame[name])])) + 3 for name in frame.columns)


def _after_constants(frame: pd.DataFrame, console: Console) -> pd.DataFrame:
    """Print once each column that is the same in every row, and return the others."""
    cells = {name: set(_readable_cells(frame[name])) for name in frame.columns}
    constant = {name: values.pop() for name, values in cells.items() if len(values) == 1}
    for name, value in constant.items():
        console.print(printable(f"{name}: {value}"))
    return frame.drop(columns=list(constant))


def _readable_cells(column: pd.Series) -> list[str]:
    """Values of ordinary size get two decimals, so that they line up. Others get four significant digits."""
    sizes = column.abs().dropna() if pd.api.types.is_float_dtype(column) else None
    if sizes is not None and sizes.max() > 1 and (sizes % 1).any():
        return ["" if pd.isna(value) else f"{value:.2f}" for value in column]
    return [shown(value) for value in column.astype(object)]


def printable(text: str) -> Text:
    """A user's text, free of markup and of control characters."""
    return Text("".join(character if character.isprintable() else repr(character)[1:-1] for character in text))


def bars(title: str, rows: pd.DataFrame, label: str, columns: list[str], full: float) -> Table:
    """A table of values, with a bar for the first."""
    table = Table(label, *columns, "", title=printable(title), title_justify="left", box=None)
    for name, *values in rows[[label, *columns]].itertuples(index=False):
        bar = Text("█" * round(BAR_WIDTH * min(values[0] / full, 1)), "dark_orange")
        table.add_row(printable(name), *(f"{value:5.2f}" for value in values), bar)
    return table


def show_explanation(explanation: pd.DataFrame, stderr: bool = False) -> None:
    """Each row's most important words."""
    from ..analysis.report.explanation import explained_rows, words_in

    for caption, tokens in explained_rows(explanation):
        words = words_in(tokens).nlargest(SHOWN_WORDS, "importance")
        full = max(words.importance.max(), 1e-9)
        Console(stderr=stderr).print(bars(caption, words, "word", list(words.columns[1:]), full), "")


def show_evaluation(found: "Evaluation") -> None:
    """What its main table leaves out, on standard error."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    metrics = found.metrics
    console.print(
        f"\nCalibration error is {metrics['calibration_error']:.3f}, log loss {metrics['log_loss']:.3f} "
        f"and Brier score {metrics['brier']:.3f}.\n"
    )
    confusion = found.confusion.rename(columns=lambda name: name.replace("predicted_", "→ ", 1))
    if _width(confusion) <= console.width and len(confusion) <= MOST_SHOWN_ROWS:
        _print_readable(confusion, console)
    if len(found.errors):
        console.print(f"\nThe most confident of {len(found.errors):,} errors:")
    for error in found.errors.head(SHOWN_ERRORS).itertuples():
        line = f" Row {error.row}: {error.label} → {error.predicted} ({error.score:.3f}) {error.text}"
        console.print(printable(line[: console.width * 2]), no_wrap=True, overflow="ellipsis")


def show_demo(demo: "Demo") -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.rule("WMGPT2, trained on Python's manual")
    console.print(*demo.lm_summary, sep="\n")
    for layer, rates in enumerate(demo.decay):
        console.print(f"Learned forgetting rates θ of layer {layer}: {' '.join(f'{rate:.2f}' for rate in rates)}")
    console.print("It writes:", printable(demo.continuation), "\n")
    console.print(bars("Surprisal in bits", demo.surprisals, "word", ["surprisal", "surprisal_se"], 50), "")
    console.rule("TCA-RMS-CLT, trained to tell a docstring's package")
    console.print(f"Test accuracy: {demo.classifier_metrics['test_accuracy']:.0%}, among four packages.\n")
    show_explanation(demo.explanation)
    console.print(f"Open {demo.report} for the report on both.", soft_wrap=True)
