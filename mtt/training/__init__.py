"""`fit`, its objectives and optimisers, and resuming."""

from mtt.training._fit import FitResult, fit

__all__ = ["FitResult", "fit"]
