"""Lines a model's prediction up with the target, scores it, and reports the metrics."""

from mtt.evaluation import _saved as _saved
from mtt.evaluation._at_atoms import at_atoms
from mtt.evaluation._evaluate import evaluate, evaluation_key
from mtt.evaluation._faults import FAULTS, Code, array_fault, measure_fault, refusal, target_fault
from mtt.evaluation._other_methods import measure_pairs
from mtt.evaluation._outcome import (
    MeasurePair,
    Predictor,
    Rows,
    check_model,
    check_task,
    for_example,
    predict,
)
from mtt.evaluation._places import geometry_of, in_flat_space
from mtt.evaluation._prediction import Numbers, Prediction
from mtt.evaluation._relative import relative_l2
from mtt.evaluation._report import Report

__all__ = [
    "FAULTS",
    "Code",
    "MeasurePair",
    "Numbers",
    "Prediction",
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
    "geometry_of",
    "in_flat_space",
    "measure_fault",
    "measure_pairs",
    "predict",
    "refusal",
    "relative_l2",
    "target_fault",
]
