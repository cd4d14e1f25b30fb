"""What the commands show on a terminal, beyond their tables."""

from typing import Any

import pandas as pd
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..analysis.predictions import SIGNALS, explained_rows
from ..train.lm.learned import summary


def _printable(text: str) -> Text:
    """A user's text, free of markup and of control characters."""
    return Text("".join(character if character.isprintable() else repr(character)[1:-1] for character in text))


def _bars(title: str, rows: pd.DataFrame, label: str, columns: list[str], full: float) -> Table:
    """A table of values, with a bar for the first."""
    table = Table(label, *columns, "", title=_printable(title), title_justify="left", box=None)
    for name, *values in rows[[label, *columns]].itertuples(index=False):
        bar = Text("█" * round(20 * min(values[0] / full, 1)), "dark_orange")
        table.add_row(_printable(name), *(f"{value:5.2f}" for value in values), bar)
    return table


def show_explanation(explanation: pd.DataFrame, stderr: bool = False) -> None:
    for caption, tokens in explained_rows(explanation):
        Console(stderr=stderr).print(_bars(caption, tokens, "token", list(SIGNALS), 1), "")


def show_demo(demo: Any) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.rule("WMGPT2, trained on Python's manual")
    console.print(*summary(demo.lm_metrics), sep="\n")
    for layer, rates in enumerate(demo.decay):
        console.print(f"Learned forgetting rates θ of layer {layer}: {' '.join(f'{rate:.2f}' for rate in rates)}")
    console.print("It writes:", _printable(demo.continuation), "\n")
    console.print(_bars("Surprisal in bits", demo.surprisals, "word", ["surprisal", "surprisal_se"], 50), "")
    console.rule("TCA-RMS-CLT, trained to tell a docstring's package")
    console.print(f"Test accuracy: {demo.classifier_metrics['test_accuracy']:.0%}, among four packages.\n")
    show_explanation(demo.explanation)
    console.print(f"Open {demo.report} for the report on both.", soft_wrap=True)
