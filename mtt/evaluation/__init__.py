"""Predictions, their metrics, and reports."""

from mtt.evaluation._evaluate import evaluate
from mtt.evaluation._report import Report

__all__ = ["Report", "evaluate"]
