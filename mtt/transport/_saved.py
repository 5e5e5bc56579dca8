"""The names under which this package's classes are pickled. They must never change."""

from mtt.saving import add_pickled
from mtt.transport._compress import Compression
from mtt.transport._coupling import Potentials
from mtt.transport._exact._coupling import ExactCoupling
from mtt.transport._geodesic import CouplingOfPlaces, GeodesicCost
from mtt.transport._ground_cost import CustomCost, SquaredEuclidean
from mtt.transport._sinkhorn._coupling import EntropicCoupling
from mtt.transport._unbalanced import UnbalancedCoupling

add_pickled("UnbalancedCoupling", UnbalancedCoupling)
add_pickled("Compression", Compression)
add_pickled("Potentials", Potentials)
add_pickled("ExactCoupling", ExactCoupling)
add_pickled("EntropicCoupling", EntropicCoupling)
add_pickled("SquaredEuclidean", SquaredEuclidean)
add_pickled("CustomCost", CustomCost)
add_pickled("GeodesicCost", GeodesicCost)
add_pickled("CouplingOfPlaces", CouplingOfPlaces)
