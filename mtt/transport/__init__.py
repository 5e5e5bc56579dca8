"""Distances and couplings between measures, and compression."""

from mtt.transport._compress import compress
from mtt.transport._costs import cost
from mtt.transport._coupling import Coupling
from mtt.transport._distances import (
    check_order,
    sinkhorn_divergence,
    sliced_wasserstein,
    wasserstein,
)
from mtt.transport._energy import energy_distance, self_pairing_bias
from mtt.transport._entropic_coupling import entropic_map
from mtt.transport._exact import has_pot
from mtt.transport._line import cumulative, sorted_atoms
from mtt.transport._rough import rough_plan
from mtt.transport._solving import optimal_transport
from mtt.transport._warning import ConvergenceWarning, Unconverged, report, watched

__all__ = [
    "ConvergenceWarning",
    "Coupling",
    "Unconverged",
    "check_order",
    "compress",
    "cost",
    "cumulative",
    "energy_distance",
    "entropic_map",
    "has_pot",
    "optimal_transport",
    "report",
    "rough_plan",
    "self_pairing_bias",
    "sinkhorn_divergence",
    "sliced_wasserstein",
    "sorted_atoms",
    "wasserstein",
    "watched",
]
