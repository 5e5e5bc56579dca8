"""Pads rows on the host to one of a few sizes, since JAX compiles a program for each shape."""

from collections.abc import Sequence
from typing import TypeVar, cast

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, PyTree

from mtt._jax import is_outermost
from mtt._util._blocks import ceil_div

Rows = TypeVar("Rows", Array, Array | None)

_FEWEST = 64
# Up to so many rows, each doubling has so many sizes. The finer they are, the less is wasted.
_GRADES = (256, 1), (2048, 2), (8192, 4)
_FINEST = 8
_SMALL = 256


def next_power_of_two(count: int) -> int:
    """Return the least power of two that is at least `count`."""
    return 1 << (int(count) - 1).bit_length()


def padded_size(count: int) -> int:
    """Round up to 64, 128, 256, 384, 512, 768, 1024, … Above 8,192, at most ⅛ is added."""
    sizes = next((sizes for most, sizes in _GRADES if count <= most), _FINEST)
    step = max(next_power_of_two(count) // (2 * sizes), _FEWEST)
    return step * ceil_div(count, step)


def padded_sizes(counts: Sequence[int]) -> list[int]:
    """Round up the sizes of the measures in one call, whose cost is often their product."""
    largest = max(counts, default=0)
    if largest <= _SMALL:  # one size for all makes fewer programs
        return [padded_size(largest) for _ in counts]
    return [min(padded_size(count), next_power_of_two(count)) for count in counts]


def is_eager(*trees: PyTree) -> bool:
    """Tell whether a call on these arrays runs at once, and on one device."""
    if not is_outermost() or not jax.sharding.get_abstract_mesh().empty:
        return False
    shardings = [x.sharding for x in jax.tree.leaves(trees) if isinstance(x, jax.Array)]
    return not any(isinstance(x, NamedSharding) or x.num_devices > 1 for x in shardings)


def padded_rows(array: Rows) -> Rows:
    """Repeat the last row, until the array has `padded_size` rows."""
    if array is None or len(array) == padded_size(len(array)):
        return array
    rows = np.minimum(np.arange(padded_size(len(array))), len(array) - 1)
    return cast(Rows, placed_like(array, np.asarray(array).take(rows, axis=0)))


def first_rows(array: Array, count: int, axis: int = 0) -> Array:
    """Keep the first `count` entries along an axis. On one device, this compiles nothing."""
    if array.shape[axis] == count:
        return array
    if not is_eager(array):  # a `Ring` has split it between devices
        return jax.lax.slice_in_dim(array, 0, count, axis=axis)
    return placed_like(array, np.asarray(array)[(slice(None),) * axis + (slice(count),)])


def placed_like(array: Array, values: np.ndarray) -> Array:
    """Put the values on the device that `array` is committed to, or else on the default one."""
    is_placed = isinstance(array, jax.Array) and array.committed
    return jax.device_put(values, array.sharding if is_placed else None)
