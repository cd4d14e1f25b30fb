"""The look of every figure, and saving one as a file."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..common.files import atomic
from ..errors import InputError

FORMATS = ("png", "pdf", "svg")
DOTS_AN_INCH = 200
# Okabe and Ito's, for colour-blind readers. With the markers they tell thirty series apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "os^Dv"
LINE_STYLES = ("--", ":", "-.")
STYLE = {
    "text.parse_math": False,  # A $ in a model's name is text.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
}


def figure_format(path: str | Path) -> str:
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in FORMATS:
        raise InputError(f"A figure is a .png, .pdf or .svg file, unlike {path}.")
    return kind


@contextmanager
def styled_figure(inches: tuple[float, float]) -> Iterator[Any]:
    """A figure, to draw and to render inside the block."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE | {"axes.prop_cycle": matplotlib.cycler(color=COLOURS)}):
        yield Figure(inches, layout="constrained")


def rendered(figure: Any, kind: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=DOTS_AN_INCH)
    figure.set_layout_engine(None)  # Laying out takes longer than drawing, and further formats can keep this layout.
    return content.getvalue()


@contextmanager
def figure_file(path: str | Path, inches: tuple[float, float]) -> Iterator[Any]:
    """A figure that is saved when the block ends."""
    kind = figure_format(path)
    with styled_figure(inches) as figure:
        yield figure
        with atomic(Path(path)) as scratch:
            scratch.write_bytes(rendered(figure, kind))


def short(name: str) -> str:
    """A model's name without its folders or its owner."""
    model, comma, settings = name.partition(",")
    is_a_path = "/" in model and " " not in model
    return f"{model.rstrip('/').rpartition('/')[2]}{comma}{settings}" if is_a_path else name


def short_names(names: list[str]) -> list[str]:
    """Short ones, unless two would then be the same."""
    shortened = [short(name) for name in names]
    return shortened if len(set(shortened)) == len(names) else names
