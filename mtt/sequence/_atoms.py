"""Turns sequences of ids and images into measures."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from mtt._util import (
    AnyArray,
    Numbers,
    check_counts,
    describe,
    first,
    is_traced,
    numpy_for,
    real_array,
)
from mtt.measure import Measure


def tokens(
    ids: Numbers,
    weights: Numbers | None = None,
    *,
    times: Numbers | None = None,
    segments: Numbers | None = None,
) -> Measure:
    """Turn a sequence of ids into a measure, in which each token is an atom.

    The atom's point is the token's id, and its time is the token's position. Methods such as
    `Encoder.encode` do this for you. Call it to build a data set, or to use a model as a map.

    Args:
        ids: Integers of shape (n,) or (*batch, n). To batch unequal lengths, use `mtt.stack`.
        weights: Uniform by default. Weight 2 repeats a token in place, and weight 0 masks it.
            Tokens of weight 0 at either end are padding, and take up no position.
        times: By default 0, 1, 2, … from the first live token. They may be real, and may tie.
        segments: Each token's segment, for an `Embedding` that has them, as BERT's does.

    >>> import mtt
    >>> mu = mtt.sequence.tokens([5, 3, 5], [1, 2, 1])
    >>> mu.points.tolist(), mu.times.tolist()
    ([[5.0], [3.0], [5.0]], [0, 1, 2])
    """
    ids = id_array(ids, "ids", batched=True)
    if not ids.size:
        raise ValueError("The sequence is empty. Give it at least one token.")
    columns = [ids]
    if segments is not None:
        segments = id_array(segments, "segments", batched=True)
        if segments.shape != ids.shape:
            raise ValueError(f"ids of shape {ids.shape} need segments alike, got {segments.shape}.")
        columns.append(segments)
    if times is None:
        times = default_times(np.ones(ids.shape, bool), weights)
    points = numpy_for(columns).stack(columns, -1).astype(float)
    return Measure(points, weights, times=times)


def default_times(
    counted: Bool[AnyArray, "*batch n"], weights: Numbers | None
) -> Int[AnyArray, "*batch n"]:
    """Number the counted tokens 0, 1, 2, …, from the first live one to the last.

    A dead token between live ones keeps its position, as it has with any weight above zero.
    Padding at either end shares the position of the nearest live token.
    """
    live = counted
    if weights is not None:
        weights = real_array(weights, "weights")
        if weights.shape == counted.shape:  # or else `Measure` will refuse them
            live = weights != 0
    xp = numpy_for(counted, live)
    live = xp.asarray(live)
    started = live.cumsum(-1) > 0
    unfinished = live[..., ::-1].cumsum(-1)[..., ::-1] > 0
    return xp.maximum((counted & started & unfinished).cumsum(-1) - 1, 0)


def patches(image: Numbers, size: int) -> Measure:
    """Turn an image into a measure of square patches, for an `Embedding` with `axes=2`.

    Each point holds a patch's size × size × channels pixels, and then its row and its column
    among the patches. The times count the patches in reading order.

    Args:
        image: An array of shape (rows, columns) or (rows, columns, channels).
        size: The side of a patch. It must divide the rows and the columns.

    >>> import numpy as np
    >>> import mtt
    >>> mtt.sequence.patches(np.arange(8).reshape(2, 4), 2).points.tolist()
    [[0.0, 1.0, 4.0, 5.0, 0.0, 0.0], [2.0, 3.0, 6.0, 7.0, 0.0, 1.0]]
    """
    check_counts(size=size)
    pixels = real_array(image, "image")
    if pixels.ndim not in (2, 3) or not pixels.size or any(n % size for n in pixels.shape[:2]):
        raise ValueError(
            f"image must have shape (rows, columns) or (rows, columns, channels), with rows and "
            f"columns that are multiples of {size}, got {pixels.shape}."
        )
    rows, columns = (n // size for n in pixels.shape[:2])
    flat = pixels.reshape(rows, size, columns, -1).swapaxes(1, 2).reshape(rows * columns, -1)
    places = np.indices((rows, columns), np.float32).reshape(2, -1).T
    xp = numpy_for(flat)
    return Measure(xp.concatenate([flat, places], 1), times=np.arange(len(flat)))


def id_array(value: object, name: str, batched: bool = False) -> AnyArray:
    """Check for integers of shape (n,), and return them on the host unless they are traced."""
    array = real_array(value, name)
    whole = jnp.issubdtype(array.dtype, jnp.integer) or not array.size
    right_rank = array.ndim == 1 or (batched and array.ndim > 1)
    if not (whole and right_rank):
        raise ValueError(
            f"{name} must be integers of shape (n,), got {describe(value)} of {array.dtype}."
        )
    return array if is_traced(array) else np.asarray(array)


def in_table(values: AnyArray, size: int) -> AnyArray:
    """Tell for each value whether it is a valid index into a table of `size` rows."""
    xp = numpy_for(values)
    values = xp.asarray(values)
    return (values >= 0) & (values < size) & (xp.floor(values) == values)


def check_ids(ids: AnyArray, size: int, table: str, name: str = "id") -> None:
    """Refuse an id outside the table, which JAX would silently clamp."""
    if is_traced(ids):
        return
    bad = ~np.asarray(in_table(ids, size))
    if bad.any():
        index = first(bad)
        raise ValueError(
            f"The {name} {np.asarray(ids)[index]:.15g} at index {list(index)} is outside {table}, "
            f"which has the whole numbers from 0 to {size - 1}."
        )
