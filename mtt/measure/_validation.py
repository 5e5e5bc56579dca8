"""Turns what a user passes as points, weights and times into the arrays of a measure."""

import os
import zipfile
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mtt._util.checks import check_weights, first, float_array, is_traced, real_array, to_jax
from mtt._util.warn import warn
from mtt.measure._dead import finite_gradient
from mtt.measure._times import time_array, warn_if_the_past_underflows


def checked(points: Any, weights: Any, times: Any) -> tuple[Array, Array, Array | None]:
    """Points as floats, weights that sum to 1, and times, or else a `ValueError`."""
    given = real_array(points, "points")
    points = float_array(given, "points")
    if points.size == 0:
        raise ValueError(
            f"A measure needs atoms, but points has shape {points.shape}. "
            "Pass at least one point with at least one coordinate, as (n, d)."
        )
    if points.ndim < 2:
        raise ValueError(
            f"points must have shape (n, d), got {points.shape}. For numbers on a line pass "
            "points[:, None], and for a single point pass points[None]."
        )
    atoms, owner = points.shape[:-1], f"points of shape {points.shape}"
    masses = weights
    weights = normalised(masses, atoms, owner, jnp.promote_types(points.dtype, jnp.float32))
    _check_live_are_finite(points, weights, "points")
    if isinstance(given, np.ndarray) and given.dtype != points.dtype and not is_traced(weights):
        _warn_if_blurred(given, np.asarray(points), np.asarray(weights) != 0)
    if times is not None:
        times = time_array(times, "times")
        if times.shape != atoms:
            raise ValueError(f"{owner} need times of shape {atoms}, got {times.shape}.")
        _check_live_are_finite(times[..., None], weights, "times")
        if masses is not None:
            warn_if_the_past_underflows(masses, times, weights.dtype)
    return points, weights, times


def read_npz(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The arrays in an `.npz` file. Pickled objects are refused, as they could run code."""
    with open(os.path.expanduser(path), "rb") as file:
        try:
            arrays = np.lib.npyio.NpzFile(file)  # pyright: ignore[reportArgumentType]
            return {name: np.asarray(x) for name, x in arrays.items()}
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is not an .npz file of plain arrays: {error}") from None


def normalised(
    weights: Any, shape: tuple[int, ...], owner: str, dtype: DTypeLike = float
) -> Float[Array, "*batch n"]:
    """Weights of the given shape that sum to 1, and are uniform if `weights` is `None`."""
    weights = np.ones(shape) if weights is None else real_array(weights, "weights")
    if weights.shape != shape:
        raise ValueError(f"{owner} need weights of shape {shape}, got {weights.shape}.")
    if is_traced(weights):
        return _normalise(jnp.asarray(weights, dtype))
    check_weights(weights)
    weights = np.asarray(weights, np.float64)  # counts may be beyond the range of float32
    top = weights.max(-1, keepdims=True)
    if not top.all():
        which = f" of measure {list(first(top[..., 0] == 0))}" if len(shape) > 1 else ""
        raise ValueError(
            f"All {weights.shape[-1]} weights{which} are zero. Make at least one positive."
        )
    weights = weights / top
    return to_jax(weights / weights.sum(-1, keepdims=True), dtype)


@jax.jit
def _normalise(weights: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    dead = weights == 0
    # Traced weights cannot be refused. A negative one becomes NaN, so that it does not go unseen.
    # The cap keeps 1 / top, which XLA multiplies by, from underflowing.
    top = jnp.where(weights.min(-1) < 0, jnp.nan, jnp.minimum(weights.max(-1), 1e30))[..., None]
    weights = finite_gradient(weights, dead) / jax.lax.stop_gradient(top)
    weights = jax.lax.optimization_barrier(weights)  # or XLA divides once, by top × the sum
    return finite_gradient(weights / weights.sum(-1, keepdims=True), dead)


def _check_live_are_finite(rows: Array, weights: Array, name: str) -> None:
    if is_traced(rows, weights):
        return
    values = np.asarray(rows)
    bad = (np.asarray(weights) != 0) & ~np.isfinite(values).all(-1)
    if bad.any():
        index = first(bad)
        raise ValueError(
            f"{name}{list(index)} is {values[index].squeeze()} in {values.dtype}, and its weight "
            "is not zero. Make it finite, or give that atom weight 0."
        )


def _warn_if_blurred(given: np.ndarray, rounded: np.ndarray, live: np.ndarray) -> None:
    """Far from the origin, rounding to float32 can erase a measure's shape."""
    exact, rounded = given[live].astype(np.float64), rounded[live]
    spread, error = np.ptp(exact, axis=0).max(), np.abs(rounded - exact).max()
    if 1e-12 * np.abs(exact).max() < spread < 20 * error:
        warn(
            f"Rounding to {rounded.dtype} moves the points by up to {error:.2g}, and they span "
            f"only {spread:.2g}. Subtract a common offset, or enable jax_enable_x64.",
            RuntimeWarning,
        )
