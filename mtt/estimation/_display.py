"""Draws a density: as a curve on a line, and otherwise by the contours of its first two columns."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from mtt._util import markup
from mtt.estimation._columns import Columns
from mtt.estimation._mixture import Box, Mixture, log_prob
from mtt.measure import Measure

if TYPE_CHECKING:  # matplotlib is slow to import
    from matplotlib.axes import Axes

_NODES = {1: 1024, 2: 128}  # along each axis
_MASSES = np.array([0.99, 0.9, 0.7, 0.5, 0.3, 0.1])  # that the contours enclose


def draw(
    ax: "Axes",
    mixture: Mixture,
    box: Box | None,
    mu: Measure,
    origin: Float[np.ndarray, " d"],
    columns: Columns,
) -> None:
    """Draw the marginal of the first one or two columns, over the bulk of the sample."""
    shown = min(columns.dim, 2)
    box = None if box is None else box[:, :shown]
    nodes = [_nodes(mu, box, column, _NODES[shown]) for column in range(shown)]
    grid = np.stack(np.meshgrid(*nodes), axis=-1)
    log_density = log_prob(mixture.marginal(shown), grid.reshape(-1, shown), box)
    heights = np.exp(np.asarray(log_density, float)).reshape(grid.shape[:-1])
    places = [along + origin[column] for column, along in enumerate(nodes)]

    names = columns.names or [columns.called(column) for column in range(shown)]
    ax.set_xlabel(names[0], parse_math=False)
    if shown == 1:
        ax.plot(places[0], heights)
        ax.set_ylim(bottom=0)
        ax.set_ylabel("density")
    else:
        levels = np.quantile(heights, 1 - _MASSES, weights=heights, method="inverted_cdf")
        levels = np.unique([*levels, 1.01 * heights.max()])
        ax.contourf(*places, heights, levels, colors=_blues(len(levels) - 1))
        ax.set_ylabel(names[1], parse_math=False)


def html(title: str, plot: Callable[["Axes"], object]) -> str:
    """Return the title above the picture, for Jupyter."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.2, 3), layout="constrained")
    plot(figure.add_subplot())
    picture = io.BytesIO()
    figure.savefig(picture, format="svg")
    return markup.elements("pre", [title]) + markup.image(picture.getvalue(), "The density")


def _nodes(mu: Measure, box: Box | None, column: int, count: int) -> Float[np.ndarray, " count"]:
    """Cover a column evenly, without far outliers, and with a margin inside the bounds."""
    values, weights = np.asarray(mu.points)[:, column], np.asarray(mu.weights)
    shares = [0.002, 0.05, 0.95, 0.998]
    low, *inner, high = np.quantile(values, shares, weights=weights, method="inverted_cdf")
    width = inner[1] - inner[0] or np.ptp(values[weights > 0])
    ends = np.clip([low - width / 4, high + width / 4], inner[0] - 2 * width, inner[1] + 2 * width)
    if box is not None:
        ends = np.clip(ends, *np.asarray(box)[:, column])
    return np.linspace(ends[0], ends[1], count).astype(values.dtype)


def _blues(count: int) -> Float[np.ndarray, "count 4"]:
    from matplotlib import colormaps

    return colormaps["Blues"](np.linspace(0.15, 0.9, count))
