"""Samplers of random measures on [−1, 1]ᵈ, of varying size and weights."""

import abc
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._jax import highest_precision
from mtt._util import check_counts, describe
from mtt.measure import Measure


def _uniform(key: PRNGKeyArray, shape: tuple[int, ...], low: float, high: float) -> Array:
    return jax.random.uniform(key, shape, minval=low, maxval=high)


@dataclass(frozen=True)
class _Sampler(abc.ABC):
    """Draws the size, the weights and the queries. A subclass draws the points."""

    dim: int = 2
    _: KW_ONLY
    atoms: int | tuple[int, int] = (16, 64)
    queries: int = 32
    unevenness: float = 1.0

    domain: ClassVar[tuple[float, float]] = (-1.0, 1.0)

    def __post_init__(self) -> None:
        fewest, most = self._sizes
        check_counts(dim=self.dim, atoms=fewest, queries=self.queries)
        check_counts(least=fewest, **{"atoms[1]": most})
        if not 0 <= self.unevenness <= 10:
            raise ValueError(f"unevenness must be from 0 to 10, got {self.unevenness}.")

    @property
    def _sizes(self) -> tuple[int, int]:
        if not isinstance(self.atoms, tuple | list):
            return self.atoms, self.atoms
        if len(self.atoms) != 2:
            raise ValueError(f"atoms must be n or (fewest, most), got {describe(self.atoms)}.")
        return self.atoms[0], self.atoms[1]

    @abc.abstractmethod
    def _points(self, key: PRNGKeyArray, count: int) -> Float[Array, "count d"]:
        """Draw one random law, and then independent points from it."""

    @highest_precision
    def __call__(
        self, key: PRNGKeyArray, n: int | None = None
    ) -> tuple[Measure, Float[Array, "m d"]]:
        """Draw a measure and its queries. Given n, the measure has exactly n atoms."""
        fewest, most = self._sizes if n is None else (n, n)
        check_counts(n=most)
        keys = jax.random.split(key, 5)
        near = self.queries // 2
        points = self._points(keys[0], most + near)
        live = jnp.arange(most) < jax.random.randint(keys[1], (), fewest, most + 1)
        spread = _uniform(keys[2], (), 0, self.unevenness)
        weights = live * jnp.exp(spread * jax.random.normal(keys[3], (most,)))
        # A model that is trained on the support alone is ten times worse off it.
        anywhere = _uniform(keys[4], (self.queries - near, self.dim), *self.domain)
        return Measure(points[:most], weights), jnp.concatenate([points[most:], anywhere])


@final
@dataclass(frozen=True)
class GaussianMixtures(_Sampler):
    """A sampler for `mtt.Task`: weighted samples of random Gaussian mixtures in [−1, 1]ᵈ.

    Points outside the cube are clipped. Half of the queries follow the mixture. The others are
    uniform on the cube, because a model that trains only on the support is poor away from it.

    Args:
        dim: The dimension d.
        atoms: The number of live atoms, or (fewest, most). Dead atoms pad to the most.
        queries: The number of queries.
        unevenness: The log-weights are normal, with a standard deviation drawn from 0 to this.
        components: The most Gaussians in a mixture.

    >>> import jax
    >>> import mtt
    >>> mu, x = mtt.tasks.GaussianMixtures(dim=3)(jax.random.key(0), n=100)
    >>> mu.points.shape, x.shape
    ((100, 3), (32, 3))
    """

    _: KW_ONLY
    components: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(components=self.components)

    def _points(self, key: PRNGKeyArray, count: int) -> Float[Array, "count d"]:
        keys = jax.random.split(key, 5)
        d = self.dim
        used = jax.random.randint(keys[0], (), 1, self.components + 1)
        which = jax.random.randint(keys[1], (count,), 0, used)
        means = _uniform(keys[2], (self.components, d), -0.6, 0.6)
        roots = 0.15 * jnp.eye(d) + _uniform(keys[3], (self.components, d, d), -0.1, 0.1) / d**0.5
        noise = jax.random.normal(keys[4], (count, d))
        return jnp.clip(means[which] + jnp.einsum("nij,nj->ni", roots[which], noise), *self.domain)


@final
@dataclass(frozen=True)
class UniformBoxes(_Sampler):
    """A sampler for `mtt.Task`: weighted uniform samples of random boxes in [−1, 1]ᵈ.

    The arguments and the queries are those of `GaussianMixtures`, without `components`.

    >>> import jax
    >>> import mtt
    >>> mtt.tasks.UniformBoxes(dim=1, atoms=5, queries=3)(jax.random.key(0))[1].shape
    (3, 1)
    """

    def _points(self, key: PRNGKeyArray, count: int) -> Float[Array, "count d"]:
        keys = jax.random.split(key, 3)
        radius = _uniform(keys[0], (self.dim,), 0.1, 1)
        centre = (1 - radius) * _uniform(keys[1], (self.dim,), -1, 1)
        return centre + radius * _uniform(keys[2], (count, self.dim), -1, 1)
