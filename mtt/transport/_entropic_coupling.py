"""The entropic coupling. All of it follows from the potential g, derivatives included."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mtt._jax import unrounded
from mtt._util import BLOCK, in_blocks
from mtt.kernels import peak, softmax, tilt
from mtt.measure import Measure
from mtt.transport._coupling import Coupling, Potentials, balanced, on_points
from mtt.transport._ground import Cost, Ground, Point, prepared
from mtt.transport._matrix import Columns, Flag, Matrix, Rows, Scalar, Stored, softmin
from mtt.transport._plan import column_sums, marginal_error, unsolved
from mtt.transport._sharp_potential import sharp_potential
from mtt.transport._sinkhorn import entropic
from mtt.transport._warning import trusted

MOST_ITERATIONS = 30_000
_MISPLACED = 1e-5
_MISPLACED_BY_A_MAP = 1e-2  # through rounding, which matters less to a mean than to a plan


@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Entropic(Coupling):
    """g and `blur`, which is ε, are those of the ground cost's core."""

    _ground: Ground
    _mu: Measure
    _nu: Measure
    _g: Columns
    _blur: Scalar

    @property
    @unrounded
    def plan(self) -> Float[Array, "n m"]:
        return self._mu.weights[:, None] * self._for_each(self._shares, self._mu.points)

    @property
    @unrounded
    def potentials(self) -> Potentials:
        b = self._nu.weights

        def f_at(x: Point) -> Scalar:
            """−ε log Σⱼ bⱼ exp((gⱼ − c(x, yⱼ)) / ε)."""
            logits = self._logits(x)
            shift = peak(logits, b)
            return -self._blur * (shift[0] + jnp.log(tilt(logits, b, shift).sum()))

        f = self._for_each(f_at, self._mu.points)
        row, column = self._ground.sides(self._mu.points, self._nu.points)
        return balanced(self._scaled(f) + row, self._scaled(self._g) + column, self._mu.weights, b)

    @property
    @unrounded
    def cost(self) -> Scalar:
        def spent(x: Point) -> Scalar:
            return self._shares(x) @ self._ground.costs(x, self._nu.points)

        return self._mu.with_points(self._for_each(spent, self._mu.points)[:, None]).mean()[0]

    @property
    def epsilon(self) -> Scalar:
        return self._scaled(self._blur)

    @unrounded
    def map(self, x: ArrayLike) -> Float[Array, "*k d"]:
        def image(x: Point) -> Point:
            return self._ground.image(x, self._shares(x), self._nu.points)

        return on_points(lambda x: self._for_each(image, x), x, self._mu.dim)

    @property
    def _sizes(self) -> tuple[int, int]:
        return self._mu.size, self._nu.size

    def _logits(self, x: Point) -> Columns:
        return (self._g - self._ground.cores(x, self._nu.points)) / self._blur

    def _shares(self, x: Point) -> Columns:
        """The law of the destination of x."""
        return softmax(self._logits(x), self._nu.weights)

    def _for_each(self, f: Callable[[Point], Array], x: Float[Array, "k d"]) -> Array:
        return in_blocks(f, BLOCK // self._nu.size, x.astype(jnp.result_type(x, self._g)))

    def _scaled(self, core: Array) -> Array:
        return self._ground.unit * (self._ground.unit * core)


class Accuracy(NamedTuple):
    """Whether the iterations converged, and the mass that g then misplaces as floats hold it."""

    converged: Flag
    misplaced: Scalar


@unrounded
def entropic_coupling(
    mu: Measure, nu: Measure, cost: Cost | None, epsilon: ArrayLike | None, max_iterations: int
) -> tuple[Entropic, Accuracy]:
    """Solve for g, at this ε or else at one that puts the cost within 2% of the least."""
    ground, mu, nu = prepared(mu, nu, cost)
    if epsilon is None:
        ground, g, blur, converged = sharp_potential(ground, mu, nu, max_iterations)
        costs = ground.matrix(mu, nu)
    else:
        blur = jnp.asarray(epsilon, mu.points.dtype) / ground.unit / ground.unit
        # Beyond this range ε would be 0 or ∞ to the solver, and the plan no longer changes there.
        widest = float(jnp.finfo(blur.dtype).max) ** 0.8
        blur = blur.clip(1 / widest, widest)
        costs = ground.matrix(mu, nu)
        g, converged = _potential(costs, mu.weights, nu.weights, blur, max_iterations)
    g, misplaced = _as_root(g, costs, mu.weights, nu.weights, blur)
    return Entropic(ground, mu, nu, g, blur), Accuracy(converged, misplaced)


def entropic_map(
    mu: Measure, nu: Measure, epsilon: float, x: Float[Array, "m d"]
) -> Float[Array, "m d"]:
    """Σⱼ yⱼ softmaxⱼ((gⱼ − |x − yⱼ|²)/ε + log bⱼ), for ν = Σⱼ bⱼ δ(yⱼ) and its potential g."""
    images, converged = _images(mu, nu, epsilon, x)
    return trusted(
        images,
        converged,
        f"The entropic map did not converge in {MOST_ITERATIONS} iterations, or within the "
        "precision of its floats. Raise epsilon, bring the measures closer, or drop far atoms.",
    )


@jax.jit
def _images(
    mu: Measure, nu: Measure, epsilon: float, x: Float[Array, "m d"]
) -> tuple[Float[Array, "m d"], Flag]:
    coupling, (converged, misplaced) = entropic_coupling(mu, nu, None, epsilon, MOST_ITERATIONS)
    is_accurate = converged & (misplaced <= _MISPLACED_BY_A_MAP)
    return coupling.map(x), is_accurate | ~jnp.isfinite(coupling._g).all()


@jax.jit(static_argnames="max_iterations")
def _potential(
    costs: Matrix, a: Rows, b: Columns, epsilon: Scalar, max_iterations: int
) -> tuple[Columns, Flag]:
    """g at a given ε, as a constant, and whether it converged."""
    costs = jax.lax.stop_gradient(costs)
    least = jnp.zeros((), a.dtype)
    if isinstance(costs, Stored):  # a user's cost may be negative, and the solver's may not
        least = jnp.where((a > 0)[:, None] & (b > 0), costs.cost, jnp.inf).min()
        costs = Stored(costs.cost - least, costs.cost - least)
    solution = entropic(costs, a, b, epsilon, _MISPLACED, max_iterations)
    return solution.g + least, solution.converged


@jax.jit
def _as_root(
    g: Columns, costs: Matrix, a: Rows, b: Columns, epsilon: Scalar
) -> tuple[Columns, Scalar]:
    """g with its derivative, and the mass that it misplaces."""

    def unmet(g: Columns) -> Columns:
        """Pᵀ1 − b, for the plan P whose rows sum to a."""
        return a @ costs.rows(lambda cost, _: softmax((g - cost) / epsilon, b)) - b

    misplaced = _misplaced(*jax.lax.stop_gradient((g, costs, a, b, epsilon)))
    # g is a root of `unmet`, which gives its derivative. A constant in g is free, hence pinv.
    # Only that derivative evaluates `unmet`, and so holds an n × m array at any size.
    g = jax.lax.custom_root(
        unmet,
        g,
        solve=lambda _, g: g,
        tangent_solve=lambda linear, y: jnp.linalg.pinv(jax.jacobian(linear)(y)) @ y,
    )
    return g, misplaced


def _misplaced(g: Columns, costs: Matrix, a: Rows, b: Columns, epsilon: Scalar) -> Scalar:
    plan = unsolved(costs, a, b, epsilon).absorb(jnp.zeros_like(a), g)
    plan = plan.absorb(softmin(plan.costs, b, epsilon), jnp.zeros_like(b))
    return marginal_error(column_sums(plan, a, b).mass, b)
