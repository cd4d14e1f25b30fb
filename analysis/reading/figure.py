"""The fit of each model to reading times, as a figure."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...common.variants import Variant, spelt
from ..figures import COLOURS, LINE_STYLES, MARKERS, figure_file, short, short_names

# The settings that a sweep may run over, with the words for their axis.
AXES = {
    "decay": "forgetting rate θ",
    "half_life": "half-life in tokens",
    "slope": "factor on ALiBi's slopes",
    "echoic": "tokens remembered in full",
    "alpha": "steepness α",
    "length": "distance at which nothing is left",
    "floor": "least precision",
    "precision": "precision τ0",
    "temperature": "temperature",
    "window": "window in tokens",
    "context_words": "words of context",
}
FIT = "ΔLL per word, with its 95% interval"
CHOSEN = "chosen inside the training folds"


def save_fit_figure(
    results: pd.DataFrame, selection: pd.DataFrame, variants: Mapping[str, Variant], path: str | Path
) -> None:
    """A panel for each time column: a curve if the models sweep one setting, and otherwise a point for each."""
    swept = swept_setting(variants)
    columns = dict(list(results.groupby("time_column", sort=False)))
    height = 3.4 if swept else 1.0 + 0.24 * (len(results) + len(selection)) / len(columns)
    with figure_file(path, ((5.2 if swept else 6.2) * len(columns), height)) as figure:
        panels = figure.subplots(1, len(columns), squeeze=False)[0]
        for panel, (column, rows) in zip(panels, columns.items(), strict=True):
            chosen = selection[selection.time_column == column]
            if swept:
                _plot_sweep(panel, rows.set_index("model"), variants, swept)
                _plot_choice(panel, chosen.iloc[-1:])
            else:
                _plot_points(panel, rows, chosen)
            if len(columns) > 1:
                panel.set_title(column)
        if swept:
            figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper left")


def swept_setting(variants: Mapping[str, Variant]) -> str | None:
    """The one numeric setting that takes several values, if there is just one."""
    values = {key: {getattr(variant, key) for variant in variants.values()} - {None} for key in AXES}
    swept = [key for key, found in values.items() if len(found) > 1]
    return swept[0] if len(swept) == 1 else None


def _plot_sweep(panel: Any, rows: pd.DataFrame, variants: Mapping[str, Variant], swept: str) -> None:
    curves: dict[str, dict[str, float]] = defaultdict(dict)  # by the settings that its points share
    for name, variant in variants.items():
        if getattr(variant, swept) is not None:
            shared = {key: value for key, value in variant.settings().items() if key not in (swept, "label")}
            curves[", ".join([short(variant.source), *spelt(shared)])][name] = getattr(variant, swept)
    for index, (label, points) in enumerate(curves.items()):
        x = pd.Series(points).sort_values()
        fits = rows.loc[x.index]
        colour = COLOURS[index % len(COLOURS)]
        panel.fill_between(x, fits.delta_ll_low, fits.delta_ll_high, color=colour, alpha=0.15, linewidth=0)
        panel.plot(x, fits.delta_ll, marker=MARKERS[index % len(MARKERS)], color=colour, label=label)

    on_a_curve = {name for points in curves.values() for name in points}
    for index, name in enumerate(name for name in rows.index if name not in on_a_curve):
        style = LINE_STYLES[index % len(LINE_STYLES)]
        panel.axhline(rows.delta_ll[name], color="0.25", linewidth=1, linestyle=style, label=short(name))
    panel.axhline(0, color="0.8", linewidth=0.8, zorder=0)

    values = sorted({value for points in curves.values() for value in points.values()})
    if values[0] > 0 and values[-1] / values[0] >= 8:
        panel.set_xscale("log")
        panel.minorticks_off()
    if len(values) <= 12:
        panel.set_xticks(values, [f"{value:g}" for value in values])
    panel.set(xlabel=AXES[swept], ylabel=FIT)


def _plot_choice(panel: Any, chosen: pd.DataFrame) -> None:
    """Beside a curve, whose peak flatters: the gain of a model that is chosen without seeing the rows it predicts."""
    for row in chosen.itertuples():
        margins = [[row.delta_ll - row.delta_ll_low], [row.delta_ll_high - row.delta_ll]]
        style = {"fmt": "D", "color": "black", "markersize": 4, "elinewidth": 1, "clip_on": False}
        right_of_the_axes = panel.get_yaxis_transform()
        panel.errorbar(1.04, row.delta_ll, margins, transform=right_of_the_axes, label=CHOSEN, **style)


def _plot_points(panel: Any, rows: pd.DataFrame, chosen: pd.DataFrame) -> None:
    names = short_names(list(rows.model))
    panel.axvline(0, color="0.8", linewidth=0.8)
    _plot_intervals(panel, rows, first=0, marker="o", colour=COLOURS[0])
    if len(rows) > 2 and len(chosen):
        _plot_intervals(panel, chosen, first=len(rows), marker="D", colour="black")
        names += [f"chosen among {short(among)}" for among in chosen.among]
    panel.set_yticks(range(len(names)), names)
    panel.set(xlabel=FIT, ylim=(len(names) - 0.5, -0.5))


def _plot_intervals(panel: Any, rows: pd.DataFrame, first: int, marker: str, colour: str) -> None:
    places = first + np.arange(len(rows))
    panel.hlines(places, rows.delta_ll_low, rows.delta_ll_high, color=colour, linewidth=1)
    panel.plot(rows.delta_ll, places, marker, color=colour, markersize=4)
