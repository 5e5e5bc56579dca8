"""Transport on a line, where the optimal plan matches the quantiles of the two measures.

F and G are the cumulative distribution functions of μ and ν.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mtt._jax import highest_precision
from mtt.measure import coarse_part
from mtt.transport._costs import power, relative_power

Line = Float[Array, " n"]
# Places on a line, each the sum of its parts. Two parts hold twice the digits of one float.
Places = Float[Array, "n parts"]

_ROUNDING = 4  # times the dtype's eps: how much two equal masses can differ once they are rounded


def sorted_atoms(x: Places, weights: Line) -> tuple[Places, Places, Line]:
    """Sort atoms. Return their places, those places clipped to the live range, and the weights."""
    order = jnp.lexsort(jax.lax.stop_gradient(x).T[::-1])
    x, weights = x[order], weights[order]
    live = weights != 0
    index = jnp.arange(len(x))
    inner = jnp.clip(index, live.argmax(), len(x) - 1 - live[::-1].argmax())
    clipped = jnp.where((inner == index)[:, None], x, jax.lax.stop_gradient(x)[inner])
    return x, clipped, weights


def cumulative(weights: Line) -> Line:
    """Return the cumulative sums of weights. They are flat at dead atoms, and end at exactly 1."""
    constant = jax.lax.stop_gradient(weights)
    coarse = coarse_part(constant)
    sums = jnp.cumsum(coarse) + jnp.cumsum(constant - coarse)
    # cumsum rounds each entry in its own way, which would hand dead atoms slivers of mass.
    cdf = jax.lax.cummax(jnp.where(weights != 0, sums, 0))
    cdf = jnp.where(cdf == cdf[-1], 1, cdf / cdf[-1])
    return cdf + jnp.cumsum(weights - constant)


def _snapped(levels: Line, onto: Float[Array, " m"]) -> Line:
    """Snap levels onto others that differ only by rounding, which the p-th root would magnify."""
    fixed, onto = jax.lax.stop_gradient((levels, onto))
    above = jnp.searchsorted(onto, fixed)
    upper = onto[above]
    lower = onto[jnp.maximum(above - 1, 0)]
    nearest = jnp.where(upper - fixed <= fixed - lower, upper, lower)
    close = jnp.abs(nearest - fixed) <= _ROUNDING * jnp.finfo(fixed.dtype).eps * fixed
    return jnp.where(close, nearest, fixed) + (levels - fixed)


def net_masses(a: Line, b: Line) -> Line:
    """Return the cumulative sums of a − b, with 0 where they are within the weights' rounding."""

    def from_the_start(a: Line, b: Line) -> tuple[Line, Line]:
        coarse = coarse_part(a - b)
        net = jnp.cumsum(coarse) + jnp.cumsum(a - b - coarse)
        mass = jnp.cumsum(a + b) / 2
        return jnp.where(jnp.abs(net) <= _ROUNDING * jnp.finfo(a.dtype).eps * mass, 0, net), mass

    # Count from the lighter side, whose rounding is the smaller.
    below, mass_below = from_the_start(a, b)
    above, _ = from_the_start(a[::-1], b[::-1])
    return jnp.where(mass_below <= 0.5, below, -jnp.append(above[::-1][1:], 0))


def _steps(a: Line, b: Float[Array, " m"]) -> tuple[Int[Array, " n+m-2"], Float[Array, " n+m-1"]]:
    """Merge the inner levels of F and G. Return their order, and the lengths between them."""

    def levels(direction: int) -> Float[Array, " n+m-2"]:
        F = cumulative(a[::direction])
        G = cumulative(b[::direction])
        return jnp.concatenate([F[:-1][::direction], _snapped(G, F)[:-1][::direction]])

    # Floats near 1 cannot hold a light tail. So a level t past ½ is held as t − 1.
    below = levels(1)
    above = levels(-1)
    late = below > 0.5
    signed = jnp.where(late, -above, below)
    order = jnp.lexsort((signed, late))
    zero = jnp.zeros(1, signed.dtype)
    crossing = jnp.arange(len(order) + 1) == (~late).sum()
    lengths = jnp.diff(jnp.concatenate([zero, signed[order], zero])) + crossing
    return order, lengths


def line_distance(
    x: Places, a: Line, y: Float[Array, "m parts"], b: Float[Array, " m"], p: float
) -> Float[Array, ""]:
    """Return W_p, from W_p^p = ∫ |F⁻¹(t) − G⁻¹(t)|^p dt, as a sum over the steps of F⁻¹ and G⁻¹."""
    x, x_clipped, a = sorted_atoms(x, a)
    y, y_clipped, b = sorted_atoms(y, b)
    order, lengths = _steps(a, b)
    # On step k, F⁻¹ is at x[i[k]] and G⁻¹ at y[j[k]].
    x_advances = order < len(x) - 1
    i = jnp.cumsum(jnp.concatenate([jnp.array([False]), x_advances]))
    j = jnp.arange(len(i)) - i

    # On live atoms all three gaps are equal. A dead atom at an end is paired with a live one, and
    # never with another dead one, so that the gradient in its weight is the one-sided derivative.
    gaps = jnp.stack([x[i] - y_clipped[j], x_clipped[i] - y[j], x_clipped[i] - y_clipped[j]])
    costs, top = relative_power(jnp.abs(gaps.sum(-1)), p, lengths != 0)
    return top * power(lengths @ (costs[0] + costs[1] - costs[2]), 1 / p)


@jax.custom_jvp
def projected(x: Float[Array, "n d"], line: Float[Array, " d"]) -> Float[Array, "n 2"]:
    """Return ⟨x, line⟩ as a sum of two floats, so that a huge coordinate does not hide the rest."""

    def add(k: int, parts: tuple[Line, Line]) -> tuple[Line, Line]:
        high, error = _sum_and_error(parts[0], x.T[k] * line[k])
        return high, parts[1] + error

    zeros = jnp.zeros_like(x[:, 0] * line[0])
    parts = jax.lax.fori_loop(0, len(line), add, (zeros, zeros), unroll=8)
    return jnp.stack(_sum_and_error(*parts), 1)


@projected.defjvp
@highest_precision
def _projected_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    x, line = primals
    dx, dline = tangents
    change = dx @ line + x @ dline
    return projected(x, line), jnp.stack([change, jnp.zeros_like(change)], 1)


def _sum_and_error(u: Line, v: Line) -> tuple[Line, Line]:
    """Return the rounded u + v and its exact rounding error, by Knuth's two-sum."""
    total = u + v
    v_taken = total - u
    return total, (u - (total - v_taken)) + (v - v_taken)
