"""A self-contained HTML page, whose tables and figures are also saved as files."""

import base64
import io
import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from ...common.files import atomic, check_output, write_text
from ...errors import InputError
from ...tabular.markup import shown
from ...tabular.writer import write_table
from ..figures import DOTS_AN_INCH, FORMATS, rendered, short_names, styled_figure

PIXELS_AN_INCH = 96
TITLE_WIDTH = 42  # characters
MOST_UNFOLDED_ROWS = 15


def check_folder(folder: Path, title: str, files: Sequence[str]) -> None:
    """A report may replace an earlier one of its kind, and nothing else."""
    page = folder / "report.html"
    check_output(page, [])
    if page.exists() and f"<title>{title}</title>".encode() in page.read_bytes():
        return
    for path in (page, *(folder / f"{name}.{suffix}" for name in files for suffix in ("tsv", *FORMATS))):
        if path.exists():
            raise InputError(f"The report would replace {path}. Choose another folder.")


class Report:
    def __init__(self, title: str) -> None:
        self.title = title
        self.blocks: list[dict[str, Any]] = []
        self.files: dict[str, pd.DataFrame | bytes] = {}

    def section(self, title: str, text: str = "") -> None:
        self.blocks.append({"kind": "section", "title": title, "text": text})

    def note(self, text: str) -> None:
        self.blocks.append({"kind": "note", "text": text})

    def plan(self, text: str) -> None:
        if text:
            self.section("Plan")
            for paragraph in text.split("\n\n"):
                self.note(paragraph)

    def folded_table(self, caption: str, table: pd.DataFrame) -> None:
        """A table that the reader opens, unless it is short."""
        self.table(None, table)
        self.blocks[-1] |= {"caption": caption, "is_open": len(table) <= MOST_UNFOLDED_ROWS}

    def table(self, name: str | None, table: pd.DataFrame, show: bool = True) -> None:
        if name:
            self.files[f"{name}.tsv"] = table
        if show:
            self.blocks.append(
                {"kind": "table", "columns": list(table.columns), "rows": table.astype(object).to_numpy()}
            )

    @contextmanager
    def panels(
        self, name: str, titles: Sequence[str], size: tuple[float, float] = (3.4, 2.7), **shared: Any
    ) -> Iterator[Any]:
        """The axes of a figure with a panel for each title. The figure joins the report when the block ends."""
        columns = min(len(titles), max(1, int(10.5 // size[0])))
        rows = math.ceil(len(titles) / columns)
        with styled_figure((size[0] * columns + 0.4, size[1] * rows)) as figure:
            axes = figure.subplots(rows, columns, squeeze=False, **shared).ravel()
            for panel, title in zip(axes, short_names(list(titles)), strict=False):
                panel.set_title(textwrap.fill(re.sub(", ?", ", ", title), TITLE_WIDTH), fontsize=9)
            for spare in axes[len(titles) :]:
                spare.remove()
            yield axes[: len(titles)]
            contents = {kind: rendered(figure, kind) for kind in FORMATS}
        self.files |= {f"{name}.{kind}": content for kind, content in contents.items()}
        self.image(name, contents["png"])

    def image(self, name: str, png: bytes) -> None:
        from PIL import Image

        width = Image.open(io.BytesIO(png)).width * PIXELS_AN_INCH / DOTS_AN_INCH
        self.blocks.append({"kind": "figure", "name": name, "image": base64.b64encode(png).decode(), "width": width})

    def coloured(self, caption: str, pieces: Iterable[str], shades: Iterable[float], tips: Iterable[str]) -> None:
        """Words or tokens, each shaded from −1 (blue) to 1 (orange), with a tip that shows on hover."""
        spans = list(zip(pieces, np.nan_to_num(list(shades)).clip(-1, 1), tips, strict=True))
        self.blocks.append({"kind": "coloured", "caption": caption, "spans": spans})

    def html(self) -> str:
        environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
        environment.filters["shown"] = shown
        return environment.get_template("report.html.jinja").render(title=self.title, blocks=self.blocks)

    def save(self, folder: Path, inputs: Sequence[str | Path | None] = ()) -> Path:
        for name in (*self.files, "report.html"):
            check_output(folder / name, inputs)
        for name, content in self.files.items():
            if isinstance(content, bytes):
                with atomic(folder / name) as scratch:
                    scratch.write_bytes(content)
            else:
                write_table(content, folder / name)
        write_text(folder / "report.html", self.html())
        return folder / "report.html"
