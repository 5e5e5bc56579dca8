"""The Wasserstein distance on a torus or on the sphere, from a coupling for the geodesic cost."""

import jax
import jax.numpy as jnp

from mtt._jax import highest_precision, with_derivative_of
from mtt._util import is_traced
from mtt.measure import Geometry, Measure
from mtt.transport._costs import Flag, Scalar, power
from mtt.transport._geodesic import GeodesicCost
from mtt.transport._optimal_transport import optimal_transport


@highest_precision
def geodesic_distance(
    geometry: Geometry, mu: Measure, nu: Measure, p: float, exact: bool | None, max_iterations: int
) -> tuple[Scalar, Flag]:
    """Return W_p between two measures of places, and whether its solver converged."""
    unit = max(period or 0 for period in geometry.periods(mu.dim)) or 1  # keeps powers in range
    cost = GeodesicCost(geometry, p, unit)
    is_constant = not is_traced(mu, nu)
    fixed = (mu, nu) if is_constant else jax.lax.stop_gradient((mu, nu))
    coupling, converged = optimal_transport(
        *fixed, cost=cost, exact=exact, max_iterations=max_iterations, return_converged=True
    )
    if is_constant:
        value = unit * coupling.cost ** (1 / p)
        return value if exact else jnp.asarray(value), converged  # pyright: ignore[reportReturnType]

    # By the envelope theorem, the plan and the potentials stay fixed in the derivative.
    costs = jax.vmap(jax.vmap(cost, (None, 0)), (0, None))(mu.points, nu.points)
    f, g = coupling.potentials
    by_weights = mu.with_points(f[:, None]).mean()[0] + nu.with_points(g[:, None]).mean()[0]
    total = with_derivative_of(
        jnp.asarray(coupling.cost), (coupling.plan * costs).sum() + by_weights
    )
    return unit * power(total, 1 / p), converged
