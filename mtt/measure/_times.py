"""Converts times so that rounding neither shows a query its future nor hides its past."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from mtt._util import Numbers, is_traced, real_array, to_jax, warn


def time_array(value: object, name: str) -> Array:
    """Convert times to a JAX array. Whole numbers stay exact, and no two times may merge."""
    array = real_array(value, name)
    if not isinstance(array, np.ndarray):
        return array
    if _needs_integers(array):
        array = array.astype(np.int32)
    check_rounding(array, name)
    return to_jax(array)


def _needs_integers(times: np.ndarray) -> bool:
    """Tell whether these floats, such as timestamps, fit an int32 and JAX would round them."""
    if times.dtype.kind != "f" or not (np.abs(times.astype(np.float64)) < 2.0**31).all():
        return False
    rounded = times.astype(jax.dtypes.canonicalize_dtype(times.dtype))
    return bool((np.floor(times) == times).all() and (rounded != times).any())


def check_rounding(array: np.ndarray, name: str) -> None:
    """Refuse times that JAX's type for them would merge, and warn if it moves them far."""
    distinct = np.unique(array)
    with np.errstate(over="ignore"):
        rounded = distinct.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    wrapped = array.dtype.kind in "iu" and (rounded != distinct).any()
    merged = (rounded[1:] == rounded[:-1]).any()
    if wrapped or merged:
        raise ValueError(
            f"{name} from {distinct[0]} to {distinct[-1]} cannot be told apart in {rounded.dtype}. "
            "Subtract the earliest time, or enable jax_enable_x64."
        )
    # Other arrays will be compared with this one. Beyond int64, a time can only stand for "never".
    exact = distinct.astype(np.float64)
    bounded = np.abs(exact) < 2.0**63
    moved = np.abs(rounded[bounded].astype(np.float64) - exact[bounded]).max(initial=0)
    if moved >= 1:
        warn(
            f"Rounding to {rounded.dtype} moves {name} by up to {moved:.3g}, so a query may see "
            "atoms that are a little later. Pass whole numbers, subtract the earliest time, or "
            "enable jax_enable_x64.",
            RuntimeWarning,
        )


def comparable(query_times: Array, key_times: Array) -> tuple[Array, Array]:
    """Cast both kinds of time to one dtype, in which no key looks earlier than it is."""
    kinds = {query_times.dtype.kind, key_times.dtype.kind}
    if kinds == {"u"}:
        least = jnp.uint32
    elif kinds <= {"i", "u"}:
        least = jnp.int32
    else:
        least = jnp.float32
    common = jnp.result_type(query_times, key_times, least)
    return _rounded(query_times, common, up=False), _rounded(key_times, common, up=True)


def _rounded(times: Array, dtype: np.dtype, up: bool) -> Array:
    """Cast times, rounding up or down. Rounding to nearest could show a query its future."""
    cast = times.astype(dtype)
    if times.dtype.kind not in "iu" or times.dtype == dtype:
        return cast
    if dtype.kind != "f":  # a large unsigned time would wrap
        return jnp.where((cast < 0) & (times > 0), jnp.iinfo(dtype).max, cast)
    back = cast.astype(times.dtype)
    overflows = cast >= float(jnp.iinfo(times.dtype).max + 1)
    if up:
        too_early = (back < times) & ~overflows
        return jnp.where(too_early, jnp.nextafter(cast, jnp.inf), cast)
    too_late = (back > times) | overflows
    return jnp.where(too_late, jnp.nextafter(cast, -jnp.inf), cast)


def warn_if_the_past_underflows(weights: Numbers, times: Array, dtype: DTypeLike) -> None:
    """Warn if the earliest weights round to zero, since a causal query may see only those."""
    if is_traced(weights, times):
        return
    w = np.asarray(weights, np.float64)
    t = np.asarray(times, np.float64)
    floats = jnp.finfo(dtype)
    total = w.sum(-1, keepdims=True)
    lost = (w > 0) & (w < float(floats.tiny) * total)
    ample = w >= float(floats.tiny / floats.eps) * total
    first_ample = np.where(ample, t, np.inf).min(-1, keepdims=True)
    if (lost & (t < first_ample)).any():
        warn(
            f"The earliest weights are too small beside the rest for {floats.dtype}, so a causal "
            "query will not see them. Narrow the weights' range, or enable jax_enable_x64.",
            RuntimeWarning,
        )
