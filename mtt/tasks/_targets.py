"""`Target`, and the built-in functions Λ*(μ, x) of a measure and a query."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mtt._jax import highest_precision
from mtt._util import check_positive, describe
from mtt.kernels import softmax
from mtt.maps import Points, as_context, query_function
from mtt.measure import Measure, check_measure, frame
from mtt.transport import cumulative, entropic_map, sorted_atoms, squared_distance

Kernel = Callable[[Float[Array, " d"], Float[Array, " d"]], ArrayLike]


class Target(abc.ABC):
    """The base class of targets Λ*(μ, x). A subclass implements `values` alone.

    A plain function of (mu, x) works as a target too. A subclass also checks its input, takes a
    single query as well as rows of them, and never meets a dead atom that is NaN or huge.

    >>> import mtt
    >>> class Centred(mtt.tasks.Target):
    ...     def values(self, mu, x):
    ...         return x - mu.mean()
    >>> Centred()(mtt.Measure([[1], [3]]), [7]).tolist()
    [5.0]
    """

    @abc.abstractmethod
    def values(self, mu: Measure, x: Points) -> Float[Array, "m d_out"]:
        """Compute Λ*(μ, x) for the rows of x. Let each atom of μ count by its weight."""

    @highest_precision
    def __call__(self, mu: Measure, x: ArrayLike) -> Float[Array, "*m d_out"]:
        """Return Λ*(μ, x) for queries x of shape (m, d) or (d,)."""
        mu = as_context(mu)
        return query_function(lambda x, _: self.values(mu, x), mu.dim)(x)


def _integral(kappa: Kernel, mu: Measure, x: Points) -> Float[Array, "m d_out"]:
    """Compute ∫ κ(x, y) dμ(y) at each query."""

    def at(x: Float[Array, " d"]) -> Float[Array, " d_out"]:
        return jnp.ravel(mu.integrate(lambda y: kappa(x, y)))

    return jax.vmap(at)(x)


@final
@dataclass(frozen=True)
class KernelIntegral(Target):
    """The integral of a kernel against the measure: Λ*(μ, x) = ∫ κ(x, y) dμ(y).

    Args:
        kernel: κ, a function of two points that returns a number or a vector.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> distance = mtt.tasks.KernelIntegral(lambda x, y: jnp.abs(x - y))
    >>> distance(mtt.Measure([[0], [4]]), [1]).tolist()
    [2.0]
    """

    kernel: Kernel

    def __post_init__(self) -> None:
        if not callable(self.kernel):
            raise ValueError(f"kernel must be a function of (x, y), got {describe(self.kernel)}.")

    def values(self, mu: Measure, x: Points) -> Array:
        return _integral(self.kernel, mu, x)


@dataclass(frozen=True)
class _Smoothed(Target):
    """A target that uses a Gaussian kernel."""

    bandwidth: float = 0.3

    def __post_init__(self) -> None:
        check_positive(bandwidth=self.bandwidth)

    def _log_kernel(self, x: Array, y: Array) -> Array:
        return -squared_distance(x, y) / (2 * self.bandwidth**2)


@final
class Density(_Smoothed):
    """The Gaussian kernel density estimate: Λ*(μ, x) = ∫ N(x; y, h²I) dμ(y).

    Args:
        bandwidth: The kernel's standard deviation h.

    >>> import mtt
    >>> print(f"{mtt.tasks.Density(1.0)(mtt.Measure([[0]]), [0]).item():.4f}")
    0.3989
    """

    def values(self, mu: Measure, x: Points) -> Array:
        log_volume = mu.dim / 2 * jnp.log(2 * jnp.pi * self.bandwidth**2)
        return _integral(lambda x, y: jnp.exp(self._log_kernel(x, y) - log_volume), mu, x)


@final
class MeanShift(_Smoothed):
    """One step of mean shift: the mean of μ under a Gaussian window at x.

        Λ*(μ, x) = ∫ y N(x; y, h²I) dμ(y) / ∫ N(x; y, h²I) dμ(y)

    Args:
        bandwidth: The window's standard deviation h.

    >>> import mtt
    >>> mtt.tasks.MeanShift(1.0)(mtt.Measure([[0], [2]]), [1]).tolist()
    [1.0]
    """

    def values(self, mu: Measure, x: Points) -> Array:
        return softmax(self._log_kernel(x[:, None], mu.points), mu.weights) @ mu.points


@final
@dataclass(frozen=True)
class CDF(Target):
    """The cumulative distribution function: Λ*(μ, x) = μ({y : y ≤ x in every coordinate}).

    Args:
        bandwidth: If given, μ is first convolved with a Gaussian of this standard deviation. The
            plain CDF jumps at the atoms, and this makes it continuous, as Theorem 1 assumes.

    >>> import mtt
    >>> mtt.tasks.CDF()(mtt.Measure([[0], [2]], [1, 3]), [1]).tolist()
    [0.25]
    """

    bandwidth: float | None = None

    def __post_init__(self) -> None:
        if self.bandwidth is not None:
            check_positive(bandwidth=self.bandwidth)

    def values(self, mu: Measure, x: Points) -> Array:
        h = self.bandwidth
        if h is None:
            return _integral(lambda x, y: (y <= x).all(), mu, x)
        return _integral(lambda x, y: jax.scipy.special.ndtr((x - y) / h).prod(), mu, x)


@final
@dataclass(frozen=True)
class Quantile(Target):
    """The quantile function of each marginal: the least y at which its CDF reaches a level.

    The query sets the level of each coordinate, as (x − low) / (high − low), clipped to [0, 1].

    Args:
        low: The query that asks for the minimum.
        high: The query that asks for the maximum.

    >>> import mtt
    >>> mtt.tasks.Quantile(0, 1)(mtt.Measure([[5], [7]], [1, 3]), [[0.2], [0.3]]).tolist()
    [[5.0], [7.0]]
    """

    low: float = -1.0
    high: float = 1.0

    def __post_init__(self) -> None:
        check_positive(**{"high − low": self.high - self.low})

    def values(self, mu: Measure, x: Points) -> Array:
        _, places, weights = jax.vmap(sorted_atoms, (1, None), 1)(mu.points[..., None], mu.weights)
        points = places[..., 0]
        cdf = jax.vmap(cumulative, 1, 1)(weights)
        levels = jnp.clip((x - self.low) / (self.high - self.low), 0, 1)
        # Not a searchsorted mapped over columns: jax 0.10.2 scrambles that when x is a constant.
        index = (cdf < levels[:, None]).sum(1)
        # The CDF rounds to 1 before a very light tail.
        return jnp.take_along_axis(points, jnp.where(levels == 1, mu.size - 1, index), axis=0)


@final
@dataclass(frozen=True)
class Standardize(Target):
    """The z-score of the query under μ: (x − mean) / standard deviation, in each coordinate.

    A coordinate in which μ has no spread is only centred.

    >>> import mtt
    >>> mtt.tasks.Standardize()(mtt.Measure([[0], [4]]), [6]).tolist()
    [2.0]
    """

    def values(self, mu: Measure, x: Points) -> Array:
        def marginal(y: Array, x: Array) -> Array:
            return frame(mu.with_points(y[:, None]))(x)

        return jax.vmap(marginal, 1, 1)(mu.points, x)


@final
@dataclass(frozen=True)
class Whiten(Target):
    """ZCA whitening by the covariance Σ of μ: Λ*(μ, x) = Σ^(−1/2) (x − mean).

    Args:
        ridge: This times the mean variance is added to the diagonal of Σ, which may be singular.

    >>> import mtt
    >>> print(f"{mtt.tasks.Whiten()(mtt.Measure([[0], [4]]), [6]).item():.3f}")
    2.000
    """

    ridge: float = 1e-6

    def __post_init__(self) -> None:
        check_positive(ridge=self.ridge)

    def values(self, mu: Measure, x: Points) -> Array:
        units = frame(mu)
        covariance = mu.with_points(units(mu.points)).covariance()
        flat = jnp.trace(covariance) == 0  # a Dirac mass, which is only centred
        return units(x) @ _inverse_root(covariance, jnp.where(flat, 1, self.ridge))


@jax.custom_jvp
def _inverse_root(matrix: Float[Array, "d d"], ridge: Array) -> Float[Array, "d d"]:
    """Compute the symmetric matrix (matrix + ridge I)^(−1/2)."""
    values, vectors = jnp.linalg.eigh(matrix)
    return (vectors / jnp.sqrt(jnp.maximum(values, 0) + ridge)) @ vectors.T


@_inverse_root.defjvp
@highest_precision
def _inverse_root_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # The derivative of eigh divides by gaps between eigenvalues, which can be 0.
    matrix, ridge = primals
    d_matrix, d_ridge = tangents
    values, vectors = jnp.linalg.eigh(matrix)
    roots = jnp.sqrt(jnp.maximum(values, 0) + ridge)
    slopes = -1 / (jnp.outer(roots, roots) * (roots[:, None] + roots))
    change = vectors.T @ d_matrix @ vectors + d_ridge * jnp.eye(len(roots))
    return _inverse_root(matrix, ridge), vectors @ (slopes * change) @ vectors.T


@final
@dataclass(frozen=True)
class EntropicMap(Target):
    """The entropic transport map from μ to `reference` = Σⱼ bⱼ δ(yⱼ), for the cost |x − y|².

    It is Σⱼ yⱼ softmaxⱼ((gⱼ − |x − yⱼ|²)/ε + log bⱼ), with the reference's Sinkhorn potential g.

    Args:
        reference: The measure to transport to.
        epsilon: ε, in the units of the cost. The smaller it is, the sharper and slower the map.

    >>> import mtt
    >>> mtt.tasks.EntropicMap(mtt.Measure([[5]]))(mtt.Measure([[0], [1]]), [0]).tolist()
    [5.0]
    """

    reference: Measure
    epsilon: float = 0.05

    def __post_init__(self) -> None:
        check_measure(self.reference, "reference")
        check_positive(epsilon=self.epsilon)

    def values(self, mu: Measure, x: Points) -> Array:
        return entropic_map(
            as_context(mu, self, self.reference.dim), self.reference, self.epsilon, x
        )
