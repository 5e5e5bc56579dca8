"""Optimal transport between measures: distances, couplings and compression.

Each public function has a module of its name. They draw on three solvers: `_line` sorts, `_exact`
calls POT's network simplex on the host, and `_sinkhorn` runs ott-jax inside a JAX program.
"""

from mtt.transport import _saved as _saved
from mtt.transport._compress import compress
from mtt.transport._convergence import ConvergenceWarning, Unconverged, report, watched
from mtt.transport._costs import squared_distance
from mtt.transport._coupling import Coupling
from mtt.transport._divergence import sinkhorn_divergence
from mtt.transport._energy import energy_distance, energy_of_weighted_sample, self_pairing_bias
from mtt.transport._exact import has_pot
from mtt.transport._geodesic import flat_places_in
from mtt.transport._line import cumulative, sorted_atoms
from mtt.transport._optimal_transport import optimal_transport
from mtt.transport._pair import check_order
from mtt.transport._rough import rough_plan
from mtt.transport._sinkhorn._coupling import entropic_map
from mtt.transport._sliced import sliced_wasserstein
from mtt.transport._unbalanced import rough_unbalanced_plan
from mtt.transport._wasserstein import wasserstein

__all__ = [
    "ConvergenceWarning",
    "Coupling",
    "Unconverged",
    "check_order",
    "compress",
    "cumulative",
    "energy_distance",
    "energy_of_weighted_sample",
    "entropic_map",
    "flat_places_in",
    "has_pot",
    "optimal_transport",
    "report",
    "rough_plan",
    "rough_unbalanced_plan",
    "self_pairing_bias",
    "sinkhorn_divergence",
    "sliced_wasserstein",
    "sorted_atoms",
    "squared_distance",
    "wasserstein",
    "watched",
]
