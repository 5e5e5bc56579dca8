"""From each method's scores to a `Comparison` with its verdict."""

from typing import NamedTuple

import numpy as np

from mtt.measure import Ragged
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._maps._moved import Moved
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._scores._verdict import (
    TRANSFORMER,
    Errors,
    judged,
)

# In the user's units: measures, or else a row of numbers or of logits for each label or atom.
Predictions = Ragged | list[Moved] | np.ndarray


class Score(NamedTuple):
    """One method's figures, and each example's errors on those that decide."""

    figures: dict[str, float]
    errors: Errors


def comparison_of(
    examples: Examples, scores: dict[str, Score], notes: list[str], shares: dict[str, float]
) -> Comparison:
    """Set the scores side by side, with the reasons for the verdict before the notes."""
    figures = {method: score.figures for method, score in scores.items()}
    weights = examples.weights / examples.weights.mean()
    errors = {
        method: {name: weights * each for name, each in score.errors.items()}
        for method, score in scores.items()
    }
    verdict, reasons = judged(errors, examples.families, figures[TRANSFORMER].get("spread"))
    return Comparison(figures, examples.count, [*reasons, *notes], verdict, {}, shares)
