"""A classifier's budgets on a page."""

from collections.abc import Iterator

import pandas as pd

from ..predictions import SIGNALS
from .page import Report

LIGHTEST_BUDGET = 0.3  # the paper's least


def explanation_page(explanation: pd.DataFrame) -> str:
    report = Report("Attention budgets")
    report.note("A darker token has a larger budget. All values are means over the layers.")
    for caption, tokens in explained_rows(explanation):
        colour_by_budget(report, caption, tokens)
        values = tokens.set_index("token")[list(SIGNALS)].astype(float).round(2)
        report.table(None, values.T.reset_index(names="", allow_duplicates=True))
    return report.html()


def explained_rows(explanation: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each row's caption and tokens."""
    for row, tokens in explanation.groupby("row"):
        yield f"Row {row}: {tokens.label.iloc[0]} ({tokens.score.iloc[0]:.2f})", tokens


def colour_by_budget(report: Report, caption: str, tokens: pd.DataFrame) -> None:
    tips = (", ".join(f"{name} {token[name]:.2f}" for name in SIGNALS) for _, token in tokens.iterrows())
    shades = (tokens.budget - LIGHTEST_BUDGET) / (1 - LIGHTEST_BUDGET)
    report.coloured(caption, tokens.token, shades, tips)
