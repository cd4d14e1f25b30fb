"""A self-contained HTML page, whose tables and figures are also saved as files."""

import base64
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from ...common.files import atomic, check_output, write_text
from ...tabular.markup import shown
from ...tabular.writer import write_table
from ..figures import STYLE


class Report:
    def __init__(self, title: str) -> None:
        self.title = title
        self.blocks: list[dict[str, Any]] = []
        self.files: dict[str, pd.DataFrame | bytes] = {}

    def section(self, title: str, text: str = "") -> None:
        self.blocks.append({"kind": "section", "title": title, "text": text})

    def note(self, text: str) -> None:
        self.blocks.append({"kind": "note", "text": text})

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
        import matplotlib
        from matplotlib.figure import Figure

        columns = min(len(titles), max(1, int(10.5 // size[0])))
        rows = math.ceil(len(titles) / columns)
        with matplotlib.rc_context(STYLE):
            figure = Figure((size[0] * columns + 0.4, size[1] * rows), layout="constrained")
            axes = figure.subplots(rows, columns, squeeze=False, **shared).ravel()
            for panel, title in zip(axes, titles, strict=False):
                panel.set_title(title if len(title) < 44 else f"…{title[-42:]}", fontsize=9)
            for spare in axes[len(titles) :]:
                spare.remove()
            yield axes[: len(titles)]
            image = io.BytesIO()
            figure.savefig(image, format="png", dpi=150)
        self.files[f"{name}.png"] = image.getvalue()
        encoded = base64.b64encode(image.getvalue()).decode()
        self.blocks.append({"kind": "figure", "name": name, "image": encoded, "width": figure.get_figwidth() * 96})

    def coloured(self, caption: str, pieces: Iterable[str], shades: Iterable[float], tips: Iterable[str]) -> None:
        """Words or tokens, each shaded from 0 to 1, with a tip that shows on hover."""
        spans = list(zip(pieces, np.nan_to_num(list(shades)).clip(0, 1), tips, strict=True))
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
