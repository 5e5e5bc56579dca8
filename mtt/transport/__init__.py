"""Distances between measures."""

from mtt.transport._distances import sinkhorn_divergence, sliced_wasserstein, wasserstein
from mtt.transport._warning import ConvergenceWarning

__all__ = ["ConvergenceWarning", "sinkhorn_divergence", "sliced_wasserstein", "wasserstein"]
