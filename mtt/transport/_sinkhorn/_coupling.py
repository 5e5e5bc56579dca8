"""The entropic coupling. Its plan, cost, map and derivatives all follow from the potential g."""

import dataclasses
import functools
from collections.abc import Callable
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mtt._jax import highest_precision
from mtt._util import BLOCK, in_blocks
from mtt.kernels import peak, softmax, tilt
from mtt.measure import Measure
from mtt.transport._convergence import warn_or_nan
from mtt.transport._costs import Columns, CostFunction, Flag, Point, Points, Rows, Scalar
from mtt.transport._coupling import Coupling, Potentials, apply_to_points, balanced
from mtt.transport._ground_cost import GroundCost, SquaredEuclidean, ground_cost
from mtt.transport._pair import Pair
from mtt.transport._sinkhorn._annealing import ACCURACY, Tolerance, solve_at_epsilon
from mtt.transport._sinkhorn._cost_matrix import CostMatrix, StoredCosts, softmin
from mtt.transport._sinkhorn._duality import Solution, column_sums, marginal_error
from mtt.transport._sinkhorn._truncation import TruncatedDistances, TruncatedMatrix, solve_truncated

_MASS_TOLERANCE = 1e-5  # at a given ε
_COST_TOLERANCE = Tolerance(cost=1 - 1 / (1 + ACCURACY), mass=2e-4)  # where the solver chooses ε
# The mass that may be misplaced once g is rounded to one float. A mean suffers less than a plan.
_ROUNDING_OF_A_PLAN = 1e-3
_ROUNDING_OF_A_MAP = 1e-2
_ITERATIONS_OF_A_MAP = 30_000


@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class EntropicCoupling(Coupling):
    """A coupling at ε > 0. `_g` and `_blur`, which is ε, are those of the ground cost's core."""

    _ground: GroundCost
    _mu: Measure
    _nu: Measure
    _g: Columns
    _blur: Scalar

    @property
    @highest_precision
    def plan(self) -> Float[Array, "n m"]:
        return self._mu.weights[:, None] * self._for_each(self._shares, self._mu.points)

    @property
    @highest_precision
    def potentials(self) -> Potentials:
        b = self._nu.weights

        def f_at(x: Point) -> Scalar:
            """Return −ε log Σⱼ bⱼ exp((gⱼ − c(x, yⱼ)) / ε)."""
            logits = self._logits(x)
            shift = peak(logits, b)
            return -self._blur * (shift[0] + jnp.log(tilt(logits, b, shift).sum()))

        f = self._in_user_units(self._for_each(f_at, self._mu.points))
        g = self._in_user_units(self._g)
        row, column = self._ground.separable_terms(self._mu.points, self._nu.points)
        return balanced(f + row, g + column, self._mu.weights, b)

    @property
    @highest_precision
    def cost(self) -> Scalar:
        def cost_from(x: Point) -> Scalar:
            return self._shares(x) @ self._ground.costs(x, self._nu.points)

        return self._mu.with_points(self._for_each(cost_from, self._mu.points)[:, None]).mean()[0]

    @property
    def epsilon(self) -> Scalar:
        return self._in_user_units(self._blur)

    @highest_precision
    def map(self, x: ArrayLike) -> Float[Array, "*k d"]:
        def image(x: Point) -> Point:
            return self._ground.barycentre(x, self._shares(x), self._nu.points)

        return apply_to_points(lambda x: self._for_each(image, x), x, self._mu.dim)

    def warn_or_nan(self, converged: Flag, message: str) -> "EntropicCoupling":
        """Warn if the solver did not converge, or where nothing can warn, make every part NaN."""
        return dataclasses.replace(self, _g=warn_or_nan(self._g, converged, message))

    @property
    def _sizes(self) -> tuple[int, int]:
        return self._mu.size, self._nu.size

    def _logits(self, x: Point) -> Columns:
        return (self._g - self._ground.cores(x, self._nu.points)) / self._blur

    def _shares(self, x: Point) -> Columns:
        """Return the share of x that goes to each atom of ν."""
        return softmax(self._logits(x), self._nu.weights)

    def _for_each(self, f: Callable[[Point], Array], x: Points) -> Array:
        """Map f over the points in blocks, so that memory stays linear."""
        return in_blocks(f, BLOCK // self._nu.size, x.astype(jnp.result_type(x, self._g)))

    def _in_user_units(self, core: Array) -> Array:
        return self._ground.unit * (self._ground.unit * core)  # unit² alone could overflow


@highest_precision
def entropic_coupling(
    mu: Measure,
    nu: Measure,
    cost: CostFunction | None,
    epsilon: ArrayLike | None,
    max_iterations: int,
    rounding: float = _ROUNDING_OF_A_PLAN,
) -> tuple[EntropicCoupling, Flag]:
    """Solve at this ε, or else at one that puts the plan's cost within 2% of the least.

    What every plan must pay, such as the squared distance between the means, is subtracted first.
    A large shift would otherwise excuse a blurred plan.

    Returns:
        The coupling, and whether it converged and misplaces at most `rounding` of the mass.
    """
    ground, mu, nu = ground_cost(mu, nu, cost)
    a, b = mu.weights, nu.weights
    if epsilon is not None:
        costs = ground.matrix(mu, nu)
        blur = jnp.asarray(epsilon, a.dtype) / ground.unit / ground.unit
        # Beyond this range ε would be 0 or ∞ to the solver, and the plan no longer changes there.
        widest = float(jnp.finfo(a.dtype).max) ** 0.8
        blur = blur.clip(1 / widest, widest)
        g, converged = _solve_at(blur, costs, a, b, max_iterations)
    elif isinstance(ground, SquaredEuclidean):
        ground, g, blur, converged = _solve_squared(ground, mu, nu, max_iterations)
        costs = ground.matrix(mu, nu)
    else:
        costs = ground.matrix(mu, nu)
        g, blur, converged = _solve_matrix(costs.cost, a, b, max_iterations)
    g, misplaced = _with_implicit_derivative(g, costs, a, b, blur)
    return EntropicCoupling(ground, mu, nu, g, blur), converged & (misplaced <= rounding)


def entropic_map(mu: Measure, nu: Measure, epsilon: float, x: Points) -> Points:
    """Return `optimal_transport(mu, nu, epsilon=epsilon).map(x)`, as one compiled program."""
    images, converged = _entropic_map(mu, nu, epsilon, x)
    return warn_or_nan(
        images,
        converged,
        f"The entropic map did not converge in {_ITERATIONS_OF_A_MAP} iterations, or within the "
        "precision of its floats. Raise epsilon, bring the measures closer, or drop far atoms.",
    )


@jax.jit
def _entropic_map(mu: Measure, nu: Measure, epsilon: float, x: Points) -> tuple[Points, Flag]:
    coupling, converged = entropic_coupling(
        mu, nu, None, epsilon, _ITERATIONS_OF_A_MAP, _ROUNDING_OF_A_MAP
    )
    return coupling.map(x), converged | ~jnp.isfinite(coupling._g).all()


@jax.jit(static_argnames="max_iterations")
def _solve_at(
    epsilon: Scalar, costs: CostMatrix, a: Rows, b: Columns, max_iterations: int
) -> tuple[Columns, Flag]:
    """Return g at a given ε, and whether it converged."""
    costs = jax.lax.stop_gradient(costs)
    least = jnp.zeros((), a.dtype)
    if isinstance(costs, StoredCosts):  # a user's cost may be negative, and the solver's may not
        least = jnp.where((a > 0)[:, None] & (b > 0), costs.cost, jnp.inf).min()
        costs = StoredCosts.of(costs.cost - least)
    solution = solve_at_epsilon(costs, a, b, epsilon, _MASS_TOLERANCE, max_iterations)
    return solution.g + least, solution.converged


@jax.jit(static_argnames="max_iterations")
def _solve_squared(
    ground: SquaredEuclidean, mu: Measure, nu: Measure, max_iterations: int
) -> tuple[SquaredEuclidean, Columns, Scalar, Flag]:
    """Choose ε for |x − y|². Return the cost in the solver's last units, g, ε and convergence."""
    x = mu.points - ground.source_anchor
    y = nu.points - ground.target_anchor
    one = jnp.ones((), x.dtype)
    pair = jax.lax.stop_gradient(Pair(x, mu.weights, y, nu.weights, unit=one, mean_gap=0 * one))
    problem_at = functools.partial(TruncatedDistances.at, original=pair, p=2, centre=False)
    solved = solve_truncated(problem_at, pair.a, pair.b, 2, _COST_TOLERANCE, max_iterations)

    problem, solution = problem_at(solved.cap), solved.solution
    ground = dataclasses.replace(ground, unit=problem.pair.unit)
    return ground, problem.top * solution.g, problem.top * solution.epsilon, solution.converged


@jax.jit(static_argnames="max_iterations")
def _solve_matrix(
    costs: Float[Array, "n m"], a: Rows, b: Columns, max_iterations: int
) -> tuple[Columns, Scalar, Flag]:
    """Choose ε for any cost matrix. Return g, ε and whether they converged."""
    costs, a, b = jax.lax.stop_gradient((costs, a, b))
    # Every plan pays the least of each row and column. Dead atoms lie on live ones, and add none.
    costs -= costs.min(1, keepdims=True)
    column_least = costs.min(0)
    problem_at = functools.partial(TruncatedMatrix.at, original=costs - column_least, a=a, b=b)
    solved = solve_truncated(problem_at, a, b, 1, _COST_TOLERANCE, max_iterations)

    top, solution = problem_at(solved.cap).top, solved.solution
    return top * solution.g + column_least, top * solution.epsilon, solution.converged


@jax.jit
def _with_implicit_derivative(
    g: Columns, costs: CostMatrix, a: Rows, b: Columns, epsilon: Scalar
) -> tuple[Columns, Scalar]:
    """Return g with the derivative of the implicit function theorem, and the mass it misplaces."""

    def residual(g: Columns) -> Columns:
        """Return Pᵀ1 − b, for the plan P whose rows sum to a."""
        return a @ costs.rows(lambda cost, _: softmax((g - cost) / epsilon, b)) - b

    misplaced = _misplaced_mass(*jax.lax.stop_gradient((g, costs, a, b, epsilon)))
    # A constant in g is free, so the Jacobian is singular and needs a pseudo-inverse.
    # Only a derivative evaluates `residual`, and so holds an n × m array at any size.
    g = jax.lax.custom_root(
        residual,
        g,
        solve=lambda _, g: g,
        tangent_solve=lambda linear, y: jnp.linalg.pinv(jax.jacobian(linear)(y)) @ y,
    )
    return g, misplaced


def _misplaced_mass(g: Columns, costs: CostMatrix, a: Rows, b: Columns, epsilon: Scalar) -> Scalar:
    """Return the marginal error of the plan that g alone defines."""
    solution = Solution.zero(costs, a, b, epsilon).absorb(jnp.zeros_like(a), g)
    solution = solution.absorb(softmin(solution.costs, b, epsilon), jnp.zeros_like(b))
    return marginal_error(column_sums(solution, a, b).mass, b)
