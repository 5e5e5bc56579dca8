"""Effects: how much the mean of each column changes from an input to its target.

The means themselves are nearly the same before and after most treatments, so a correlation of
means would be won by predicting no change.
"""

import numpy as np
from jaxtyping import Float

from mtt.measure import Indices, Ragged
from mtt.sklearn._data._samples import Samples
from mtt.sklearn._maps._moved import Moved

Effect = Float[np.ndarray, " d"]

EFFECT_CORRELATION = "effect correlation"
FEWEST_COLUMNS = 3  # any two points lie on a line
TOP_COLUMNS = 50
_ROUNDING = 1e-4  # of the true effects


def true_effect(inputs: Samples, targets: Samples, group: int) -> Effect:
    """Return the change from one input to its target."""
    return targets.groups[group].mean() - inputs.groups[group].mean()


def predicted_effect(inputs: Samples, predicted: Ragged | list[Moved], group: int) -> Effect:
    """Return the change from one input to its prediction."""
    if isinstance(predicted, list):
        return predicted[group].effect
    rows = predicted.span(group)
    return predicted.shares[rows] @ predicted.points[rows] - inputs.groups[group].mean()


def most_changed(effect: Effect, count: int = TOP_COLUMNS) -> Indices:
    """Return the columns with the largest effects, of either sign, from the largest down."""
    return np.argsort(-np.abs(effect), kind="stable")[:count]


def effect_correlation(predicted: Effect, true: Effect) -> float:
    """Return Pearson's correlation on the columns that truly change most, or 0 if there is none."""
    columns = most_changed(true)
    predicted, true = predicted[columns], true[columns]
    if not true.std() or predicted.std() <= _ROUNDING * true.std():
        return 0.0
    return float(np.corrcoef(predicted, true)[0, 1])
