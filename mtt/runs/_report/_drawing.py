"""The pieces that every part of the report is made of. A user's text stays text in all of them."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mtt._util import markup
from mtt.measure import Indices

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PREDICTED, TRUE, BASELINE, INPUT = "#d55e00", "#0072b2", "#009e73", "#999999"  # for any eyes
_OPEN_ROWS = 20


def section(title: str, words: str, *parts: str) -> str:
    """Join a heading, a paragraph on how to read what follows, and some HTML."""
    return "\n".join([markup.elements("h2", [title]), markup.elements("p", [words]), *parts])


def long_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Build a table that is folded away if it has many rows."""
    table = markup.table(header, rows)
    if len(rows) <= _OPEN_ROWS:
        return table
    return f"<details><summary>Show {len(rows):,} rows</summary>{table}</details>"


def image(figure: "Figure", description: str) -> str:
    """Embed a figure as SVG, in which the browser draws the text and so has every script's font."""
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of glyphs that matplotlib's own font lacks
        picture = io.BytesIO()
        figure.savefig(picture, format="svg", dpi=150, metadata={"Date": None})
    return markup.image(picture.getvalue(), description)


def panels(
    count: int, size: tuple[float, float] = (3.6, 3.2), across: int = 3
) -> tuple["Figure", list["Axes"]]:
    """Make a figure without pyplot, which would need a display and is not safe in a thread."""
    from matplotlib.figure import Figure

    columns, rows = min(count, across), math.ceil(count / across)
    figure = Figure((size[0] * columns, size[1] * rows + 0.3), layout="constrained")
    axes = [figure.add_subplot(rows, columns, i + 1) for i in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def add_legend(figure: "Figure", ax: "Axes") -> None:
    """Put the legend of one panel below them all."""
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )


def label(words: str) -> str:
    """Turn a user's text into a label: short, and never read as a formula."""
    words = "".join(c if c.isprintable() else " " for c in words)
    return (words if len(words) <= 36 else words[:35] + "…").replace("$", r"\$")


def spaced(count: int, most: int) -> Indices:
    """Choose at most so many of `count` groups, from all over the table."""
    return np.linspace(0, count - 1, min(count, most)).astype(int)
