"""Effects and accuracies as figures."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..figures import COLOURS, MARKERS, figure_file, short_names

PANELS_IN_A_ROW = 3
PAGE_WIDTH = 6.5  # inches


class _Series(NamedTuple):
    """One model's points."""

    rows: pd.DataFrame
    shift: float  # from its tick, so that the models' intervals do not hide each other
    style: dict[str, Any]


def _series(results: pd.DataFrame) -> Iterator[_Series]:
    models = list(results.model.unique())
    step = min(0.15, 0.7 / len(models))
    for index, (model, label) in enumerate(zip(models, short_names(models), strict=True)):
        style: dict[str, Any] = {"markersize": 4, "linestyle": "none", "elinewidth": 1}
        style |= {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], "label": label}
        yield _Series(results[results.model == model], (index - (len(models) - 1) / 2) * step, style)


def _margins(rows: pd.DataFrame, centre: str) -> np.ndarray:
    return np.abs([rows[centre] - rows.low, rows.high - rows[centre]])


class _Legend(NamedTuple):
    columns: int
    height: float  # in inches


def _legend(results: pd.DataFrame, width: float) -> _Legend:
    """As many columns as fit into a figure's width."""
    labels = short_names(list(results.model.unique()))
    column_width = 0.65 + 0.07 * max(map(len, labels))
    columns = max(1, int(width // column_width))
    return _Legend(columns, 0.2 * math.ceil(len(labels) / columns))


def save_effect_figure(results: pd.DataFrame, path: str | Path) -> None:
    """A panel for each contrast and group, with a line at no effect."""
    titles = results.contrast.str.replace(" - ", " − ")
    panels = dict(list(results.groupby(titles + "\n" + results.group if "group" in results else titles, sort=False)))
    columns = min(len(panels), PANELS_IN_A_ROW)
    rows = math.ceil(len(panels) / columns)
    width = max(max(2.6, 0.25 * results.model.nunique()) * columns, 4)
    legend = _legend(results, width)
    with figure_file(path, (width, 2.6 * rows + legend.height)) as figure:
        grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
        for panel, (title, own) in zip(grid.flat, panels.items(), strict=False):
            panel.axhline(0, color="0.6", linewidth=0.8)
            for points, shift, style in _series(own):
                panel.errorbar(points.region + shift, points.effect, yerr=_margins(points, "effect"), **style)
            regions = sorted(own.region.unique())
            panel.set_xticks(regions, [f"+{region}" if region else "critical" for region in regions])
            panel.set(xlabel="word", xlim=(-0.5, regions[-1] + 0.5))
            panel.set_title(title, fontsize="medium")
        for panel in grid.flat[len(panels) :]:
            panel.remove()
        for panel in grid[:, 0]:
            panel.set_ylabel(f"effect in {results.unit[0]}, 95% interval")
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper left", ncols=legend.columns)


def save_accuracy_figure(results: pd.DataFrame, path: str | Path) -> None:
    """A row for each suite, with a line at chance where that is known."""
    suites = results.drop_duplicates("suite")
    places = np.arange(len(suites))
    models = results.model.nunique()
    legend = _legend(results, PAGE_WIDTH)
    with figure_file(path, (PAGE_WIDTH, 0.8 + legend.height + (0.12 + 0.06 * models) * len(suites))) as figure:
        panel = figure.subplots()
        if suites.chance.notna().any():
            panel.vlines(suites.chance, places - 0.5, places + 0.5, color="0.6", linewidth=0.8, label="chance")
        for points, shift, style in _series(results):
            panel.errorbar(points.accuracy, places + shift, xerr=_margins(points, "accuracy"), **style)
        panel.set_yticks(places, list(suites.suite))
        panel.grid(axis="y", color="0.92")
        panel.set(xlabel="accuracy, with its 95% interval", xlim=(-0.02, 1.02), ylim=(len(suites) - 0.5, -0.5))
        figure.legend(loc="outside upper left", ncols=legend.columns)
