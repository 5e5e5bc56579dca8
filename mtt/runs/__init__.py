"""From a table to a trained model in a run folder, and from there to predictions."""

from mtt.runs._comparison import Comparison
from mtt.runs._fit import fit_table
from mtt.runs._use import evaluate_table, predict_table

__all__ = ["Comparison", "evaluate_table", "fit_table", "predict_table"]
