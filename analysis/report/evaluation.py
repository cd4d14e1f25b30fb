"""The report of `cogformers evaluate`."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ..evaluation import Evaluation
from .page import Report, check_folder

TITLE = "Classifier evaluation"
FILES = ("classes", "metrics", "confusion", "reliability", "errors")
SHOWN_ERRORS = 25
SHOWN_CHARACTERS = 400
MOST_DRAWN_CLASSES = 30


def check_report_folder(folder: str | Path) -> None:
    check_folder(Path(folder), TITLE, FILES)


def evaluation_report(found: Evaluation, output: str | Path, inputs: Sequence[str | Path] = ()) -> Path:
    """Write `report.html`, with its tables and figures, and return its path. It replaces none of `inputs`."""
    check_report_folder(output)
    report = Report(TITLE)
    exact = " A row counts as right if all its labels are." if found.multi_label else ""
    report.section("Scores", f"The first row has the means over classes, and accuracy with its 95% interval.{exact}")
    report.table("classes", found.results)
    _add_confusion(report, found)
    report.section("Calibration", "A calibrated model lies on the diagonal. A larger dot stands for more decisions.")
    report.table("metrics", pd.DataFrame([found.metrics]))
    report.table("reliability", found.calibration, show=False)
    draw_reliability(report, {"": found.calibration})

    shown = found.errors.head(SHOWN_ERRORS)
    report.section(
        "Most confident errors",
        f"{len(shown)} of {len(found.errors):,}; errors.tsv has all. Check their labels too.",
    )
    report.table("errors", found.errors, show=False)
    for error in shown.itertuples():
        text = " ‖ ".join(str(getattr(error, role)) for role in ("text", "pair") if role in shown)
        labels = f"labelled {error.label or 'none'}, predicted {error.predicted or 'none'}"
        caption = f"Row {error.row}: {labels} ({error.score:.3f})"
        report.coloured(caption, [text[:SHOWN_CHARACTERS] + "…" * (len(text) > SHOWN_CHARACTERS)], [0], [""])
    return report.save(Path(output), inputs)


def _add_confusion(report: Report, found: Evaluation) -> None:
    is_drawn = not found.multi_label and len(found.confusion) <= MOST_DRAWN_CLASSES
    report.section("Confusion", "Counts of rows. A darker cell holds more of its true label's rows." * is_drawn)
    report.table("confusion", found.confusion, show=not is_drawn)
    if not is_drawn:
        return
    names = [
        textwrap.shorten(name, 30, placeholder="…") if " " in name else name[:30] for name in found.confusion.label
    ]
    counts = found.confusion.drop(columns="label").to_numpy()
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    inches = 2.4 + 0.35 * len(names)
    with report.panels("confusion", [""], (inches, inches)) as (panel,):
        panel.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.6 else "black"
            panel.text(column, row, str(count or ""), ha="center", va="center", color=colour, fontsize=8)
        panel.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        panel.set_yticks(range(len(names)), names)
        panel.set(xlabel="predicted", ylabel="true label")


def draw_reliability(report: Report, bins: dict[str, pd.DataFrame]) -> None:
    """A panel for each model's bins of confidence."""
    with report.panels("reliability", list(bins), (3.2, 3.2)) as axes:
        for panel, table in zip(axes, bins.values(), strict=True):
            panel.plot([0, 1], [0, 1], color="0.75")
            panel.plot(table.confidence, table.accuracy, linewidth=1)
            panel.scatter(table.confidence, table.accuracy, s=8 + 150 * table.decisions / table.decisions.sum())
            panel.set(xlabel="confidence", ylabel="accuracy")
