"""ott-jax's iterations. Importing ott takes seconds, so import this module only to use it."""

from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from ott.geometry.geometry import Geometry
from ott.problems.linear.linear_problem import LinearProblem
from ott.solvers.linear.acceleration import Momentum
from ott.solvers.linear.sinkhorn import Sinkhorn

from mtt.transport._matrix import Columns, Rows, Scalar
from mtt.transport._sketch import Sketch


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
