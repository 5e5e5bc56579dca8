"""Probability measures with finitely many atoms."""

from mtt.measure._batches import mixture, stack
from mtt.measure._measure import Measure

__all__ = ["Measure", "mixture", "stack"]
