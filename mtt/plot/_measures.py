"""Pictures of measures."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
from jaxtyping import Float

from mtt._util import describe
from mtt.measure import Measure, check_measure
from mtt.plot._figure import Destination, finish, grid_of

if TYPE_CHECKING:  # matplotlib is slow to import, so each function imports it when called
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType


def measure(
    mu: Measure,
    ax: "Axes | None" = None,
    *,
    label: str | None = None,
    color: "ColorType | None" = None,
) -> "Axes":
    """Draw a measure's live atoms on matplotlib axes.

    On a line, each atom is a stem whose height is its weight. Otherwise it is a disc whose area is
    its weight, at its first two coordinates.

    Args:
        mu: The measure.
        ax: The axes to draw on. The default is pyplot's current ones.
        label: The measure's name in a legend.
        color: Any matplotlib colour.

    Returns:
        The axes.

    >>> from matplotlib.figure import Figure
    >>> import mtt
    >>> ax = mtt.plot.measure(mtt.Measure([[0, 0], [1, 1]], [1, 3]), Figure().subplots())
    """
    check_measure(mu)
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.gca()
    elif not hasattr(ax, "scatter"):
        raise ValueError(
            f"ax must be one of matplotlib's axes, got {describe(ax)}. "
            "To write a file, use mtt.plot.measure(mu).figure.savefig(path)."
        )
    weights = np.asarray(mu.weights, float)
    live = weights > 0
    points = np.asarray(mu.points, float)[live]
    weights = weights[live]
    if mu.dim == 1:
        (dots,) = ax.plot(points[:, 0], weights, ".", label=label, color=color)
        ax.vlines(points[:, 0], 0, weights, color=dots.get_color(), alpha=0.5)
    else:
        areas = disc_areas(weights)
        ax.scatter(
            points[:, 0], points[:, 1], s=areas, alpha=0.6, linewidths=0, label=label, color=color
        )
        ax.set_aspect("equal")
    return ax


def gallery(rows: Mapping[str, Sequence[Measure] | Measure], path: Destination = None) -> "Figure":
    """Draw a grid of measures on shared axes, such as inputs above predictions and targets.

    Args:
        rows: A dict from each row's label to its measures: a list, a batch or a single one.
        path: A file to write the picture to, if any.

    Returns:
        The matplotlib figure.

    >>> import mtt
    >>> digits, _ = mtt.tasks.digits()
    >>> figure = mtt.plot.gallery({"first": digits[:4], "last": digits[-4:]}, "digits.png")
    """
    if not hasattr(rows, "items"):
        raise ValueError(f'rows must be a dict, as in {{"label": [mu, nu]}}, got {describe(rows)}.')
    table = {name: as_list(row) for name, row in rows.items()}
    if not table or not all(table.values()):
        raise ValueError(f"gallery needs rows that each hold a measure, got {rows}.")
    columns = max(len(row) for row in table.values())
    figure, grid = grid_of(len(table), columns, (1.7, 1.7), share=True)
    for i, (axes, (name, row)) in enumerate(zip(grid, table.items(), strict=True)):
        axes[0].set_ylabel(name)
        for ax, mu in zip(axes, row, strict=False):
            measure(mu, ax, color=f"C{i}")
    return finish(figure, path)


def as_list(row: Sequence[Measure] | Measure) -> list[Measure]:
    """List the measures in a sequence or a batch. A single measure gives a list of one."""
    if isinstance(row, Measure) and not row.batch_shape:
        return [row]
    return list(cast(Sequence[Measure], row))


def disc_areas(weights: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """Return the area of each live atom's disc, in square points."""
    return min(1500, 150 * len(weights)) * weights
