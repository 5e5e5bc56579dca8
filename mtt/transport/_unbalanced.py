"""Unbalanced transport, in which mass may be created and destroyed at a price."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mtt._jax import highest_precision
from mtt._util import describe, is_traced, real_array
from mtt.kernels import softmax
from mtt.measure import Measure, positive, unchecked
from mtt.transport._convergence import warn_or_nan
from mtt.transport._costs import Columns, CostFunction, Flag, Rows, Scalar, squared_distance
from mtt.transport._coupling import Coupling, Potentials
from mtt.transport._ground_cost import SquaredEuclidean, ground_cost, on_live_points
from mtt.transport._sinkhorn._coupling import EntropicCoupling

Penalties = tuple[float, float]  # ρ for μ and for ν, where infinity keeps a marginal exact
Costs = Float[Array, "n m"]

_MOST_PAIRS = 2**26
_TOLERANCE = 1e-4  # of the mass
_BLUR = 0.02  # the default ε, as a share of the penalty or of the costs' spread
_ROUGH_EPSILON, _ROUGH_TOLERANCE, _ROUGH_ITERATIONS = 0.05, 1e-2, 300


@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class UnbalancedCoupling(Coupling):
    """A plan that is `_mass` times the balanced one between its own two marginals."""

    _balanced: EntropicCoupling
    _mass: Scalar
    _potentials: Potentials

    @property
    def plan(self) -> Float[Array, "n m"]:
        return self._mass * self._balanced.plan

    @property
    def potentials(self) -> Potentials:
        return self._potentials

    @property
    def cost(self) -> Scalar:
        return self._mass * self._balanced.cost

    @property
    def epsilon(self) -> Scalar:
        return self._balanced.epsilon

    def map(self, x: ArrayLike) -> Float[Array, "*k d"]:
        return self._balanced.map(x)

    def warn_or_nan(self, converged: Flag, message: str) -> "UnbalancedCoupling":
        """Warn if the solver did not converge, or where nothing can warn, make every part NaN."""
        mark = warn_or_nan(jnp.ones_like(self._mass), converged, message)
        return jax.tree.map(lambda array: mark * array, self)

    @property
    def _sizes(self) -> tuple[int, int]:
        return self._balanced._sizes


def penalties_of(unbalanced: float | Sequence[float]) -> Penalties:
    """Check the argument, which is one penalty for both measures, or one for each."""
    pair = unbalanced if isinstance(unbalanced, Sequence) else (unbalanced, unbalanced)
    are_numbers = all(isinstance(x, numbers.Real) and not isinstance(x, bool) for x in pair)
    if not (len(pair) == 2 and are_numbers and all(x > 0 for x in pair) and min(pair) < math.inf):
        raise ValueError(
            "unbalanced must be a positive number that is known outside jit, or a pair of them, of "
            f"which one may be infinite. Got {describe(unbalanced)}."
        )
    return float(pair[0]), float(pair[1])


@highest_precision
def unbalanced_coupling(
    mu: Measure,
    nu: Measure,
    cost: CostFunction | None,
    penalties: Penalties,
    masses: ArrayLike | Sequence[ArrayLike] | None,
    epsilon: float | None,
    max_iterations: int,
) -> tuple[UnbalancedCoupling, Flag]:
    """Solve the problem that `optimal_transport` states, and tell whether that converged."""
    if mu.size * nu.size > _MOST_PAIRS:
        raise ValueError(
            f"Unbalanced transport holds all its costs, and takes at most {_MOST_PAIRS:,} pairs of "
            f"atoms, got {mu.size:,} × {nu.size:,}. Use mtt.compress on the measures first."
        )
    log_masses = _log_masses(masses)
    ground, mu, nu = ground_cost(mu, nu, cost)
    mu, nu = on_live_points(mu), on_live_points(nu)
    if isinstance(ground, SquaredEuclidean):  # here a shift of one measure changes the plan
        ground = dataclasses.replace(ground, target_anchor=ground.source_anchor)
        costs = jax.vmap(ground.costs, (0, None))(mu.points, nu.points)
    else:
        costs = ground.matrix(mu, nu).cost
    a, b = mu.weights, nu.weights
    if is_traced(epsilon) or (epsilon is None and is_traced(costs, a, b)):
        raise ValueError("Under jit, vmap or grad, unbalanced transport needs epsilon as a number.")
    epsilon = _default_epsilon(costs, a, b, min(penalties)) if epsilon is None else float(epsilon)

    # The masses, and a constant in the costs, only scale the plan. Without them its mass is near 1.
    least = jax.lax.stop_gradient(costs.min())
    relative = penalties[0] / epsilon, penalties[1] / epsilon
    f, g, converged = _solve((costs - least) / epsilon, a, b, relative, _TOLERANCE, max_iterations)
    log_rows = _log_growth(f, g, (costs - least) / epsilon, b)
    log_scale, f_shift, g_shift = _scaling(relative, log_masses, least / epsilon)

    mass = jnp.exp(log_scale + jax.nn.logsumexp(log_rows, b=a))
    source = unchecked(mu.points, softmax(log_rows, a), None)
    blur = jnp.asarray(epsilon, a.dtype) / ground.unit / ground.unit
    balanced = EntropicCoupling(ground, source, nu, blur * g, blur)
    potentials = Potentials(epsilon * (f + f_shift), epsilon * (g + g_shift))
    return UnbalancedCoupling(balanced, mass, potentials), converged


def _log_masses(masses: ArrayLike | Sequence[ArrayLike] | None) -> Float[Array, " 2"]:
    totals = real_array((1, 1) if masses is None else masses, "masses")
    if totals.shape != (2,) or not (is_traced(totals) or ((totals > 0) & (totals < np.inf)).all()):
        raise ValueError(
            "masses are the total masses of mu and nu, so they must be two positive, finite "
            f"numbers, got {describe(masses)}."
        )
    return jnp.log(jnp.asarray(totals, float))


def _default_epsilon(costs: Costs, a: Rows, b: Columns, penalty: float) -> float:
    """Choose a share of the penalty, or of the median cost beyond the least if that is smaller.

    It is the penalty over a power of two, so that few programs are compiled.
    """
    excess = np.asarray(costs, float) - float(costs.min())
    weights = np.outer(a, b) * (excess > 0)
    if not weights.any():
        return _BLUR * penalty
    median = np.quantile(excess, 0.5, method="inverted_cdf", weights=weights)
    return penalty / 2.0 ** math.ceil(math.log2(penalty / (_BLUR * min(penalty, median))))


@jax.jit(static_argnums=(3, 4, 5))
def _solve(
    costs: Costs, a: Rows, b: Columns, penalties: Penalties, tolerance: float, iterations: int
) -> tuple[Rows, Columns, Flag]:
    from mtt.transport._ott import run_unbalanced_sinkhorn

    return run_unbalanced_sinkhorn(costs, a, b, penalties, tolerance, iterations)


def _log_growth(f: Rows, g: Columns, costs: Costs, b: Columns) -> Rows:
    """Return the logarithm of each row's sum over its weight, at ε = 1."""
    return f + jax.nn.logsumexp(g - costs, axis=1, b=b)


def _scaling(
    penalties: Penalties, log_masses: Float[Array, " 2"], constant: Scalar
) -> tuple[Scalar, Scalar, Scalar]:
    """Return what the masses and a constant cost add to log P, to f and to g, at ε = 1."""
    (rho, sigma), (source, target) = penalties, log_masses
    if rho == math.inf:
        return tuple(_scaling((sigma, rho), log_masses[::-1], constant)[i] for i in (0, 2, 1))  # pyright: ignore
    log_scale = target
    if sigma < math.inf:
        log_scale = ((rho + 1) * source + (sigma + 1) * target - constant) / (rho + sigma + 1)
    f_shift = rho * (source - log_scale)
    return log_scale, f_shift, log_scale - source - target + constant - f_shift


@highest_precision
def rough_unbalanced_plan(mu: Measure, nu: Measure, penalties: Penalties) -> Costs:
    """Return a quick plan of mass 1 between minibatches, for flow matching, with no gradient.

    The cost is |x − y|², and the penalties are multiples of the measures' mean variance.
    """
    mu, nu = (on_live_points(rho) for rho in jax.lax.stop_gradient((mu, nu)))
    a, b = mu.weights, nu.weights
    costs = jax.vmap(squared_distance, (0, None))(mu.points, nu.points)
    variance = (jnp.trace(mu.covariance()) + jnp.trace(nu.covariance())) / 2
    costs = (costs - costs.min()) / (_ROUGH_EPSILON * positive(variance))
    relative = tuple(rho / _ROUGH_EPSILON for rho in penalties)
    f, g, _ = _solve(costs, a, b, relative, _ROUGH_TOLERANCE, _ROUGH_ITERATIONS)
    if penalties[1] == math.inf:  # which then holds exactly
        return (softmax((f[:, None] - costs).T, a) * b[:, None]).T
    return softmax(_log_growth(f, g, costs, b), a)[:, None] * softmax(g - costs, b)
