"""Pictures of measures, attention and training. A function that makes a figure can write it."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from jaxtyping import ArrayLike, Float

from mtt._util.checks import describe, real_array
from mtt.measure import Measure
from mtt.measure._measure import check_measure

if TYPE_CHECKING:  # matplotlib is slow to import, so each function imports it when called
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
    from matplotlib.typing import ColorType

__all__ = ["attention", "gallery", "history", "influence", "measure", "overlay"]

_Path = str | os.PathLike[str] | None


def measure(
    mu: Measure,
    ax: "Axes | None" = None,
    *,
    label: str | None = None,
    color: "ColorType | None" = None,
) -> "Axes":
    """Draw the live atoms: as stems on a line, or as discs with their weight as area.

    Above two dimensions, it shows the first two coordinates.

    >>> from matplotlib.figure import Figure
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
        areas = min(1500, 150 * len(weights)) * weights
        ax.scatter(
            points[:, 0], points[:, 1], s=areas, alpha=0.6, linewidths=0, label=label, color=color
        )
        ax.set_aspect("equal")
    return ax


def gallery(rows: Mapping[str, Sequence[Measure] | Measure], path: _Path = None) -> "Figure":
    """A grid on shared axes, from a dict of each row's label and its sequence or batch of measures.

    >>> digits, _ = mtt.tasks.digits()
    >>> figure = mtt.plot.gallery({"first": digits[:4], "last": digits[-4:]}, "digits.png")
    """
    if not hasattr(rows, "items"):
        raise ValueError(f'rows must be a dict, as in {{"label": [mu, nu]}}, got {describe(rows)}.')
    table = {name: _as_list(row) for name, row in rows.items()}
    if not table or not all(table.values()):
        raise ValueError(f"gallery needs rows that each hold a measure, got {rows}.")
    columns = max(len(row) for row in table.values())
    figure, grid = _grid(len(table), columns, (1.7, 1.7), share=True)
    for i, (axes, (name, row)) in enumerate(zip(grid, table.items(), strict=True)):
        axes[0].set_ylabel(name)
        for ax, mu in zip(axes, row, strict=False):
            measure(mu, ax, color=f"C{i}")
    return _finish(figure, path)


def history(history: Mapping[str, np.ndarray | Sequence[float]], path: _Path = None) -> "Figure":
    """Each curve in the `history` that `mtt.fit` returns, against the step.

    >>> len(mtt.plot.history({"loss": [4, 2, 1], "gradient_norm": [3, 2, 2]}).axes)
    2
    """
    if not hasattr(history, "items") or not len(history):
        raise ValueError(
            f"history must be a dict of curves, such as result.history, got {describe(history)}."
        )
    curves = {name: values for name, values in history.items() if name != "validation_step"}
    figure, (axes,) = _grid(1, len(curves), (4.2, 3.2))
    for ax, (name, values) in zip(axes, curves.items(), strict=True):
        if name.startswith("validation_") and "validation_step" in history:
            ax.plot(history["validation_step"], values, ".-", linewidth=0.7)
        else:
            ax.plot(values, linewidth=0.7)
        scale = "log" if len(values) and np.min(values) > 0 else "linear"
        ax.set(xlabel="step", ylabel=name.replace("_", " "), yscale=scale)
    return _finish(figure, path)


def attention(
    measures: Measure,
    labels: Sequence[object] | None = None,
    path: _Path = None,
    *,
    query_labels: Sequence[object] | None = None,
) -> "Figure":
    """What `mtt.sequence.attention` returns, as a heat map with a row for each query.

    Args:
        measures: A batch with one measure for each query.
        labels: The context's tokens, as from `tokenizer.pieces(text)`.
        path: Where to write the picture.
        query_labels: The queries' tokens. For self-attention, the default is `labels`.

    >>> rows = mtt.Measure(np.zeros((2, 2, 1)), [[1, 0], [1, 3]])
    >>> figure = mtt.plot.attention(rows, ["not", "bad"])
    """
    if not isinstance(measures, Measure) or len(measures.batch_shape) > 1:
        raise ValueError(f"Expected what mtt.sequence.attention returns, got {describe(measures)}.")
    matrix = np.atleast_2d(np.asarray(measures.weights, float))
    m, n = matrix.shape
    figure, ((ax,),) = _grid(1, 1, (_extent(n) + 1.2, _extent(m)))
    heat = ax.imshow(matrix, cmap="Blues", vmin=0, aspect="auto")
    figure.colorbar(heat, label="attention")
    _name_ticks(ax.xaxis, labels, n, "labels", rotation=90)
    self_attention = m == n and not vars(measures).get("cross")
    if query_labels is None and self_attention:
        query_labels = labels
    _name_ticks(ax.yaxis, query_labels, m, "query_labels")
    ax.set(xlabel="context", ylabel="query")
    return _finish(figure, path)


def overlay(mu: Measure, image: ArrayLike, path: _Path = None) -> "Figure":
    """The weights of a measure on `mtt.sequence.patches`, beside their image and over it.

    For what one patch attends to, pass its row of `mtt.sequence.attention`.

    >>> image = np.eye(8)
    >>> figure = mtt.plot.overlay(mtt.sequence.patches(image, 2), image)
    """
    check_measure(mu)
    pixels = np.asarray(real_array(image, "image"), float)
    mass = _patch_weights(mu, pixels.shape)
    pixels = _displayable(pixels)

    figure, ((beside, under),) = _grid(1, 2, (3.6, 3.2))
    beside.imshow(pixels, cmap="gray")
    beside.set_axis_off()
    picture = under.imshow(pixels, cmap="gray")
    under.set_axis_off()
    heat = under.imshow(mass, cmap="inferno", vmin=0, alpha=0.65, extent=picture.get_extent())
    figure.colorbar(heat, label="weight")
    return _finish(figure, path)


def influence(
    values: ArrayLike, labels: Sequence[object] | None = None, path: _Path = None
) -> "Figure":
    """What `mtt.sequence.influence` returns, as a bar for each token.

    >>> figure = mtt.plot.influence([0.5, -0.5], ["not", "bad"])
    """
    heights = np.asarray(real_array(values, "values"), float)
    if heights.ndim != 1:
        raise ValueError(f"values must hold one number for each token, got {describe(heights)}.")
    figure, ((ax,),) = _grid(1, 1, (_extent(len(heights)) + 1, 3))
    ax.bar(np.arange(len(heights)), heights, color=np.where(heights < 0, "C3", "C0"))
    ax.axhline(0, color="black", linewidth=0.7)
    _name_ticks(ax.xaxis, labels, len(heights), "labels", rotation=90)
    ax.set_ylabel("derivative in the weight")
    return _finish(figure, path)


def _as_list(row: Sequence[Measure] | Measure) -> list[Measure]:
    if isinstance(row, Measure) and not row.batch_shape:
        return [row]
    return list(cast(Sequence[Measure], row))


def _patch_weights(mu: Measure, shape: tuple[int, ...]) -> Float[np.ndarray, "rows columns"]:
    """The mass on each patch of an image. An atom is a patch's pixels, then its row and column."""
    channels = shape[2] if len(shape) == 3 else 1
    values = mu.dim - 2
    side = round((max(values, 0) / max(channels, 1)) ** 0.5)
    places = np.asarray(mu.points)[:, -2:].astype(int)
    square = len(shape) in (2, 3) and side > 0 and side**2 * channels == values
    if not (square and places.min() >= 0 and tuple((places.max(0) + 1) * side) == shape[:2]):
        raise ValueError(f"{mu} does not hold the patches of an image of shape {shape}.")
    mass = np.zeros((shape[0] // side, shape[1] // side))
    np.add.at(mass, tuple(places.T), np.asarray(mu.weights, float))
    return mass


def _displayable(
    pixels: Float[np.ndarray, "height width *channels"],
) -> Float[np.ndarray, "height width *rgb"]:
    """Colours or greys in [0, 1]."""
    pixels = np.atleast_3d(pixels)
    coloured = pixels.shape[2] in (3, 4)
    pixels = pixels[..., :3] if coloured else pixels.mean(-1)
    return (pixels - pixels.min()) / (np.ptp(pixels) or 1)


def _extent(tokens: int) -> float:
    """Inches for an axis with a label for each token."""
    return min(1.8 + 0.2 * tokens, 24)


def _name_ticks(
    axis: "Axis", labels: Sequence[object] | None, count: int, name: str, rotation: int = 0
) -> None:
    if labels is None:
        cast("MaxNLocator", axis.get_major_locator()).set_params(integer=True)
        return
    if isinstance(labels, str) or not hasattr(labels, "__len__") or len(labels) != count:
        raise ValueError(f"{name} must list each of the {count} tokens, got {describe(labels)}.")
    texts = [str(label).strip(" ").replace("\n", r"\n").replace("\t", r"\t") for label in labels]
    every = max(math.ceil(count / 150), 1)
    axis.set_ticks(range(0, count, every), texts[::every], rotation=rotation, parse_math=False)


def _grid(
    rows: int, columns: int, panel: tuple[float, float], share: bool = False
) -> tuple["Figure", Sequence[Sequence["Axes"]]]:
    from matplotlib import pyplot

    width, height = panel
    size = (width * columns + 0.5, height * rows + 0.3)
    figure = pyplot.figure(figsize=size, layout="constrained")
    pyplot.close(figure)  # a notebook would show it twice, and a loop would pile figures up
    grid = figure.subplots(rows, columns, squeeze=False, sharex=share, sharey=share)
    return figure, cast("Sequence[Sequence[Axes]]", grid)


def _finish(figure: "Figure", path: _Path) -> "Figure":
    if path is not None:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file, dpi=110)
    return figure
