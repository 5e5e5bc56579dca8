"""The sliced Wasserstein distance."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._jax import highest_precision
from mtt._util import as_key, check_counts
from mtt.measure import Geometry, Measure, Period
from mtt.transport._costs import Scalar, jit_solver, power, relative_power
from mtt.transport._geodesic import flat_places_in
from mtt.transport._line import line_distance, projected
from mtt.transport._pair import Pair, check_order


def sliced_wasserstein(
    mu: Measure,
    nu: Measure,
    p: float = 2,
    *,
    directions: int = 128,
    key: PRNGKeyArray | int | None = None,
    space: int | None = None,
    period: Period = None,
    sphere: bool = False,
) -> Scalar:
    """Compute the sliced Wasserstein distance, from projections onto random lines.

        SW_p(μ, ν) = (mean over directions θ of W_p(⟨θ, ·⟩♯μ, ⟨θ, ·⟩♯ν)^p)^(1/p)

    Each direction takes one sort, so use it when the measures are too large for `wasserstein`. It
    is never larger than W_p, and can be differentiated in the points and the weights. See Bonneel,
    Rabin, Peyré and Pfister, "Sliced and Radon Wasserstein Barycenters of Measures" (2015).

    On a torus or on the sphere, the lines lie in the flat space of `Geometry.embedded`.

    Args:
        mu: A measure.
        nu: A measure on the same space.
        p: The order, at least 1.
        directions: The number of lines.
        key: A key or an integer seed, which draws the lines. The default is 0.
        space: How many leading coordinates are a point's place. Any others are ignored.
        period: The period of the places, if they lie on a torus. See `mtt.Geometry`.
        sphere: Whether the places are directions, on the unit sphere.

    Returns:
        The distance, in the units of the points.

    >>> import mtt
    >>> print(f"{mtt.sliced_wasserstein(mtt.Measure([[1]]), mtt.Measure([[3]])):.4f}")
    2.0000
    """
    mu, nu = flat_places_in(Geometry(space, period, sphere), mu, nu)
    check_order(p)
    check_counts(directions=directions)
    key = as_key(0 if key is None else key, "key")
    lines = jax.random.normal(key, (directions, mu.dim))
    return _sliced(mu, nu, lines, float(p))


@jit_solver
@highest_precision
def _sliced(mu: Measure, nu: Measure, lines: Float[Array, "directions d"], p: float) -> Scalar:
    x, a, y, b, unit, _ = Pair.of(mu, nu).in_safe_units()
    lines = (lines / jnp.linalg.norm(lines, axis=-1, keepdims=True)).astype(x.dtype)

    def along(line: Float[Array, " d"]) -> Scalar:
        places = projected(jnp.r_[x, y], line)  # together, so that equal points round alike
        return line_distance(places[: len(x)], a, places[len(x) :], b, p)

    distances = jax.vmap(along)(lines)
    costs, top = relative_power(distances, p, jnp.array(True))
    return unit * top * power(costs.mean(), 1 / p)
