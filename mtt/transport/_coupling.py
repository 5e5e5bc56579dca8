"""`Coupling`, the interface that exact and entropic solutions share."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mtt._util import AnyArray, float_array


class Potentials(NamedTuple):
    """The dual potentials: f at the atoms of μ, and g at those of ν."""

    f: Float[AnyArray, " n"]
    g: Float[AnyArray, " m"]


class Coupling(abc.ABC):
    """The solution of a transport problem from μ = Σᵢ aᵢ δ(xᵢ) to ν = Σⱼ bⱼ δ(yⱼ).

    `optimal_transport` returns one. It gives the plan, the plan's cost, the dual potentials and the
    transport map, and it is a pytree. An exact coupling holds NumPy arrays in float64. An entropic
    one holds only the measures and the potential g, and computes each other part when you read it.

    >>> import mtt
    >>> coupling = mtt.optimal_transport(mtt.Measure([[0]]), mtt.Measure([[1], [3]]))
    >>> coupling.plan.tolist(), coupling.cost.item(), coupling.map([0]).tolist()
    ([[0.5, 0.5]], 5.0, [2.0])
    """

    @property
    @abc.abstractmethod
    def plan(self) -> Float[AnyArray, "n m"]:
        """The (n, m) matrix P, where Pᵢⱼ is the mass that goes from xᵢ to yⱼ.

        A dead atom has a row or a column of zeros.
        """

    @property
    @abc.abstractmethod
    def potentials(self) -> Potentials:
        """The dual potentials (f, g) at the atoms, with their free constant set by ∫ f dμ = ∫ g dν.

        Exact ones satisfy fᵢ + gⱼ ≤ c(xᵢ, yⱼ), with equality where Pᵢⱼ > 0. Entropic ones satisfy
        Pᵢⱼ = aᵢ bⱼ exp((fᵢ + gⱼ − c(xᵢ, yⱼ)) / ε). So do unbalanced ones, with the masses in a and
        b, and they have no free constant.
        """

    @property
    @abc.abstractmethod
    def cost(self) -> Float[AnyArray, ""]:
        """The cost Σᵢⱼ Pᵢⱼ c(xᵢ, yⱼ), without the entropy. For the default call it is W₂²."""

    @property
    @abc.abstractmethod
    def epsilon(self) -> Float[AnyArray, ""]:
        """The entropic regularisation ε, in the units of the cost. It is 0 for an exact plan."""

    @abc.abstractmethod
    def map(self, x: ArrayLike) -> Float[Array, "*k d"]:
        """Transport any points, by the barycentric projection of the plan.

        An entropic plan sends x to each yⱼ in proportion to bⱼ exp((gⱼ − c(x, yⱼ)) / ε). An exact
        plan sends x where it sends the nearest live atom of μ. The result is the mean of those
        destinations, with two exceptions among ott-jax's costs. For a strictly convex h(x − y), it
        is x − ∇h*(∇f(x)). For a cost of the angle, directions and lengths are averaged separately,
        so that a map between spheres lands on the sphere.

        Args:
            x: Points of shape (k, d), or one point of shape (d,). They need not be atoms of μ.

        Returns:
            The image of each point, in the space of ν.
        """

    def __repr__(self) -> str:
        n, m = self._sizes
        return f"Coupling({n} × {m} atoms, ε = {self.epsilon})"

    @property
    @abc.abstractmethod
    def _sizes(self) -> tuple[int, int]: ...


def balanced(f: AnyArray, g: AnyArray, a: AnyArray, b: AnyArray) -> Potentials:
    """Shift a constant from g to f so that ⟨f, a⟩ = ⟨g, b⟩."""
    constant = (b @ g - a @ f) / 2
    return Potentials(f + constant, g - constant)


def apply_to_points(
    images: Callable[[Float[Array, "k d"]], Array], x: ArrayLike, dim: int
) -> Array:
    """Check the argument of `Coupling.map`, and apply `images` to it as a matrix of rows."""
    x = float_array(x, "x")
    if x.ndim not in (1, 2) or x.shape[-1] != dim:
        raise ValueError(f"x must have shape (k, {dim}) or ({dim},), got {x.shape}.")
    y = images(jnp.atleast_2d(x))
    return y[0] if x.ndim == 1 else y
