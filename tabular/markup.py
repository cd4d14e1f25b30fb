"""Values and tables in Markdown and LaTeX. Text stays text in both."""

import re

import pandas as pd

from .cells import as_text

# pandas' own escapes leave out the last row: < > | would print as other signs, and [ * would join a line break.
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
)
_MARKDOWN_SIGN = re.compile(r"[\\`*\[\]<>|&~$!#:@]|(?<!\w)_|_(?!\w)")


def shown(value: object) -> str:
    """A value on one line, with four significant digits."""
    if isinstance(value, float) and abs(value) < 1e4 and not value.is_integer():
        return f"{value:.4g}"
    if isinstance(value, float) and abs(value) < 1e15:
        return f"{value:.0f}"
    return " ".join(as_text(value).split())


def markdown_text(value: object) -> str:
    return _MARKDOWN_SIGN.sub(lambda match: f"&#{ord(match[0])};", shown(value))


def markdown_table(table: pd.DataFrame) -> str:
    header = [markdown_text(name) for name in table.columns]
    rule = ["---"] * len(header)
    body = [[markdown_text(cell) for cell in row] for row in table.itertuples(index=False)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *body))


def latex_table(table: pd.DataFrame) -> str:
    """A tabular for the booktabs package."""
    style = table.style.hide().format(_latex_text).format_index(_latex_text, axis="columns")
    return style.to_latex(hrules=True)


def _latex_text(value: object) -> str:
    return shown(value).translate(_LATEX_ESCAPES)
