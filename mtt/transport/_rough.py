"""A quick transport plan between minibatches, for flow matching.

`optimal_transport` iterates until it can certify its accuracy, which between small samples takes
longer than a step of training. Here Sinkhorn runs a fixed number of iterations, so the cost is only
near the least. The marginals are then made exact, which is all that flow matching needs.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._jax import highest_precision
from mtt.measure import Measure, frame, positive
from mtt.transport._costs import Columns, Rows, Scalar

Plan = Float[Array, "n m"]

# The schedule of ε, for measures that are scaled to a total variance of 1.
_EPSILONS = 1.0, 0.3, 0.1, 0.04, 0.02
_ITERATIONS = 25  # at each ε
_STEEPEST = 35.0  # in units of ε. With no entry of the kernel below e⁻³⁵, no scaling overflows.


@highest_precision
def rough_plan(mu: Measure, nu: Measure) -> Plan:
    """Return a plan for the cost |x − y|², with no gradient. The measures must be `sanitised`."""
    mu, nu = jax.lax.stop_gradient((mu, nu))
    # No shift or scaling of either measure changes the optimal plan.
    x = frame(mu)(mu.points)
    y = frame(nu)(nu.points)
    cost = -2 * x @ y.T / mu.dim
    a, b = mu.weights.astype(cost.dtype), nu.weights.astype(cost.dtype)

    def stage(g: Columns, epsilon: Scalar) -> tuple[Columns, None]:
        scaling = _scaling(_gibbs_kernel((cost - g) / epsilon, b), a, b)
        return g + epsilon * jnp.log(scaling), None

    g, _ = jax.lax.scan(stage, jnp.zeros_like(b), jnp.array(_EPSILONS, cost.dtype))
    plan = _gibbs_kernel((cost - g) / _EPSILONS[-1], b) * b
    return _with_marginals(plan * (a / plan.sum(1))[:, None], a, b)


def _gibbs_kernel(cost: Plan, b: Columns) -> Plan:
    """Return exp(−cost), with each row scaled so that its largest live entry is 1."""
    cost -= jnp.where(b > 0, cost, jnp.inf).min(1, keepdims=True)
    return jnp.exp(-cost.clip(0, _STEEPEST))


def _scaling(kernel: Plan, a: Rows, b: Columns) -> Columns:
    """Run Sinkhorn's iteration for the v with which the plan is uᵢ Kᵢⱼ vⱼ bⱼ."""

    def iterate(_: int, v: Columns) -> Columns:
        u = a / (kernel @ (v * b))
        v = 1 / (u @ kernel)
        return v / (v * b).max()

    return jax.lax.fori_loop(0, _ITERATIONS, iterate, jnp.ones_like(b))


def _with_marginals(plan: Plan, a: Rows, b: Columns) -> Plan:
    """Round a plan whose rows sum to a, so that its columns also sum to b.

    Each column is cut down to b, and the mass that is left is paired independently, as in
    Altschuler, Weed and Rigollet (2017).
    """
    plan *= jnp.minimum(b / positive(plan.sum(0)), 1)
    unsent = (a - plan.sum(1)).clip(0)
    unmet = (b - plan.sum(0)).clip(0)
    return plan + jnp.outer(unsent, unmet / positive(unmet.sum()))
