"""Distances between measures, and compression."""

from mtt.transport._compress import compress
from mtt.transport._distances import sinkhorn_divergence, sliced_wasserstein, wasserstein
from mtt.transport._warning import ConvergenceWarning

__all__ = [
    "ConvergenceWarning",
    "compress",
    "sinkhorn_divergence",
    "sliced_wasserstein",
    "wasserstein",
]
