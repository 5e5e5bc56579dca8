"""The entropic transport map."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.kernels._softmax import softmax
from mtt.measure import Measure, tamed
from mtt.transport._costs import cost
from mtt.transport._sinkhorn import entropic
from mtt.transport._warning import warn_unless

_MISPLACED = 1e-5
_MAX_ITERATIONS = 30_000


@jax.jit
def entropic_map(
    mu: Measure, nu: Measure, epsilon: float, x: Float[Array, "m d"]
) -> Float[Array, "m d"]:
    """Σⱼ yⱼ softmaxⱼ((gⱼ − |x − yⱼ|²)/ε + log bⱼ), for ν = Σⱼ bⱼ δ(yⱼ) and its potential g."""
    mu, nu = tamed(mu), tamed(nu)
    costs = cost(mu.points[:, None], nu.points)
    a, b = ((w / w.sum()).astype(costs.dtype) for w in (mu.weights, nu.weights))
    problem = jax.lax.stop_gradient((costs, a, b, jnp.asarray(epsilon, costs.dtype)))
    solution = entropic(*problem, _MISPLACED, _MAX_ITERATIONS)
    warn_unless(
        solution.converged | ~jnp.isfinite(solution.g).all(),
        f"The entropic map did not converge in {_MAX_ITERATIONS} iterations. Raise epsilon.",
    )

    def unmet(g: Array) -> Array:
        return a @ softmax((g - costs) / epsilon, b) - b

    # g is a root of `unmet`, which gives its derivative. A constant in g is free, hence pinv.
    g = jax.lax.custom_root(
        unmet,
        solution.g,
        solve=lambda _, g: g,
        tangent_solve=lambda linear, y: jnp.linalg.pinv(jax.jacobian(linear)(y)) @ y,
    )
    return softmax((g - cost(x[:, None], nu.points)) / epsilon, b) @ nu.points
