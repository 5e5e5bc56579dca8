"""Target functionals Λ*(μ, x). Each is a value, called with queries of shape (m, d) or (d,)."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mtt._util.checks import check_positive, describe
from mtt.kernels._softmax import softmax
from mtt.maps._base import Points, as_context, query_function
from mtt.measure import Measure
from mtt.measure._frame import frame
from mtt.measure._measure import check_measure
from mtt.transport._costs import cost
from mtt.transport._line import cumulative, sorted_atoms
from mtt.transport._map import entropic_map


class _Target(abc.ABC):
    @abc.abstractmethod
    def _values(self, mu: Measure, x: Points) -> Float[Array, "m d_out"]: ...

    def __call__(self, mu: Measure, x: ArrayLike) -> Float[Array, "*m d_out"]:
        """Λ*(μ, x), for queries x of shape (m, d) or (d,)."""
        mu = as_context(mu)
        return query_function(lambda x, _: self._values(mu, x), mu.dim)(x)


def _integral(kernel: Callable[[Array, Array], Any], mu: Measure, x: Points) -> Array:
    return jax.vmap(lambda query: jnp.ravel(mu.integrate(lambda y: kernel(query, y))))(x)


@final
@dataclass(frozen=True)
class KernelIntegral(_Target):
    """∫ κ(x, y) dμ(y), where `kernel` takes two points and returns a number or a vector.

    >>> distance = mtt.tasks.KernelIntegral(lambda x, y: jnp.abs(x - y))
    >>> distance(mtt.Measure([[0], [4]]), [1]).tolist()
    [2.0]
    """

    kernel: Callable[[Array, Array], Any]

    def __post_init__(self) -> None:
        if not callable(self.kernel):
            raise ValueError(f"kernel must be a function of (x, y), got {describe(self.kernel)}.")

    def _values(self, mu: Measure, x: Points) -> Array:
        return _integral(self.kernel, mu, x)


@dataclass(frozen=True)
class _Smoothed(_Target):
    bandwidth: float = 0.3

    def __post_init__(self) -> None:
        check_positive(bandwidth=self.bandwidth)

    def _log_kernel(self, x: Array, y: Array) -> Array:
        return -cost(x, y) / (2 * self.bandwidth**2)


@final
class Density(_Smoothed):
    """The density at x of μ convolved with a Gaussian whose deviation is `bandwidth`."""

    def _values(self, mu: Measure, x: Points) -> Array:
        log_volume = mu.dim / 2 * jnp.log(2 * jnp.pi * self.bandwidth**2)
        return _integral(lambda x, y: jnp.exp(self._log_kernel(x, y) - log_volume), mu, x)


@final
class MeanShift(_Smoothed):
    """The mean of μ under a Gaussian window at x, whose deviation is `bandwidth`."""

    def _values(self, mu: Measure, x: Points) -> Array:
        return softmax(self._log_kernel(x[:, None], mu.points), mu.weights) @ mu.points


@final
@dataclass(frozen=True)
class CDF(_Target):
    """μ({y : y ≤ x in every coordinate}).

    This jumps at the atoms. A `bandwidth` makes it continuous, as Theorem 1 asks, by convolving μ
    with a Gaussian of that deviation.
    """

    bandwidth: float | None = None

    def __post_init__(self) -> None:
        if self.bandwidth is not None:
            check_positive(bandwidth=self.bandwidth)

    def _values(self, mu: Measure, x: Points) -> Array:
        h = self.bandwidth
        if h is None:
            return _integral(lambda x, y: (y <= x).all(), mu, x)
        return _integral(lambda x, y: jax.scipy.special.ndtr((x - y) / h).prod(), mu, x)


@final
@dataclass(frozen=True)
class Quantile(_Target):
    """For each coordinate, the least y at which the marginal's CDF reaches a level set by x.

    The level runs from 0 at x = `low` to 1 at x = `high`.

    >>> mtt.tasks.Quantile(0, 1)(mtt.Measure([[5], [7]], [1, 3]), [[0.2], [0.3]]).tolist()
    [[5.0], [7.0]]
    """

    low: float = -1.0
    high: float = 1.0

    def __post_init__(self) -> None:
        check_positive(**{"high − low": self.high - self.low})

    def _values(self, mu: Measure, x: Points) -> Array:
        _, points, weights = jax.vmap(sorted_atoms, (1, None), 1)(mu.points, mu.weights)
        cdf = jax.vmap(cumulative, 1, 1)(weights)
        levels = jnp.clip((x - self.low) / (self.high - self.low), 0, 1)
        # Not a searchsorted mapped over columns: jax 0.10.2 scrambles that when x is a constant.
        index = (cdf < levels[:, None]).sum(1)
        # The CDF rounds to 1 before a very light tail.
        return jnp.take_along_axis(points, jnp.where(levels == 1, mu.size - 1, index), axis=0)


@final
@dataclass(frozen=True)
class Standardize(_Target):
    """(x − mean) / deviation, coordinate by coordinate. One with no spread is only centred."""

    def _values(self, mu: Measure, x: Points) -> Array:
        def marginal(y: Array, x: Array) -> Array:
            return frame(mu.with_points(y[:, None]))(x)

        return jax.vmap(marginal, 1, 1)(mu.points, x)


@final
@dataclass(frozen=True)
class Whiten(_Target):
    """Σ^(−1/2) (x − mean), with the symmetric root of the covariance Σ.

    `ridge` times the mean variance is added to the diagonal of Σ, which may be singular.
    """

    ridge: float = 1e-6

    def __post_init__(self) -> None:
        check_positive(ridge=self.ridge)

    def _values(self, mu: Measure, x: Points) -> Array:
        units = frame(mu)
        covariance = mu.with_points(units(mu.points)).covariance()
        flat = jnp.trace(covariance) == 0  # a Dirac mass, which is only centred
        return units(x) @ _inverse_root(covariance, jnp.where(flat, 1, self.ridge))


@jax.custom_jvp
def _inverse_root(matrix: Float[Array, "d d"], ridge: Array) -> Float[Array, "d d"]:
    values, vectors = jnp.linalg.eigh(matrix)
    return (vectors / jnp.sqrt(jnp.maximum(values, 0) + ridge)) @ vectors.T


@_inverse_root.defjvp
def _inverse_root_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    # The derivative of eigh divides by gaps between eigenvalues, which a round measure lacks.
    values, vectors = jnp.linalg.eigh(primals[0])
    roots = jnp.sqrt(jnp.maximum(values, 0) + primals[1])
    slopes = -1 / (jnp.outer(roots, roots) * (roots[:, None] + roots))
    change = vectors.T @ tangents[0] @ vectors + tangents[1] * jnp.eye(len(roots))
    return _inverse_root(*primals), vectors @ (slopes * change) @ vectors.T


@final
@dataclass(frozen=True)
class EntropicMap(_Target):
    """The entropic transport map from μ to `reference` = Σⱼ bⱼ δ(yⱼ), for the cost |x − y|².

    It is Σⱼ yⱼ softmaxⱼ((gⱼ − |x − yⱼ|²)/ε + log bⱼ), with the reference's Sinkhorn potential g.

    Args:
        reference: The measure to transport to.
        epsilon: ε, in the units of the cost. The smaller it is, the sharper and slower the map.
    """

    reference: Measure
    epsilon: float = 0.05

    def __post_init__(self) -> None:
        check_measure(self.reference, "reference")
        check_positive(epsilon=self.epsilon)

    def _values(self, mu: Measure, x: Points) -> Array:
        return entropic_map(
            as_context(mu, self, self.reference.dim), self.reference, self.epsilon, x
        )
