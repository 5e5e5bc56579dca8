"""Transport beyond a number: the plan, the potentials and the map."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mtt._util import AnyArray, float_array


class Potentials(NamedTuple):
    f: Float[AnyArray, " n"]
    g: Float[AnyArray, " m"]


class Coupling(abc.ABC):
    """What `optimal_transport` returns, for μ = Σᵢ aᵢ δ(xᵢ) and ν = Σⱼ bⱼ δ(yⱼ).

    It is a pytree. An exact one holds NumPy arrays in float64. An entropic one holds just the
    measures and g, and computes the rest when asked.

    >>> import mtt
    >>> coupling = mtt.optimal_transport(mtt.Measure([[0]]), mtt.Measure([[1], [3]]))
    >>> coupling.plan.tolist(), coupling.cost.item(), coupling.map([0]).tolist()
    ([[0.5, 0.5]], 5.0, [2.0])
    """

    @property
    @abc.abstractmethod
    def plan(self) -> Float[AnyArray, "n m"]:
        """Pᵢⱼ, the mass that goes from xᵢ to yⱼ. A dead atom has a row or a column of zeros."""

    @property
    @abc.abstractmethod
    def potentials(self) -> Potentials:
        """(f, g) at the atoms, with ∫ f dμ = ∫ g dν.

        Exact ones have fᵢ + gⱼ ≤ c(xᵢ, yⱼ), with equality where Pᵢⱼ > 0. Entropic ones have
        Pᵢⱼ = aᵢ bⱼ exp((fᵢ + gⱼ − c(xᵢ, yⱼ)) / ε).
        """

    @property
    @abc.abstractmethod
    def cost(self) -> Float[AnyArray, ""]:
        """Σᵢⱼ Pᵢⱼ c(xᵢ, yⱼ), with no entropy. By default, that of an exact plan is W₂²."""

    @property
    @abc.abstractmethod
    def epsilon(self) -> Float[AnyArray, ""]:
        """ε, in the units of the cost. It is 0 for an exact plan."""

    @abc.abstractmethod
    def map(self, x: ArrayLike) -> Float[Array, "*k d"]:
        """Where the plan sends any points x, (k, d) or (d,): the mean of their destinations.

        An entropic plan sends x to yⱼ in proportion to bⱼ exp((gⱼ − c(x, yⱼ)) / ε). An exact one
        sends it where it sends the nearest live atom of μ. For ott-jax's strictly convex costs
        h(x − y), the mean gives way to x − ∇h*(∇f(x)). For its costs of an angle, the directions
        and the lengths are averaged apart, so that a map between spheres lands on the sphere.
        """

    def __repr__(self) -> str:
        n, m = self._sizes
        return f"Coupling({n} × {m} atoms, ε = {self.epsilon})"

    @property
    @abc.abstractmethod
    def _sizes(self) -> tuple[int, int]: ...


def balanced(f: AnyArray, g: AnyArray, a: AnyArray, b: AnyArray) -> Potentials:
    """With the free constant shared equally."""
    constant = (b @ g - a @ f) / 2
    return Potentials(f + constant, g - constant)


def on_points(images: Callable[[Float[Array, "k d"]], Array], x: ArrayLike, dim: int) -> Array:
    """A map of rows, on checked points that may be a single one."""
    x = float_array(x, "x")
    if x.ndim not in (1, 2) or x.shape[-1] != dim:
        raise ValueError(f"x must have shape (k, {dim}) or ({dim},), got {x.shape}.")
    y = images(jnp.atleast_2d(x))
    return y[0] if x.ndim == 1 else y
