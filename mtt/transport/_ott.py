"""ott-jax's iterations and costs. Importing ott takes seconds, so import this only to use it."""

import warnings
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mtt.measure import positive
from mtt.transport._matrix import Columns, Rows, Scalar
from mtt.transport._sketch import Sketch

with jax.ensure_compile_time_eval(), warnings.catch_warnings():  # this may run under `jit`
    warnings.filterwarnings("ignore", "JAXopt is no longer maintained")
    from ott.geometry import costs
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.acceleration import Momentum
    from ott.solvers.linear.sinkhorn import Sinkhorn

Point = Float[Array, " d"]
Cost = Callable[[Point, Point], ArrayLike]


@jax.tree_util.register_pytree_node_class
class _Sketched(Geometry):
    """A geometry whose kernel is a `Sketch`."""

    @property
    def sketch(self) -> Sketch:
        return cast(Sketch, self._kernel_matrix)

    @property
    def dtype(self) -> jnp.dtype:
        return self.sketch.dtype

    def apply_kernel(self, vec: Array, eps: float | None = None, axis: int = 0) -> Array:
        if axis == 1:
            return self.sketch @ vec
        return self.sketch.T @ vec


def log_scalings(
    kernel: Float[Array, "n m"] | Sketch,
    marginals: tuple[Rows, Columns],
    start: tuple[Rows, Columns],
    relaxation: Scalar | float,
    iterations: int,
    parallel: bool,
) -> tuple[Rows, Columns]:
    """log u and log v, after iterations that bring diag(u) · kernel · diag(v) to the marginals."""
    kind = _Sketched if isinstance(kernel, Sketch) else Geometry
    geometry = kind(kernel_matrix=cast(Array, kernel), epsilon=1.0)
    solver = Sinkhorn(
        lse_mode=False,
        momentum=Momentum(value=relaxation),
        parallel_dual_updates=parallel,
        inner_iterations=iterations,
        min_iterations=iterations,
        max_iterations=iterations,
    )
    a, b = marginals
    out = solver(LinearProblem(geometry, a, b), init=start)
    return out.f, out.g


def is_squared(cost: Cost) -> bool:
    """Whether this is ott's |x − y|², which would cancel far from the origin."""
    return type(cost) is costs.SqEuclidean


def destination(cost: Cost, x: Point, shares: Columns, y: Float[Array, "m d"]) -> Point:
    """The one point that stands for the law Σⱼ sharesⱼ δ(yⱼ) of the destinations of x."""
    if isinstance(cost, costs.Cosine | costs.Arccos):
        lengths = jnp.linalg.norm(y, axis=-1)
        direction = shares @ (y / positive(lengths)[:, None])
        return (shares @ lengths) * direction / positive(jnp.linalg.norm(direction))
    if isinstance(cost, costs.TICost) and _is_strictly_convex(cost):
        slope = shares @ jax.vmap(jax.grad(cost.h))(x - y)  # ∇f(x)
        return cost.twist_operator(x, slope, False)
    return shares @ y


def _is_strictly_convex(cost: costs.TICost) -> bool:
    """As far as ott tells: it has a Legendre transform, and no exponent p = 1."""
    has_transform = type(cost).h_legendre is not costs.TICost.h_legendre
    return has_transform and getattr(cost, "p", 2) > 1
