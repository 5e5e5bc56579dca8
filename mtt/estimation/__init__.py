"""Densities and information, estimated by a network that ships already trained."""

from mtt.estimation import _saved as _saved
from mtt.estimation._columns import Bounds
from mtt.estimation._density import Density, density
from mtt.estimation._information import mutual_information
from mtt.estimation._network import DensityNetwork

__all__ = ["Bounds", "Density", "DensityNetwork", "density", "mutual_information"]
