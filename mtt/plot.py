"""Pictures of measures and of training. Each function that makes a figure can also write it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mtt.measure import Measure, check_measure

if TYPE_CHECKING:  # matplotlib is slow to import, so each function imports it when called
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["gallery", "history", "measure"]

_Path = str | os.PathLike[str] | None


def measure(
    mu: Measure, ax: "Axes | None" = None, *, label: str | None = None, color: Any = None
) -> "Axes":
    """Draw the live atoms: as stems on a line, or as discs with their weight as area.

    Above two dimensions, it shows the first two coordinates.
    """
    check_measure(mu)
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.gca()
    weights = np.asarray(mu.weights, float)
    points, weights = np.asarray(mu.points, float)[weights > 0], weights[weights > 0]
    if mu.dim == 1:
        (dots,) = ax.plot(points[:, 0], weights, ".", label=label, color=color)
        ax.vlines(points[:, 0], 0, weights, color=dots.get_color(), alpha=0.5)
    else:
        areas = min(1500, 150 * len(weights)) * weights
        ax.scatter(*points.T[:2], s=areas, alpha=0.6, linewidths=0, label=label, color=color)  # pyright: ignore
        ax.set_aspect("equal")
    return ax


def gallery(rows: Mapping[str, Sequence[Measure] | Measure], path: _Path = None) -> "Figure":
    """A grid on shared axes, with one labelled row for each sequence or batch of measures.

    >>> digits, _ = mtt.tasks.digits()
    >>> figure = mtt.plot.gallery({"first": digits[:4], "last": digits[-4:]}, "digits.png")
    """
    table: dict[str, list[Any]] = {
        name: [row] if isinstance(row, Measure) and not row.batch_shape else list(row)  # pyright: ignore[reportArgumentType]
        for name, row in rows.items()
    }
    if not table or not all(table.values()):
        raise ValueError(f"gallery needs rows that each hold a measure, got {rows}.")
    figure, grid = _grid(len(table), max(map(len, table.values())), (1.7, 1.7), share=True)
    for i, (axes, (name, row)) in enumerate(zip(grid, table.items(), strict=True)):
        axes[0].set_ylabel(name)
        for ax, mu in zip(axes, row, strict=False):
            measure(mu, ax, color=f"C{i}")
    return _finish(figure, path)


def history(history: Mapping[str, Any], path: _Path = None) -> "Figure":
    """Each curve in the `history` that `mtt.fit` returns, against the step."""
    figure, (axes,) = _grid(1, len(history), (4.2, 3.2))
    for ax, (name, values) in zip(axes, history.items(), strict=True):
        ax.plot(values, linewidth=0.7)
        scale = "log" if len(values) and np.min(values) > 0 else "linear"
        ax.set(xlabel="step", ylabel=name.replace("_", " "), yscale=scale)
    return _finish(figure, path)


def _grid(
    rows: int, columns: int, panel: tuple[float, float], share: bool = False
) -> tuple["Figure", Any]:
    from matplotlib import pyplot

    size = (panel[0] * columns + 0.5, panel[1] * rows + 0.3)
    figure = pyplot.figure(figsize=size, layout="constrained")
    pyplot.close(figure)  # a notebook would show it twice, and a loop would pile figures up
    return figure, figure.subplots(rows, columns, squeeze=False, sharex=share, sharey=share)


def _finish(figure: "Figure", path: _Path) -> "Figure":
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)
    return figure
