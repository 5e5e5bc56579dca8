"""The steps of a weighted softmax, shared by the kernels that are written in JAX."""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mtt.kernels._distances import squared_distances
from mtt.kernels._types import Attended, Inputs, Keys, Queries, Times, Values, Weights, log_of
from mtt.measure import saturation

Tree = TypeVar("Tree")
Logits = Float[Array, "*batch H m n"]
PerQuery = Float[Array, "*batch H m 1"]

_LARGE = 1e15  # the product of two such numbers is still a float32
_SMALL = 2.0**-60  # below this, a weight's derivative would underflow along with its attention


def ordinary(k: Keys, v: Values) -> Bool[Array, "*batch n H"]:
    """Mark each key that, like its value, is small enough for a zero weight to hide it."""
    return (jnp.abs(k) <= _LARGE).all(-1) & (jnp.abs(v) <= _LARGE).all(-1)


def clean(k: Keys, v: Values, w: Weights, times: Times) -> tuple[Keys, Values]:
    """Zero the keys and values that a zero weight or a mask cannot hide, as 0 × NaN is NaN."""
    keep = (ordinary(k, v) | (w != 0)[..., None])[..., None]
    k = jnp.where(keep, k, 0)
    v = jnp.where(keep, v, 0)
    if times is None:
        return k, v
    # A bad value moves into its key, so that it spoils just the queries that see it.
    finite = jnp.isfinite(v).all(-1, keepdims=True)
    return jnp.where(finite, k, jnp.nan), jnp.where(finite, v, 0)


def logits(q: Queries, k: Keys, times: Times, space: int = 0) -> Logits:
    """Compute ⟨q, k⟩/√k − |x − y|², with −∞ where the key is later than the query.

    The places x and y are the first `space` coordinates, and the product is over the others.
    """
    x, q = q[..., :space], q[..., space:]
    y, k = k[..., :space], k[..., space:]
    s = jnp.einsum("...mhk,...nhk->...hmn", q / math.sqrt(q.shape[-1]), k)
    if space:
        s -= squared_distances(x, y)
    if times is None:
        return s
    query_times, key_times = times
    visible = key_times[..., None, None, :] <= query_times[..., None, :, None]
    return jnp.where(visible, s, -jnp.inf)


def peak(s: Float[Array, "... n"], w: Float[Array, "... n"]) -> Float[Array, "... 1"]:
    """Find the largest s + log w. It cancels in the softmax, so it has no gradient."""
    s, w = jax.lax.stop_gradient((s, w))
    return (s + jnp.log(w)).max(-1, keepdims=True)


def tilt(s: Float[Array, "... n"], w: Float[Array, "... n"], shift: Array) -> Float[Array, "... n"]:
    """Compute w exp(s − shift) without overflow, where the shift is the peak."""
    # Through log w, the derivative at w = 0 would be NaN. So w stays a factor, and only a constant
    # of about its size joins the exponent. Just dead keys can reach the cap.
    size = weight_size(w)
    exponent = s + jnp.log(size) - shift_of(shift)
    cap = math.log(saturation(exponent.dtype))
    return (w / size) * jnp.exp(jnp.minimum(exponent, cap))


def weight_size(w: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return a positive constant of about the size of each weight."""
    return jax.lax.stop_gradient(jnp.where(w == 0, 1, jnp.maximum(w, _SMALL)))


def shift_of(peak: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return what to subtract from the logits: the peak, or 0 for a query that sees no mass."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def softmax(s: Float[Array, "... n"], w: Float[Array, " n"]) -> Float[Array, "... n"]:
    """Compute the weighted softmax, which is w exp(s) scaled to sum to 1."""
    p = tilt(s, w, peak(s, w))
    return p / p.sum(-1, keepdims=True)


def integrals(s: Logits, v: Values, w: Weights, shift: PerQuery) -> tuple[Array, PerQuery]:
    """Compute the numerator Σ w exp(s − shift) v and the denominator Σ w exp(s − shift)."""
    p = tilt(s, w[..., None, None, :], shift)
    return jnp.einsum("...hmn,...nhd->...hmd", p, v), p.sum(-1, keepdims=True)


def quotient(
    numerator: Float[Array, "... d"], mass: Float[Array, "... 1"]
) -> Float[Array, "... d"]:
    """Divide the numerator by the mass. A query that sees no mass gets zero."""
    empty = mass == 0
    return jnp.where(empty, 0, numerator / jnp.where(empty, 1, mass))


def attended(numerator: Array, mass: Array, shift: Array, wants_log: bool) -> Attended:
    """Finish a pass, from the numerator, the mass and the shift that both were computed with."""
    log_sum = shift + log_of(mass) if wants_log else None
    return Attended(quotient(numerator, mass), log_sum)


def dense(inputs: Inputs, wants_log: bool, space: int = 0) -> Attended:
    """Attend with all m × n logits at once."""
    q, k, v, w, times = inputs
    k, v = clean(k, v, w, times)
    s = logits(q, k, times, space)
    shift = peak(s, w[..., None, None, :])
    numerator, mass = integrals(s, v, w, shift)
    return swap_heads(attended(numerator, mass, shift, wants_log))


def swap_heads(arrays: Tree) -> Tree:
    """Swap between the order of axes in the logits, (H, m), and that in the output, (m, H)."""
    return jax.tree.map(lambda array: array.swapaxes(-3, -2), arrays)
