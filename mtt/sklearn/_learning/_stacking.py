"""Chooses each method's variant, calibrates it and blends all, from out-of-fold predictions.

See Wolpert, "Stacked generalization" (1992).
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import minimize
from scipy.special import softmax

from mtt.maps import InContextMap
from mtt.sklearn._data._examples import one_hot, stratified
from mtt.sklearn._learning._losses import Losses, cross_entropy, loss_on
from mtt.sklearn._learning._problem import Candidate, Problem
from mtt.sklearn._maps._blend import Blend, Tempered, tempered
from mtt.sklearn._maps._outputs import Outputs

Chosen = Bool[np.ndarray, " examples"]

_ROUNDS = 8
_POOL = 4  # the best so many methods may enter a mean
_EXACT = 1e-6  # of the prior's loss
_CALIBRATED_ROWS = 10_000
_BIAS_PENALTY = 0.01  # it keeps the logit of a class without examples finite


class Combination(NamedTuple):
    """The outputs bias + Σⱼ weightsⱼ · outputsⱼ."""

    weights: Float[np.ndarray, "methods #k"]
    bias: Float[np.ndarray, " #k"] = np.zeros(1)

    def __call__(self, outputs: Sequence[Outputs]) -> Outputs:
        """Combine the outputs of the methods."""
        pairs = zip(self.weights, outputs, strict=True)
        terms = (weight * output for weight, output in pairs if weight.any())
        return functools.reduce(np.add, terms, self.bias + np.zeros_like(outputs[0]))


class Calibration(NamedTuple):
    """What one method's outputs pass through. By default they stay as they are."""

    linear: Combination = Combination(np.ones((1, 1)))
    unit: float | None = None  # in which the scores of classes are tempered first

    def __call__(self, outputs: Outputs) -> Outputs:
        """Calibrate outputs."""
        if self.unit is not None:
            outputs = np.asarray(tempered(outputs, self.unit))
        return self.linear([outputs])

    def after(self, gamma: InContextMap) -> InContextMap:
        """Return the map whose outputs are those of `gamma`, calibrated."""
        if self.unit is not None:
            gamma = Tempered(gamma, np.array(self.unit))
        return Blend.of([gamma], *self.linear)


class Stack(NamedTuple):
    """For each method its variant and its calibration, and then the blend of all."""

    variants: list[int]
    calibrations: list[Calibration]
    blend: Combination


class Stacker:
    """Fits a `Stack` to any of the scored examples, so that the others can judge it."""

    def __init__(self, problem: Problem, candidates: Sequence[Candidate], scored: Chosen) -> None:
        """Only the examples that are `scored` ever count."""
        self._examples = problem.scored
        self._candidates = candidates
        self._scored = scored
        self._stands_for = problem.examples.count / problem.scored.count
        self._loss = loss_on(problem.scored, problem.plan)
        self._outputs = functools.lru_cache(3 * len(candidates))(
            lambda method, variant: problem.out_of_fold(candidates[method], variant)
        )
        self._losses_of_mean = functools.cache(self._losses_of_mean)
        self.losses = [
            np.array([self._losses_of(method, variant) for variant in range(len(one.by_fold[0]))])
            for method, one in enumerate(candidates)
        ]

    def mean(self, losses: Losses, chosen: Chosen) -> Float[np.ndarray, " k"]:
        """Average losses over the chosen examples."""
        return np.average(losses, 0, self._examples.weights * (chosen & self._scored))

    def variants(self, chosen: Chosen) -> list[int]:
        """Return the best variant of each method on the chosen examples."""
        return [
            int(np.argmin([self.mean(variant, chosen).sum() for variant in method]))
            for method in self.losses
        ]

    def fit(self, chosen: Chosen) -> Stack:
        """Make every choice from the chosen examples alone."""
        variants = self.variants(chosen)
        outputs = [self._outputs(*pair) for pair in enumerate(variants)]
        calibrations = [self._calibration(one, chosen) for one in outputs]
        if self._examples.schema.classes is None:
            return Stack(variants, calibrations, self._best_mean(variants, chosen))
        logits = [calibrate(one) for calibrate, one in zip(calibrations, outputs, strict=True)]
        return Stack(variants, calibrations, self._logistic(logits, chosen))

    def outputs(self, stack: Stack) -> list[Outputs]:
        """Return the calibrated out-of-fold outputs of each method, and then those of the blend."""
        pairs = zip(stack.calibrations, enumerate(stack.variants), strict=True)
        outputs = [calibrate(self._outputs(*pair)) for calibrate, pair in pairs]
        return [*outputs, stack.blend(outputs)]

    def loss(self, outputs: Outputs) -> Float[np.ndarray, " examples"]:
        """Return each example's loss, summed over the columns."""
        return self._loss(outputs).sum(1)

    def _losses_of(self, method: int, variant: int) -> Losses:
        outputs = self._outputs(method, variant)
        return self._loss(self._calibration(outputs, self._scored)(outputs))

    def _calibration(self, outputs: Outputs, chosen: Chosen) -> Calibration:
        """Turn the scores of classes into logits. Any other output stays as it is."""
        if self._examples.schema.classes is None:
            return Calibration()
        unit = float(np.abs(outputs - outputs.mean(1, keepdims=True)).mean()) + 1e-6
        scores = np.asarray(tempered(outputs, unit))
        deviation = 2 * np.sqrt(scores.var(0).mean()) + 1e-3  # of the log-odds, for two classes
        weights, bias = self._logistic([scores / deviation], chosen)
        return Calibration(Combination(weights / deviation, bias), unit)

    def _logistic(self, scores: Sequence[Outputs], chosen: Chosen) -> Combination:
        """Fit a logistic regression with one weight for each method, which is not negative."""
        examples, count = self._examples, len(scores)
        weights = examples.row_weights * (chosen & self._scored)[examples.owners]
        live = np.flatnonzero(weights)
        some, factors = stratified(examples.flat_y[live], _CALIBRATED_ROWS)
        rows = live[some]
        # Beside the penalty, a row counts for as many as it stands for.
        weights = self._stands_for * factors * weights[rows] / weights[live].mean()
        y = examples.flat_y[rows]
        x = np.stack([one[rows] for one in scores], axis=-1)
        centre = x.mean(0)
        x = x - centre
        penalties = np.r_[np.ones(count), np.full(len(centre), _BIAS_PENALTY)]

        def loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
            logits = x @ theta[:count] + theta[count:]
            residuals = weights[:, None] * (softmax(logits, 1) - one_hot(y, len(centre)))
            gradient = np.r_[np.tensordot(residuals, x), residuals.sum(0)] + penalties * theta
            return weights @ cross_entropy(logits, y) + penalties @ theta**2 / 2, gradient

        bounds = [(0, None)] * count + [(None, None)] * len(centre)
        theta = minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds).x
        return Combination(theta[:count, None], theta[count:] - centre @ theta[:count])

    def _best_mean(self, variants: list[int], chosen: Chosen) -> Combination:
        """Choose a weighted mean of the methods, for each column that has a loss of its own."""
        alone = np.array([self.mean(self.losses[m][v], chosen) for m, v in enumerate(variants)])
        # Among methods that are exact but for rounding, the first is the simplest.
        floors = _EXACT * np.abs(alone[-1])
        alone = np.maximum(alone, floors)
        mixes = [candidate.mixes for candidate in self._candidates]

        def shares(column: int) -> np.ndarray:
            def loss(methods: Sequence[int]) -> float:
                members = tuple((method, variants[method]) for method in sorted(methods))
                return max(self.mean(self._losses_of_mean(members), chosen)[column], floors[column])

            ranking = np.argsort(alone[:, column], kind="stable").tolist()
            mean = _greedy([method for method in ranking if mixes[method]][:_POOL], loss)
            methods = min([ranking[:1], mean], key=loss)
            return np.bincount(methods, minlength=len(variants)) / len(methods)

        return Combination(np.transpose([shares(column) for column in range(alone.shape[1])]))

    def _losses_of_mean(self, members: tuple[tuple[int, int], ...]) -> Losses:
        counts = {member: members.count(member) for member in members}
        total = sum(count * self._outputs(*member) for member, count in counts.items())
        return self._loss(np.divide(total, len(members)))


def _greedy(pool: list[int], loss: Callable[[Sequence[int]], float]) -> list[int]:
    """Add to the best method, again and again, the one that lowers the loss of the mean most.

    See Caruana et al., "Ensemble selection from libraries of models" (2004).
    """
    path = [pool[:1]]
    for _ in range(_ROUNDS - 1):
        path.append(min(([*path[-1], method] for method in pool), key=loss))
    return min(path, key=loss)
