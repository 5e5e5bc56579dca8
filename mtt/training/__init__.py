"""Training, evaluating, saving and loading."""

from mtt.training._checkpoint import load, save
from mtt.training._evaluate import evaluate
from mtt.training._fit import FitResult, fit
from mtt.training._report import Report

__all__ = ["FitResult", "Report", "evaluate", "fit", "load", "save"]
