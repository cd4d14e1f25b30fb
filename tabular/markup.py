"""Values and tables in Markdown and LaTeX. Text stays text in both."""

import re
from typing import Any

import pandas as pd

from .cells import as_text

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"},
}


def shown(value: Any) -> str:
    """A value on one line, with four significant digits."""
    is_fraction = isinstance(value, float) and value == value and not value.is_integer() and abs(value) < 1e4
    return f"{value:.4g}" if is_fraction else " ".join(as_text(value).split())


def markdown_text(value: Any) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$!#:@]|(?<!\w)_|_(?!\w)", lambda match: f"&#{ord(match[0])};", shown(value))


def markdown_table(table: pd.DataFrame) -> str:
    rows = [map(markdown_text, row) for row in (table.columns, *table.itertuples(index=False))]
    return "".join(f"| {' | '.join(row)} |\n" for row in (rows[0], ["---"] * table.shape[1], *rows[1:]))


def latex_table(table: pd.DataFrame) -> str:
    """A tabular for the booktabs package."""
    escapes = str.maketrans(_LATEX)
    head, *body = (
        " & ".join(shown(cell).translate(escapes) for cell in row) + r" \\"
        for row in (table.columns, *table.itertuples(index=False))
    )
    alignment = "".join("r" if pd.api.types.is_numeric_dtype(kind) else "l" for kind in table.dtypes)
    lines = [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        head,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
