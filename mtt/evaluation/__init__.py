"""Predictions, their metrics, and reports."""

from mtt.evaluation._at_atoms import at_atoms
from mtt.evaluation._evaluate import evaluate, evaluation_key
from mtt.evaluation._faults import FAULTS, Code, array_fault, measure_fault, refusal, target_fault
from mtt.evaluation._outcome import (
    Measures,
    Predictor,
    Rows,
    check_model,
    check_task,
    for_example,
    run,
)
from mtt.evaluation._predictions import outcomes_of_predictions
from mtt.evaluation._report import Report

__all__ = [
    "FAULTS",
    "Code",
    "Measures",
    "Predictor",
    "Report",
    "Rows",
    "array_fault",
    "at_atoms",
    "check_model",
    "check_task",
    "evaluate",
    "evaluation_key",
    "for_example",
    "measure_fault",
    "outcomes_of_predictions",
    "refusal",
    "run",
    "target_fault",
]
