"""Everything that mtt takes from ott-jax. Its import takes seconds, so import this module late."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mtt.measure import positive
from mtt.transport._costs import Columns, CostFunction, Flag, Point, Points, Rows, Scalar

with jax.ensure_compile_time_eval(), warnings.catch_warnings():  # this may run under `jit`
    warnings.filterwarnings("ignore", "JAXopt is no longer maintained")
    from ott.geometry import costs
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.acceleration import Momentum
    from ott.solvers.linear.sinkhorn import Sinkhorn

_LIGHTEST = 1e-30  # the weight that a dead atom gets, so that its logarithm is finite
RUN_LENGTH = 30  # iterations, after which the scalings are absorbed so that they stay in range


@jax.tree_util.register_pytree_node_class
class _KernelGeometry(Geometry):
    """A geometry whose Gibbs kernel is anything with `@` and `.T`: an array, or a sparse sketch."""

    @property
    def dtype(self) -> jnp.dtype:
        kernel: Any = self._kernel_matrix
        return kernel.dtype

    def apply_kernel(self, vec: Array, eps: float | None = None, axis: int = 0) -> Array:
        kernel: Any = self._kernel_matrix
        return kernel @ vec if axis == 1 else kernel.T @ vec


def run_sinkhorn(
    kernel: Any,
    marginals: tuple[Rows, Columns],
    start: tuple[Rows, Columns],
    relaxation: Scalar | float,
    parallel: bool = False,
) -> tuple[Rows, Columns, Flag]:
    """Run `RUN_LENGTH` iterations of v ← b / Kᵀu and u ← a / Kv.

    Args:
        kernel: K, as an array or a `Sketch`.
        marginals: a and b.
        start: The first u and v.
        relaxation: Each update of log u and log v is multiplied by this.
        parallel: Whether to update u and v at once, and not in turn.

    Returns:
        The changes in log u and log v, and whether they are finite. If not, both changes are 0.
    """
    solver = Sinkhorn(
        lse_mode=False,
        momentum=Momentum(value=relaxation),
        parallel_dual_updates=parallel,
        inner_iterations=RUN_LENGTH,
        min_iterations=RUN_LENGTH,
        max_iterations=RUN_LENGTH,
    )
    geometry = _KernelGeometry(kernel_matrix=kernel, epsilon=1.0)
    out = solver(LinearProblem(geometry, *marginals), init=start)
    u, v = start
    df = jnp.where(u > 0, out.f - jnp.log(u), 0)
    dg = jnp.where(v > 0, out.g - jnp.log(v), 0)
    finite = jnp.isfinite(df).all() & jnp.isfinite(dg).all()
    return jnp.where(finite, df, 0), jnp.where(finite, dg, 0), finite


def run_unbalanced_sinkhorn(
    costs: Array,
    a: Rows,
    b: Columns,
    penalties: tuple[float, float],
    tolerance: float,
    iterations: int,
) -> tuple[Rows, Columns, Flag]:
    """Solve at ε = 1, for the f and g with which the plan is aᵢ bⱼ exp(fᵢ + gⱼ − Cᵢⱼ).

    ott regularises by the plan's plain entropy, which changes when an atom is split in two. With
    the weights folded into the costs, it is the divergence from a ⊗ b.
    """
    a, b = jnp.maximum(a, _LIGHTEST), jnp.maximum(b, _LIGHTEST)
    geometry = Geometry(cost_matrix=costs - jnp.log(a)[:, None] - jnp.log(b), epsilon=1.0)
    tau_a, tau_b = (1 / (1 + 1 / rho) for rho in penalties)
    solver = Sinkhorn(
        threshold=tolerance,
        max_iterations=iterations,
        inner_iterations=min(iterations, 10),
        recenter_potentials=max(tau_a, tau_b) < 1,
        implicit_diff=None,  # a derivative is that of the iterations
    )
    out = solver(LinearProblem(geometry, a, b, tau_a=tau_a, tau_b=tau_b))
    return out.f, out.g, jnp.asarray(out.converged)


def is_squared_euclidean(cost: CostFunction) -> bool:
    """Return whether this is ott's |x − y|², whose formula cancels far from the origin."""
    return type(cost) is costs.SqEuclidean


def barycentre(cost: CostFunction, x: Point, shares: Columns, y: Points) -> Point:
    """Return the one point that stands for Σⱼ sharesⱼ δ(yⱼ), the law of the destination of x."""
    if isinstance(cost, costs.Cosine | costs.Arccos):
        lengths = jnp.linalg.norm(y, axis=-1)
        direction = shares @ (y / positive(lengths)[:, None])
        return (shares @ lengths) * direction / positive(jnp.linalg.norm(direction))
    if isinstance(cost, costs.TICost) and _is_strictly_convex(cost):
        slope = shares @ jax.vmap(jax.grad(cost.h))(x - y)  # ∇f(x)
        return cost.twist_operator(x, slope, False)
    return shares @ y


def _is_strictly_convex(cost: costs.TICost) -> bool:
    """Return whether the cost has a Legendre transform, and is not a norm to the power 1."""
    has_transform = type(cost).h_legendre is not costs.TICost.h_legendre
    return has_transform and getattr(cost, "p", 2) > 1
