"""Transport between places on a torus or on the sphere, and between points that carry features."""

import dataclasses
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mtt._util import BLOCK, AnyArray, in_blocks
from mtt.measure import Geometry, Measure, check_measure
from mtt.transport._costs import Columns, Point, Points, Scalar, power
from mtt.transport._coupling import Coupling, Potentials, apply_to_points
from mtt.transport._pair import check_pair


def places_in(geometry: Geometry, mu: Measure, nu: Measure) -> tuple[Measure, Measure]:
    """Check two measures, and return the measures of their places."""
    check_measure(mu)
    check_measure(nu, "nu")
    mu, nu = geometry.places_of(mu), geometry.places_of(nu)
    check_pair(mu, nu)
    return mu, nu


def flat_places_in(geometry: Geometry, mu: Measure, nu: Measure) -> tuple[Measure, Measure]:
    """Return the measures of the places, embedded in a flat space where distances are chords."""
    mu, nu = places_in(geometry, mu, nu)
    if not geometry.is_curved:
        return mu, nu
    mu, nu = (rho.with_points(geometry.embedded(rho.points)) for rho in (mu, nu))
    return mu, nu


@final
@dataclasses.dataclass(frozen=True)
class GeodesicCost:
    """The cost (distance(x, y) / unit)^p, along the shortest path between two places."""

    geometry: Geometry
    p: float = 2
    unit: float = 1

    def __call__(self, x: Point, y: Point) -> Scalar:
        return power(self.geometry.distance(x, y) / self.unit, self.p)

    def barycentre(self, x: Point, shares: Columns, y: Points) -> Point:
        """Move x by the mean of the displacements that lead to its destinations."""
        steps = self.geometry.displacement(jnp.broadcast_to(x, y.shape), y)
        end, _ = self.geometry.geodesic(x, shares @ steps)
        return end


@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CouplingOfPlaces(Coupling):
    """A coupling of the places of two measures, whose map carries a point's features along."""

    _of_places: Coupling
    _source: Measure
    _geometry: Geometry = dataclasses.field(metadata={"static": True})
    _is_exact: bool = dataclasses.field(metadata={"static": True})

    @property
    def plan(self) -> Float[AnyArray, "n m"]:
        return self._of_places.plan

    @property
    def potentials(self) -> Potentials:
        return self._of_places.potentials

    @property
    def cost(self) -> Float[AnyArray, ""]:
        return self._of_places.cost

    @property
    def epsilon(self) -> Float[AnyArray, ""]:
        return self._of_places.epsilon

    def map(self, x: ArrayLike) -> Float[Array, "*k d"]:
        return apply_to_points(self._images, x, self._source.dim)

    @property
    def _sizes(self) -> tuple[int, int]:
        return self._of_places._sizes

    def _images(self, x: Points) -> Points:
        places, features = self._geometry.split(x)
        if self._is_exact and self._geometry.is_curved:  # whose own idea of "nearest" is flat
            places = in_blocks(self._nearest_atom, BLOCK // self._source.size, places)
        return jnp.hstack([self._of_places.map(places), features])

    def _nearest_atom(self, x: Point) -> Point:
        places, _ = self._geometry.split(self._source.points)
        distances = self._geometry.distance(x, places)
        return places[jnp.where(self._source.weights > 0, distances, jnp.inf).argmin()]
