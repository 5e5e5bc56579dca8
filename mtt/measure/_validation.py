"""Turns what a user passes as points, weights and times into the arrays of a measure."""

import os
import zipfile
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mtt._util import (
    Numbers,
    check_weights,
    first,
    float_array,
    is_traced,
    real_array,
    to_jax,
    warn,
)
from mtt.measure._dead import finite_gradient
from mtt.measure._times import time_array, warn_if_the_past_underflows


def checked(
    points: Numbers, weights: Numbers | None, times: Numbers | None
) -> tuple[Array, Array, Array | None]:
    """Return the points as floats, weights that sum to 1, and the times, or raise `ValueError`."""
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
    atoms = points.shape[:-1]
    owner = f"points of shape {points.shape}"
    shares = normalised(weights, atoms, owner, jnp.promote_types(points.dtype, jnp.float32))
    _check_live_are_finite(points, shares, "points")
    if isinstance(given, np.ndarray) and given.dtype != points.dtype and not is_traced(shares):
        _warn_if_blurred(given, np.asarray(points), np.asarray(shares) != 0)
    if times is None:
        return points, shares, None

    times = time_array(times, "times")
    if times.shape != atoms:
        raise ValueError(f"{owner} need times of shape {atoms}, got {times.shape}.")
    _check_live_are_finite(times, shares, "times")
    if weights is not None:
        warn_if_the_past_underflows(weights, times, shares.dtype)
    return points, shares, times


def read_npz(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Read the arrays in an `.npz` file. Pickled objects are refused, as they could run code."""
    with open(os.path.expanduser(path), "rb") as file:
        try:
            arrays = np.lib.npyio.NpzFile(file)  # pyright: ignore[reportArgumentType]
            return {name: np.asarray(x) for name, x in arrays.items()}
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is not an .npz file of plain arrays: {error}") from None


def normalised(
    weights: Numbers | None, shape: tuple[int, ...], owner: str, dtype: DTypeLike = float
) -> Float[Array, "*batch n"]:
    """Check weights of this shape, and scale them to sum to 1. `None` gives equal weights."""
    weights = np.ones(shape) if weights is None else real_array(weights, "weights")
    if weights.shape != shape:
        raise ValueError(f"{owner} need weights of shape {shape}, got {weights.shape}.")
    if is_traced(weights):
        return _normalise(jnp.asarray(weights, dtype))
    check_weights(weights)
    masses = np.asarray(weights, np.float64)  # counts may be beyond the range of float32
    top = masses.max(-1, keepdims=True)
    if not top.all():
        which = ""
        if len(shape) > 1:
            which = f" of measure {list(first(top[..., 0] == 0))}"
        raise ValueError(
            f"All {weights.shape[-1]} weights{which} are zero. Make at least one positive."
        )
    masses = masses / top
    return to_jax(masses / masses.sum(-1, keepdims=True), dtype)


@jax.jit
def _normalise(weights: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    """Scale traced weights to sum to 1, without overflow and with finite gradients."""
    dead = weights == 0
    # Traced weights cannot be refused. A negative one becomes NaN, so that it does not go unseen.
    any_negative = weights.min(-1) < 0
    # The cap keeps 1 / top, which XLA multiplies by, from underflowing.
    top = jnp.minimum(weights.max(-1), 1e30)
    top = jnp.where(any_negative, jnp.nan, top)[..., None]
    weights = finite_gradient(weights, dead) / jax.lax.stop_gradient(top)
    weights = jax.lax.optimization_barrier(weights)  # or XLA divides once, by top × the sum
    return finite_gradient(weights / weights.sum(-1, keepdims=True), dead)


def _check_live_are_finite(rows: Array, weights: Array, name: str) -> None:
    """Refuse a live atom whose point or time is NaN or infinite."""
    if is_traced(rows, weights):
        return
    values = np.asarray(rows)
    finite = np.isfinite(values).reshape(*weights.shape, -1).all(-1)
    bad = (np.asarray(weights) != 0) & ~finite
    if bad.any():
        index = first(bad)
        raise ValueError(
            f"{name}{list(index)} is {values[index].squeeze()} in {values.dtype}, and its weight "
            "is not zero. Make it finite, or give that atom weight 0."
        )


def _warn_if_blurred(given: np.ndarray, rounded: np.ndarray, live: np.ndarray) -> None:
    """Warn if rounding to float32 has erased the spread of a column that is far from the origin."""
    exact = np.where(live[..., None], given, np.nan).astype(np.float64)
    errors = np.nanmax(np.abs(rounded - exact), -2)
    sizes = np.nanmax(np.abs(exact), -2)
    spreads = np.nanmax(exact, -2) - np.nanmin(exact, -2)
    if errors.max() >= 1:  # as for timestamps, among which one code must not hide the loss
        last = live.sum(-1)[..., None, None] - 1
        ranks = np.concatenate([last // 10, last - last // 10], -2)  # of the outer deciles
        low, high = np.moveaxis(np.take_along_axis(np.sort(exact, -2), ranks, -2), -2, 0)
        is_far = np.minimum(np.abs(low), np.abs(high)) > sizes / 2
        hidden = is_far & (high > low) & (spreads >= 20 * errors)
        spreads = np.where(hidden, high - low, spreads)
    blurred = (1e-12 * sizes < spreads) & (spreads < 20 * errors)
    if blurred.any():
        index = first(blurred)
        *measure, column = index
        which = f" of measure {measure}" if measure else ""
        warn(
            f"Rounding to {rounded.dtype} moves the points by up to {errors[index]:.2g} in column "
            f"{column}{which}, where they span only {spreads[index]:.2g}. Subtract a common "
            "offset, or enable jax_enable_x64.",
            RuntimeWarning,
        )
