"""The names under which this package's classes are saved and pickled. They must never change."""

from mtt.estimation._columns import Columns
from mtt.estimation._density import Density
from mtt.estimation._mixture import Mixture
from mtt.estimation._network import DensityNetwork
from mtt.estimation._origin import Precise
from mtt.estimation._whitening import Whitening
from mtt.saving import add_pickled, add_saved

add_saved("DensityNetwork", DensityNetwork, "width depth")

add_pickled("Density", Density)
add_pickled("DensityColumns", Columns)
add_pickled("GaussianMixture", Mixture)
add_pickled("Precise", Precise)
add_pickled("Whitening", Whitening)
