"""The results section of a study: its tables and its plots."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...tabular.markup import latex_table, markdown_table
from ..figures import COLOURS
from ..significance import ALPHA
from .language_models import decay_maps
from .page import Report


def write_study_report(
    folder: Path,
    runs: pd.DataFrame,
    contrasts: pd.DataFrame,
    metrics: Sequence[str],
    decay: Mapping[Any, list[list[float]]],
    test: str,
    plan: str,
    inputs: Sequence[str | Path],
) -> Path:
    """Write the report and its tables. `decay` has θ for each (data set, condition, seed) that has one."""
    report = Report("Study results")
    report.plan(plan)
    done = runs[runs.status == "done"]
    report.table("runs", runs, show=False)
    report.table("contrasts", contrasts, show=False)
    if len(done) < len(runs):
        report.section("Failed runs", "Their seeds are left out of the pairs. The same command tries them again.")
        report.table(None, runs.loc[runs.status != "done", ["dataset", "condition", "seed", "error"]])
    groups = done.groupby(["dataset", "condition"], sort=False)
    summary = groups.size().rename("seeds").to_frame()
    for metric in metrics:
        summary[metric] = groups[metric].mean()
        summary[f"{metric}_sd"] = groups[metric].std()
    summary = summary.reset_index()
    report.section("Conditions", f"Means over seeds, on the {' or '.join(done.split.unique())} split.")
    report.table("summary", summary)
    for name, table in (("summary", summary), ("contrasts", contrasts)):
        report.files[f"{name}.md"] = markdown_table(table).encode()
        report.files[f"{name}.tex"] = latex_table(table).encode()

    if decay:
        by_condition = defaultdict(list)
        for (dataset, condition, _), rates in decay.items():
            by_condition[f"{dataset}, {condition}"].append(rates)
        report.section("Forgetting", "θ by layer and head, as the mean over seeds.")
        decay_maps(report, {name: np.mean(rates, 0) for name, rates in by_condition.items()})
    for number, metric in enumerate(metrics):
        name = metric if metric.isidentifier() else f"metric-{number}"
        report.section(
            metric,
            f"Grey lines join the runs of one seed. Contrasts are treatment − control, with 95% t intervals and the "
            f"{test} test. A filled point has a Holm-corrected p below {ALPHA}.",
        )
        _plot_seeds(report, f"{name}-seeds", done, metric)
        own = contrasts[contrasts.metric == metric]
        if len(own):
            _plot_contrasts(report, f"{name}-contrasts", own)
            report.table(None, own.drop(columns="metric"))
    return report.save(folder, inputs)


def _plot_seeds(report: Report, name: str, runs: pd.DataFrame, metric: str) -> None:
    datasets = dict(list(runs.groupby("dataset", sort=False)))
    with report.panels(name, list(datasets), (5.0, 3.2)) as axes:
        for panel, rows in zip(axes, datasets.values(), strict=True):
            order = rows.condition.unique()
            scores = rows.pivot(index="condition", columns="seed", values=metric).loc[order].astype(float)
            panel.plot(scores.to_numpy(), ".-", color="0.75", linewidth=0.6)
            panel.plot(scores.mean(axis=1).to_numpy(), "o", color=COLOURS[0])
            panel.set_xticks(
                range(len(order)), [name.replace("penalty-", "λ = ") for name in order], rotation=35, ha="right"
            )
            panel.set_ylabel(metric)


def _plot_contrasts(report: Report, name: str, contrasts: pd.DataFrame) -> None:
    datasets = dict(list(contrasts.groupby("dataset", sort=False)))
    with report.panels(name, list(datasets), (5.0, 0.9 + 0.24 * max(map(len, datasets.values())))) as axes:
        for panel, rows in zip(axes, datasets.values(), strict=True):
            places = np.arange(len(rows))
            panel.axvline(0, color="0.75", linewidth=0.8)
            panel.hlines(places, rows.low, rows.high, color=COLOURS[0])
            panel.scatter(
                rows.difference,
                places,
                c=np.where(rows.p_holm < ALPHA, COLOURS[0], "w"),
                edgecolors=COLOURS[0],
                zorder=3,
            )
            panel.set_yticks(places, rows.treatment + " − " + rows.control)
            panel.set(xlabel=f"difference in {rows.metric.iloc[0]}", ylim=(len(rows) - 0.5, -0.5))
            panel.locator_params(axis="x", nbins=5)
