"""Attention with scalar keys as a Taylor series, in plain JAX. native/series.h does the same.

Write a key as k = middle + radius · z, with z in [−1, 1], and a query as q = c + δ / radius, where
c is the centre of its panel and |δ| ≤ 1. Up to a factor that cancels in the softmax,

    exp(q k) = exp(c k) Σᵣ δʳ zʳ / r!

So the queries of a panel share the moments of z under the attention of its centre. Those moments
are themselves attention, with the few centres as its queries.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mtt._jax import anywhere, highest_precision
from mtt.kernels._cuda import cuda_or
from mtt.kernels._softmax import attended
from mtt.kernels._tiled import InTiles, accelerator_tiles, by_platform, portable
from mtt.kernels._types import Attended, Inputs

_TERMS = {"float32": 12, "float64": 20}  # the series' relative error is below e² / terms!
_REACH = 8  # how far from 0 a query may lie, in panels for each one that may be occupied

Line = Float[Array, " atoms"]
Rows = Float[Array, "atoms d_head"]


@highest_precision
def series(inputs: Inputs, most: int, wants_log: bool) -> Attended:
    """Attend by the series, with up to `most` panels a head. A dead key that is NaN is dropped."""
    q, k, v, w = inputs.variables
    head = functools.partial(_head, most=most, wants_log=wants_log)
    heads = jax.vmap(head, in_axes=(1, 1, 1, None), out_axes=1)
    for _ in w.shape[:-1]:
        heads = jax.vmap(heads)
    return heads(q[..., 0], k[..., 0], v, w)


def _head(q: Line, k: Line, v: Rows, w: Line, most: int, wants_log: bool) -> Attended:
    """Attend in one head: by the series if the panels suffice, and otherwise over all pairs."""
    span = _span(*jax.lax.stop_gradient((q, k)))
    panels = _panels(jax.lax.stop_gradient(q), span.radius, most)

    def quadratic() -> Attended:
        one_head = Inputs(q[:, None, None], k[:, None, None], v[:, None], w, None)
        found = by_platform(one_head, wants_log, portable, cuda_or(portable, one_head))
        return jax.tree.map(lambda array: array[:, 0], found)

    def linear() -> Attended:
        return _sum(q, _moments(k, v, w, span, panels, wants_log), span, panels)

    return jax.lax.cond(anywhere(panels.overflow), quadratic, linear)


class _Span(NamedTuple):
    """An interval that holds the finite keys."""

    low: Float[Array, ""]
    high: Float[Array, ""]
    radius: Float[Array, ""]

    @property
    def middle(self) -> Float[Array, ""]:
        return self.low / 2 + self.high / 2


def _span(q: Line, k: Line) -> _Span:
    """Find an interval that holds the finite keys."""
    finite = jnp.isfinite(k)
    low = jnp.where(finite.any(), k.min(where=finite, initial=jnp.inf), 0)
    high = jnp.where(finite, k, low).max()
    # Any larger radius is valid too. This floor keeps 1 / radius in range and adds no panel.
    floor = 0.5 / jnp.abs(q).max(where=jnp.isfinite(q), initial=1)
    return _Span(low, high, jnp.maximum(high / 2 - low / 2, floor))


class _Panels(NamedTuple):
    """The occupied panels, followed by spare ones, and the panel of each query."""

    centres: Float[Array, " panels"]
    occupied: Bool[Array, " panels"]
    of_query: Int[Array, " atoms"]
    overflow: Bool[Array, ""]


def _panels(q: Line, radius: Float[Array, ""], most: int) -> _Panels:
    """Assign each query to a panel, and find the centres of the occupied panels."""
    reach = _REACH * most
    slots = min(most, len(q))
    place = jnp.where(jnp.isfinite(q), jnp.round(q * (radius / 2)), 0)
    cell = jnp.clip(place, -reach, reach).astype(jnp.int32) + reach
    # A running count of the occupied cells numbers them, without a sort.
    occupied = jnp.zeros(2 * reach + 1, jnp.int32).at[cell].set(1)
    rank = jnp.cumsum(occupied)
    of_query = rank[cell] - 1
    centres = jnp.zeros(slots, q.dtype).at[of_query].set(place, mode="drop") * (2 / radius)
    overflow = (rank[-1] > slots) | (jnp.abs(place).max() > reach)
    return _Panels(centres, jnp.arange(slots) < rank[-1], of_query, overflow)


def _powers(x: Line) -> Float[Array, "atoms terms"]:
    """Compute 1, x, x², … by repeated squaring."""
    r = np.arange(_TERMS[x.dtype.name])
    bits = range(len(r).bit_length())
    factors = [jnp.where((r >> bit) & 1, x[:, None] ** 2**bit, 1) for bit in bits]
    return functools.reduce(jnp.multiply, factors)


class _Moments(NamedTuple):
    """For each centre c, the attention averages of (v, 1) zʳ / r!, and any log Σ w exp(c k)."""

    averages: Float[Array, "panels d_head+1 terms"]
    log_sum: Float[Array, " panels"] | None


def _moments(k: Line, v: Rows, w: Line, span: _Span, panels: _Panels, wants_log: bool) -> _Moments:
    """Compute the moments of each panel, by attention with the centres as queries."""
    absent = (w == 0) & jnp.isnan(k)
    k = jnp.where(absent, span.low, k)
    v = jnp.where(absent[:, None], 0, v)
    powers = _powers((k - span.middle) / span.radius)
    v_and_one = jnp.pad(v, ((0, 0), (0, 1)), constant_values=1)
    features = v_and_one[..., None] * powers[:, None]
    # A centre meets the keys as measured from the end that it favours. The logits that matter are
    # then small, and so are their rounding errors.
    ends = jnp.stack([span.high, span.low])
    keys = k[:, None] - ends
    centres = jnp.stack([jnp.maximum(panels.centres, 0), jnp.minimum(panels.centres, 0)], -1)
    # A spare panel is earlier than every key, so a CPU and the CUDA kernel skip it.
    times = panels.occupied.astype(jnp.int32), jnp.ones(len(k), jnp.int32)
    queries = math.sqrt(2) * centres[:, None]  # the kernel divides by √k, with k = 2
    inputs = Inputs(queries, keys[:, None], features.reshape(len(k), 1, -1), w, times)
    on_cpu = InTiles(128, 1024, skips=True).attend
    elsewhere = cuda_or(accelerator_tiles().attend, inputs)
    averages, log_sum = by_platform(inputs, wants_log, on_cpu, elsewhere)
    factorials = np.array([math.factorial(r) for r in range(powers.shape[1])], k.dtype)
    if log_sum is not None:
        log_sum = log_sum.ravel() + (centres * ends).sum(-1)
    return _Moments(averages.reshape(-1, *features.shape[1:]) / factorials, log_sum)


def _sum(q: Line, moments: _Moments, span: _Span, panels: _Panels) -> Attended:
    """Sum each query's series, for the numerator and the denominator."""
    offset = q - panels.centres[panels.of_query]
    powers = _powers(offset * span.radius)
    sums = jnp.einsum("mdr,mr->md", moments.averages[panels.of_query], powers)
    numerator, mass = sums[:, :-1], sums[:, -1:]
    shift = offset * span.middle  # the log of the factor that cancels in the softmax
    if moments.log_sum is not None:
        shift += moments.log_sum[panels.of_query]
    return attended(numerator, mass, shift[:, None], moments.log_sum is not None)
