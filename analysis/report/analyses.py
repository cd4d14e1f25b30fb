"""The report of a study that scores models, from the tables and figures that its analyses saved."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from ...common.variants import MEMORY_PARAMETERS
from ..options import METHOD_COLUMNS
from .page import Report

TITLES = {"reading_times": "Reading times", "effects": "Effects", "suites": "Suites"}
CAPTIONS = {
    "results": "Each model, with 95% intervals.",
    "selection": "A model that is chosen inside the training folds.",
    "comparisons": "Two-sided paired tests between models.",
}
NAMES = ("model", "against", "suite", "group", "contrast", "time_column")  # which stay text, even if they are digits


def write_analyses_report(
    folder: Path, plan: str, saved: Mapping[tuple[str, str], Path], inputs: Sequence[str | Path]
) -> Path:
    """`saved` has the folder of each analysis, by its kind and name."""
    report = Report("Study results")
    report.plan(plan)
    for (kind, name), own in saved.items():
        report.section(f"{TITLES[kind]}: {name}", f"The tables and the figure are in {own.relative_to(folder)}.")
        report.image(name, (own / "figure.png").read_bytes())
        for table_name, caption in CAPTIONS.items():
            path = own / f"{table_name}.tsv"
            if path.exists():
                table = pd.read_csv(
                    path, sep="\t", keep_default_na=False, na_values=[""], dtype=dict.fromkeys(NAMES, str)
                )
                report.folded_table(caption, table.drop(columns=[*METHOD_COLUMNS, *MEMORY_PARAMETERS], errors="ignore"))
    return report.save(folder, inputs)
