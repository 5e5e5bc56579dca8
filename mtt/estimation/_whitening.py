"""The coordinates in which the bulk of a sample has mean 0 and covariance I."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mtt.estimation._matrices import inverse_root, trace
from mtt.measure import Measure, positive, square_root

_ROUNDS = 8
_BULK = 9  # a point counts less once its squared radius is this many times the typical one
_IGNORED = 1e10  # and beyond this squared radius not at all
_INSANE = 1e7  # times the geometric mean of the distances to a column's median
_RIDGE = 1e-6  # keeps one round finite. The next round undoes it, in better coordinates.
_FARTHEST = 1e12  # standard deviations. A farther point is put there, so that no square overflows.


class Whitening(NamedTuple):
    """The map x ↦ W (x − centre), with W lower triangular."""

    centre: Float[Array, " d"]
    matrix: Float[Array, "d d"]

    def __call__(self, x: Float[Array, "n d"]) -> Float[Array, "n d"]:
        reach = jax.lax.stop_gradient(_FARTHEST / jnp.abs(self.matrix).max(0))
        return jnp.clip(x - self.centre, -reach, reach) @ self.matrix.T


def whitening(mu: Measure, median: Float[Array, " d"], blur: Float[Array, " d"]) -> Whitening:
    """Whiten μ by a mean and a covariance in which far outliers have no say.

    Each round whitens by the weighted moments, and then lowers the weights of the far points. An
    affine map of μ changes the whitened points by a rotation alone. `blur` is a least standard
    deviation for each column, which keeps one that is mostly a single value from collapsing.
    """
    x, d = mu.points, mu.dim

    def refine(state: tuple[Whitening, Array], _: None) -> tuple[tuple[Whitening, Array], None]:
        previous, weights = state
        W = previous.matrix
        centre = weights @ x
        z = square_root(weights)[:, None] * Whitening(centre, W)(x)
        covariance = z.T @ z + (W * blur) @ (W * blur).T
        ridge = _RIDGE * trace(covariance) * jnp.eye(d, dtype=x.dtype)
        frame = Whitening(centre, inverse_root(covariance + ridge) @ W)

        squares = jnp.square(frame(x)).sum(-1).clip(max=_IGNORED)
        typical = jnp.exp(mu.weights @ jnp.log(squares + d / 2))
        weights = (squares < _IGNORED) * mu.weights / jnp.square(1 + squares / (_BULK * typical))
        return (frame, weights / weights.sum()), None

    sizes = jax.lax.stop_gradient(jnp.abs(x - median))
    is_sane = _is_sane(sizes, jax.lax.stop_gradient(mu.weights))
    start = Whitening(median, jnp.diag(1 / positive((is_sane[:, None] * sizes).max(0))))
    weights = is_sane * mu.weights
    (frame, _), _ = jax.lax.scan(refine, (start, weights / weights.sum()), length=_ROUNDS)
    return frame


def _is_sane(sizes: Float[Array, "n d"], weights: Float[Array, " n"]) -> Bool[Array, " n"]:
    """Rule out values such as 1e36 for "missing", beside which the rest would round to nothing."""
    log_sizes = jnp.log(positive(sizes))
    typical = weights @ log_sizes / positive(weights @ (sizes > 0))
    return ((log_sizes < typical + math.log(_INSANE)) | (sizes == 0)).all(1)
