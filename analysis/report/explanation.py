"""The words that decided a classifier's labels, and its budgets, on a page."""

from collections.abc import Iterator

import pandas as pd

from ..predictions import SIGNALS
from .page import Report

LIGHTEST_BUDGET = 0.3  # the paper's least


def explanation_page(explanation: pd.DataFrame) -> str:
    report = Report("What decided each label")
    report.note(
        "Orange words speak for the label, and blue ones against it. A word's importance is how far the label's "
        "log-odds fall when it is deleted. Point at a word for its value."
    )
    if "budget" in explanation:
        report.note(
            "Under each text are the gate's budgets, as means over the layers. A darker token has a larger budget. "
            "Budgets do not say which words decided the label."
        )
    for caption, tokens in explained_rows(explanation):
        words = words_in(tokens)
        tips = (f"importance {importance:.2f}" for importance in words.importance)
        report.coloured(caption, words.word, words.importance / words.importance.abs().max(), tips)
        if "budget" in explanation:
            colour_by_budget(report, "Budgets", tokens)
    return report.html()


def explained_rows(explanation: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each row's caption and tokens."""
    for row, tokens in explanation.groupby("row"):
        yield f"Row {row}: {tokens.label.iloc[0]} ({tokens.score.iloc[0]:.2f})", tokens


def words_in(tokens: pd.DataFrame) -> pd.DataFrame:
    """A row a word, with the means of its tokens' signals."""
    signals = {name: "mean" for name in SIGNALS if name in tokens}
    return tokens.groupby("position").agg({"word": "first", "importance": "first"} | signals)


def colour_by_budget(report: Report, caption: str, tokens: pd.DataFrame) -> None:
    tips = (", ".join(f"{name} {token[name]:.2f}" for name in SIGNALS) for _, token in tokens.iterrows())
    shades = (tokens.budget - LIGHTEST_BUDGET) / (1 - LIGHTEST_BUDGET)
    report.coloured(caption, tokens.token, shades.clip(lower=0), tips)
