"""Reads a table, has an estimator learn from it, and keeps the result in a run folder."""

from mtt.runs._evaluate import evaluate_table
from mtt.runs._fit import fit_table
from mtt.runs._predict import predict_table
from mtt.runs._question import several_labels

__all__ = ["evaluate_table", "fit_table", "predict_table", "several_labels"]
