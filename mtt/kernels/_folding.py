"""Expresses weights and times for an attention routine that knows neither.

w exp⟨q, k⟩ = exp⟨(q, 1), (k, log w)⟩, so the weights become coordinates of the keys. Times become
positions in one sequence, so that a triangular mask hides the future.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mtt.kernels._types import Averages, Keys, Queries, Times, Values, Weights

# (q, k, v, causal) ↦ softmax(q kᵀ) v, unscaled. If causal, query i sees the keys up to i.
Routine = Callable[[Queries, Keys, Values, bool], Averages]

COLUMNS = 2  # how many coordinates the keys gain

# A dead key's logit. It is finite, as −∞ would make NaN of a block of dead keys, and a power of
# two, so that no change of base rounds it.
_DEAD = -(2.0**120)


def folded(routine: Routine, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
    """Compute weighted attention by `routine`, which gets one batch axis and whole blocks."""
    shape = (*q.shape[:-1], v.shape[-1])
    q, k, v = (array.reshape(-1, *array.shape[-3:]) for array in (q, k, v))
    w = w.reshape(len(q), -1)
    if times is None:
        return _weighted(routine, q, k, v, w, causal=False).reshape(shape)
    query_times, key_times = (array.reshape(len(q), -1) for array in times)
    return _merged(routine, q, k, v, w, query_times, key_times).reshape(shape)


def log_columns(w: Weights, live: Bool[Array, "*batch n"]) -> Float[Array, "*batch n 2"]:
    """Split log w − max log w into two columns: its bfloat16 rounding, and the remainder."""
    log = jnp.where(live, jnp.log(jnp.where(live, w, 1)), _DEAD)
    largest = jax.lax.stop_gradient(log.max(-1, keepdims=True))
    log = jnp.where(live, log - largest, _DEAD)
    # XLA may drop a cast to bfloat16 and back, which would leave nothing for the low column.
    high = jax.lax.reduce_precision(jax.lax.stop_gradient(log), exponent_bits=8, mantissa_bits=7)
    return jnp.stack([high, log - high], axis=-1)


def _merged(
    routine: Routine,
    q: Queries,
    k: Keys,
    v: Values,
    w: Weights,
    query_times: Array,
    key_times: Array,
) -> Averages:
    """Attend causally, with keys and queries sorted by time into one sequence.

    A query's position holds a dead key, and a key's position holds a query that is dropped.
    """
    m = q.shape[1]
    n = k.shape[1]
    # The sort is stable, so a key stays ahead of a query with the same time.
    order = jnp.argsort(jnp.concatenate([key_times, query_times], axis=1), stable=True)
    take = jax.vmap(lambda array, places: array.at[places].get(unique_indices=True))
    q = take(_pad(q, n, 0), order)
    k, v, w = (take(_pad(array, 0, m), order) for array in (k, v, w))
    out = _weighted(routine, q, k, v, w, causal=True)
    query_places = jnp.argsort(order)[:, n:]
    out = take(out, query_places)
    # A query whose time is NaN is sorted last, but sees nothing.
    return jnp.where(jnp.isnan(query_times)[..., None, None], 0, out)


def _weighted(
    routine: Routine, q: Queries, k: Keys, v: Values, w: Weights, causal: bool
) -> Averages:
    """Fold the weights into the keys, and call the routine on arrays that are safe for it."""
    m = q.shape[1]
    q, k, v, w = (_pad(array, 0, _shortfall(array.shape[1])) for array in (q, k, v, w))

    def seen(flags: Bool[Array, "B n H 1"]) -> Array:
        """Tell for each query whether it sees a flagged key."""
        reached = True
        if causal:
            first = jnp.argmax(flags, axis=1, keepdims=True)
            reached = first <= jnp.arange(q.shape[1])[:, None, None]
        return flags.any(1, keepdims=True) & reached

    # The routine gets only finite keys, and a dead one is zero, so no query can lift its logit.
    has_mass = (w > 0) & (w < jnp.inf)
    finite = jnp.isfinite(k).all(-1, keepdims=True) & jnp.isfinite(v).all(-1, keepdims=True)
    live = has_mass[..., None, None] & finite
    columns = log_columns(w, has_mass)[:, :, None]
    columns = jnp.where(live, columns, jnp.array([_DEAD, 0], w.dtype))
    k = jnp.concatenate([jnp.where(live, k, 0), columns], axis=-1)
    v = jnp.where(live, v, 0)

    # A query that sees no mass is zero throughout, which keeps its softmax an ordinary one.
    sees_mass = seen(live)
    ones = jnp.ones_like(q, shape=(*q.shape[:-1], COLUMNS))
    q = jnp.concatenate([q / math.sqrt(q.shape[-1]), ones], axis=-1)
    q = jnp.where(sees_mass, q, 0)

    out = jnp.where(sees_mass, routine(q, k, v, causal), 0)
    spoiled = seen((w != 0)[..., None, None] & ~live)
    return (out + jnp.where(spoiled, jnp.nan, 0))[:, :m]


def _shortfall(length: int) -> int:
    """Return the padding that makes whole blocks, which are larger for a long sequence."""
    block = 128 if length <= 2048 else 512
    return -length % block


def _pad(array: Array, before: int, after: int) -> Array:
    """Add atoms before and after, whose weights and all other entries are zero."""
    padding = [(0, 0)] * array.ndim
    padding[1] = (before, after)
    return jnp.pad(array, padding)
