"""Encodes positions, in ways that keep even large ones such as timestamps distinct."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from mtt._util import (
    AnyArray,
    Numbers,
    check_counts,
    first,
    float_array,
    is_traced,
    real_array,
    to_jax,
)

_TURN = 2.0**32  # a whole turn, in the units in which a uint32 holds an angle


def sinusoids(times: Numbers, width: int) -> Float[Array, "*shape width"]:
    """Return the sinusoidal position encoding of Vaswani et al. With d = width, it is

        p[t, 2i] = sin(t / 10000^(2i/d))        p[t, 2i+1] = cos(t / 10000^(2i/d))

    Args:
        times: The positions t, of any shape. They may be real, and as large as Unix timestamps.
        width: The length of the vector for each position.

    >>> import mtt
    >>> mtt.sequence.sinusoids(0, 4).tolist()
    [0.0, 1.0, 0.0, 1.0]
    """
    check_counts(width=width)
    return waves(real_array(times, "times"), width, exact_angles=True)


def waves(
    times: Real[AnyArray, "*shape"], width: int, exact_angles: bool
) -> Float[Array, "*shape width"]:
    """Compute `sinusoids`, from exact angles or else from plain products of floats."""
    frequencies = 10000.0 ** -(np.arange(0, width, 2) / width)
    dtype = jnp.promote_types(float_array(times, "times").dtype, jnp.float32)
    if exact_angles and dtype == jnp.float32:
        angles = _reduced_angles(times, frequencies)
    else:
        angles = as_floats(times).astype(dtype)[..., None] * jnp.asarray(frequencies, dtype)
    pairs = jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1)
    return pairs.reshape(*times.shape, 2 * angles.shape[-1])[..., :width]


def _reduced_angles(
    times: Real[AnyArray, "*shape"], frequencies: Float[np.ndarray, " k"]
) -> Float[Array, "*shape k"]:
    """Return tω modulo 2π. As one product in float32, it would be off by 100 for a timestamp.

    The whole part of t times the leading bits of ω is a product of two uint32, which overflows
    at each turn and so is exact. What remains is small enough for floats.
    """
    xp = np if isinstance(times, np.ndarray) else jnp  # NumPy's may have more digits than JAX's
    if jnp.issubdtype(times.dtype, jnp.floating):
        times = times.astype(jnp.promote_types(times.dtype, jnp.float32))
        whole = xp.trunc(times)
        fraction = times - whole
        size = xp.fmod(xp.abs(xp.nan_to_num(whole)), _TURN).astype(np.uint32)
        wrapped = xp.where(whole < 0, xp.negative(size), size)
    else:
        whole = times
        fraction = np.zeros(())
        wrapped = times.astype(np.uint32)

    unit = 2 * np.pi / _TURN
    leading = np.round(frequencies / unit)
    units = to_jax(xp.asarray(wrapped))[..., None] * leading.astype(np.uint32)
    signed = jax.lax.bitcast_convert_type(units, jnp.int32)
    small = _outer(whole, frequencies - unit * leading) + _outer(fraction, frequencies)
    return signed.astype(jnp.float32) * np.float32(unit) + small


def _outer(
    times: Real[AnyArray, "*shape"], frequencies: Float[np.ndarray, " k"]
) -> Float[Array, "*shape k"]:
    return to_jax(times, jnp.float32)[..., None] * frequencies.astype(np.float32)


def as_floats(times: AnyArray) -> Array:
    """Cast positions to floats. One that would be rounded is refused, or under jit made NaN."""
    t = float_array(times, "times")
    if jnp.issubdtype(times.dtype, jnp.floating) or times.dtype == bool:
        return t
    if is_traced(times):
        return jnp.where(t.astype(times.dtype) == times, t, jnp.nan)
    rounded = np.asarray(t, np.float64) != np.asarray(times)
    if rounded.any():
        raise ValueError(
            f"The time {np.asarray(times)[first(rounded)]} would be rounded in {t.dtype}. "
            "Subtract the earliest time, round the times yourself, or enable jax_enable_x64."
        )
    return t
