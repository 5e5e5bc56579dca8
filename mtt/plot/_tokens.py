"""Pictures of attention and influence, on tokens and on patches."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
from jaxtyping import ArrayLike, Float

from mtt._util import AnyArray, describe, real_array
from mtt.measure import Measure, check_measure
from mtt.plot._figure import Destination, finish, grid_of

if TYPE_CHECKING:  # matplotlib is slow to import, so each function imports it when called
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator


def attention(
    measures: Measure | ArrayLike,
    labels: Sequence[object] | None = None,
    path: Destination = None,
    *,
    query_labels: Sequence[object] | None = None,
) -> "Figure":
    """Draw attention weights as a heat map, with a row for each query and a column for each token.

    Args:
        measures: The result of `mtt.sequence.attention`, which has a measure for each query. Or
            one layer of `mtt.attention_weights`, whose heads are averaged, or a matrix (m, n).
        labels: The context's tokens, as from `tokenizer.pieces(text)`.
        path: A file to write the picture to, if any.
        query_labels: The queries' tokens. For self-attention, the default is `labels`.

    Returns:
        The matplotlib figure.

    >>> import numpy as np
    >>> import mtt
    >>> rows = mtt.Measure(np.zeros((2, 2, 1)), [[1, 0], [1, 3]])
    >>> figure = mtt.plot.attention(rows, ["not", "bad"])
    """
    matrix = _matrix_of(measures)
    m, n = matrix.shape
    figure, ((ax,),) = grid_of(1, 1, (_extent(n) + 1.2, _extent(m)))
    heat = ax.imshow(matrix, cmap="Blues", vmin=0, aspect="auto")
    figure.colorbar(heat, label="attention")
    _name_ticks(ax.xaxis, labels, n, "labels", rotation=90)
    self_attention = m == n and not getattr(measures, "cross", False)
    if query_labels is None and self_attention:
        query_labels = labels
    _name_ticks(ax.yaxis, query_labels, m, "query_labels")
    ax.set(xlabel="context", ylabel="query")
    return finish(figure, path)


def overlay(mu: Measure, image: ArrayLike, path: Destination = None) -> "Figure":
    """Draw an image, and beside it a heat map of a measure's weights over its patches.

    Args:
        mu: A measure on the atoms of `mtt.sequence.patches(image, size)`. To see what one patch
            attends to, pass its row of `mtt.sequence.attention`.
        image: The image, of shape (height, width) or (height, width, channels).
        path: A file to write the picture to, if any.

    Returns:
        The matplotlib figure.

    >>> import numpy as np
    >>> import mtt
    >>> image = np.eye(8)
    >>> figure = mtt.plot.overlay(mtt.sequence.patches(image, 2), image)
    """
    check_measure(mu)
    pixels = np.asarray(real_array(image, "image"), float)
    mass = _patch_weights(mu, pixels.shape)
    pixels = _displayable(pixels)

    figure, ((beside, under),) = grid_of(1, 2, (3.6, 3.2))
    beside.imshow(pixels, cmap="gray")
    beside.set_axis_off()
    picture = under.imshow(pixels, cmap="gray")
    under.set_axis_off()
    heat = under.imshow(mass, cmap="inferno", vmin=0, alpha=0.65, extent=picture.get_extent())
    figure.colorbar(heat, label="weight")
    return finish(figure, path)


def influence(
    values: ArrayLike, labels: Sequence[object] | None = None, path: Destination = None
) -> "Figure":
    """Draw the influence of each token on a score, as a bar chart.

    Args:
        values: The result of `mtt.sequence.influence`, which has a number for each token.
        labels: The tokens, as from `tokenizer.pieces(text)`.
        path: A file to write the picture to, if any.

    Returns:
        The matplotlib figure.

    >>> import mtt
    >>> figure = mtt.plot.influence([0.5, -0.5], ["not", "bad"])
    """
    heights = np.asarray(real_array(values, "values"), float)
    if heights.ndim != 1:
        raise ValueError(f"values must hold one number for each token, got {describe(heights)}.")
    figure, ((ax,),) = grid_of(1, 1, (_extent(len(heights)) + 1, 3))
    ax.bar(np.arange(len(heights)), heights, color=np.where(heights < 0, "C3", "C0"))
    ax.axhline(0, color="black", linewidth=0.7)
    _name_ticks(ax.xaxis, labels, len(heights), "labels", rotation=90)
    ax.set_ylabel("derivative in the weight")
    return finish(figure, path)


def _matrix_of(attention: Measure | ArrayLike) -> Float[np.ndarray, "m n"]:
    """Return the weights of attention as a matrix, with a row for each query."""
    if isinstance(attention, Measure) and len(attention.batch_shape) <= 1:
        return np.atleast_2d(np.asarray(attention.weights, float))
    if isinstance(attention, AnyArray) and attention.ndim in (2, 3):
        matrix = np.asarray(attention, float)
        return matrix.mean(1) if matrix.ndim == 3 else matrix
    raise ValueError(
        "Expected what mtt.sequence.attention returns, or one layer of mtt.attention_weights, "
        f"got {describe(attention)}."
    )


def _patch_weights(mu: Measure, shape: tuple[int, ...]) -> Float[np.ndarray, "rows columns"]:
    """Sum the mass on each patch. An atom holds a patch's pixels, and then its row and column."""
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
    """Convert an image to colours or greys in [0, 1]."""
    pixels = np.atleast_3d(pixels)
    coloured = pixels.shape[2] in (3, 4)
    pixels = pixels[..., :3] if coloured else pixels.mean(-1)
    return (pixels - pixels.min()) / (np.ptp(pixels) or 1)


def _extent(tokens: int) -> float:
    """Return the inches that an axis needs to have a label for each token."""
    return min(1.8 + 0.2 * tokens, 24)


def _name_ticks(
    axis: "Axis", labels: Sequence[object] | None, count: int, name: str, rotation: int = 0
) -> None:
    """Label an axis with its tokens, and skip some if there are too many to read."""
    if labels is None:
        cast("MaxNLocator", axis.get_major_locator()).set_params(integer=True)
        return
    if isinstance(labels, str) or not hasattr(labels, "__len__") or len(labels) != count:
        raise ValueError(f"{name} must list each of the {count} tokens, got {describe(labels)}.")
    texts = [str(label).strip(" ").replace("\n", r"\n").replace("\t", r"\t") for label in labels]
    every = max(math.ceil(count / 150), 1)
    axis.set_ticks(range(0, count, every), texts[::every], rotation=rotation, parse_math=False)
