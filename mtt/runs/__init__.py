"""From a table to a trained model in a run folder, and from there to predictions."""

from mtt.runs import _saved as _saved
from mtt.runs._comparison import Comparison
from mtt.runs._data import Data
from mtt.runs._fit import fit_table
from mtt.runs._model import body_of, in_users_units
from mtt.runs._plan import choose, space_for
from mtt.runs._predict import outputs_at_atoms
from mtt.runs._question import Question, several_labels
from mtt.runs._request import Request
from mtt.runs._tasks import scaled
from mtt.runs._training import train
from mtt.runs._use import evaluate_table, predict_table

__all__ = [
    "Comparison",
    "Data",
    "Question",
    "Request",
    "body_of",
    "choose",
    "evaluate_table",
    "fit_table",
    "in_users_units",
    "outputs_at_atoms",
    "predict_table",
    "scaled",
    "several_labels",
    "space_for",
    "train",
]
