"""Turns a method's scores of the classes into logits that mean what they say.

See Platt, "Probabilistic outputs for support vector machines" (1999).
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import minimize
from scipy.special import log_softmax

from mtt.maps import InContextMap
from mtt.sklearn._data._examples import one_hot, stratified
from mtt.sklearn._maps._blend import Blend, Tempered, tempered
from mtt.sklearn._maps._outputs import Outputs

_MOST_ROWS = 10_000
_SLOPE_PENALTY = 0.3
_BIAS_PENALTY = 0.01  # it keeps the logit of a class without examples finite
_DOUBTED = 0.5  # so many examples of the lightest class are taken to have the wrong label


class Calibration(NamedTuple):
    """The map scores ↦ slope · scores + bias. By default the scores stay as they are."""

    slope: float = 1.0
    bias: tuple[float, ...] = (0.0,)
    unit: float | None = None  # in which the scores are tempered first

    def __call__(self, scores: Outputs) -> Outputs:
        """Calibrate a method's outputs."""
        if self.unit is not None:
            scores = np.asarray(tempered(scores, self.unit))
        return self.slope * scores + self.bias

    def after(self, gamma: InContextMap) -> InContextMap:
        """Return the map whose outputs are those of `gamma`, calibrated."""
        if self.unit is not None:
            gamma = Tempered(gamma, np.array(self.unit))
        return Blend.of([gamma], np.array([[self.slope]]), np.array(self.bias))


def calibrated(
    scores: Outputs, classes: Int[np.ndarray, " rows"], counts: Float[np.ndarray, " rows"]
) -> Calibration:
    """Fit a logistic regression with one slope, which is not negative.

    Args:
        scores: A method's out-of-fold scores.
        classes: The true class of each row.
        counts: How many examples each row stands for.
    """
    rows, factors = stratified(classes, _MOST_ROWS)
    scores, counts = scores[rows], factors * counts[rows]
    wanted = _smoothed(one_hot(classes[rows], scores.shape[1]), counts)

    unit = float(np.abs(scores - scores.mean(1, keepdims=True)).mean()) + 1e-6
    scores = np.asarray(tempered(scores, unit))
    centre = scores.mean(0)
    deviation = 2 * np.sqrt(scores.var(0).mean()) + 1e-3  # of the log-odds, for two classes
    x = (scores - centre) / deviation
    penalties = np.r_[_SLOPE_PENALTY, np.full(len(centre), _BIAS_PENALTY)]

    def loss_and_gradient(theta: np.ndarray) -> tuple[float, np.ndarray]:
        log_chances = log_softmax(theta[0] * x + theta[1:], 1)
        loss = penalties @ theta**2 / 2 - counts @ (wanted * log_chances).sum(1)
        residuals = counts[:, None] * (np.exp(log_chances) - wanted)
        return loss, penalties * theta + np.r_[np.vdot(residuals, x), residuals.sum(0)]

    bounds = [(0, None)] + [(None, None)] * len(centre)
    theta = minimize(loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    slope = theta[0] / deviation
    return Calibration(slope, tuple(theta[1:] - slope * centre), unit)


def _smoothed(
    labels: Float[np.ndarray, "rows k"], counts: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, "rows k"]:
    """Move a little of each label to the other classes, so that few examples give no certainty."""
    totals = labels @ (counts @ labels)  # of each row's class
    # Each class gives up about the same weight, so their frequencies stay as they are.
    moved = _DOUBTED * (totals / (labels @ labels.sum(0))).min()
    doubts = moved / (totals + 2 * moved)
    others = (1 - labels) / (labels.shape[1] - 1)
    return labels + doubts[:, None] * (others - labels)
