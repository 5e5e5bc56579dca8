"""Chooses each method's variant, calibrates it and blends all, from out-of-fold predictions.

See Wolpert, "Stacked generalization" (1992).
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mtt.sklearn._learning._calibration import Calibration, calibrated
from mtt.sklearn._learning._losses import Losses, loss_on
from mtt.sklearn._learning._problem import Candidate, Problem
from mtt.sklearn._maps._outputs import Outputs, spread_out_each

Chosen = Bool[np.ndarray, " examples"]

_ROUNDS = 8
_POOL = 4  # the best so many methods may enter a mean
_CAUTION = 10  # groups
_TIE = 0.02  # of the least loss
_TIE_GROUPS = 200  # more groups than this can tell closer losses apart
_EXACT = 1e-6  # of the prior's loss
_NEGLIGIBLE = 0.01  # of the prior's loss, so that a loss of 0 has a logarithm


class Member(NamedTuple):
    """One method of a blend, by its index, with its variant and its calibration."""

    method: int
    variant: int
    calibration: Calibration = Calibration()


class Stack(NamedTuple):
    """The members of a blend, and their weights."""

    members: list[Member]
    weights: Float[np.ndarray, "methods #k"]


class Stacker:
    """Fits a `Stack` to any of the scored examples, so that the others can judge it."""

    def __init__(self, problem: Problem, candidates: Sequence[Candidate]) -> None:
        """The last candidate is the prior."""
        self._examples = problem.scored
        self._candidates = candidates
        self._stands_for = problem.examples.count / problem.scored.count
        self._has_classes = problem.scored.schema.classes is not None
        self._moves_atoms = problem.moves_atoms
        self._loss = loss_on(problem.scored, problem.plan)
        # Only scores of classes are read again for each fold. Moved atoms would fill the memory.
        self._outputs = functools.lru_cache(None if self._has_classes else 3 * len(candidates))(
            lambda method, variant: problem.out_of_fold(candidates[method], variant)
        )
        self._losses: dict[tuple[Member, ...], Losses] = {}

    def fit(self, chosen: Chosen) -> Stack:
        """Make every choice from the chosen examples alone."""
        members = self.best_members(chosen)
        return Stack(members, self._best_weights(members, chosen))

    def outputs(self, stack: Stack) -> list[Outputs]:
        """Return the calibrated out-of-fold outputs of each method, and then those of the blend."""
        return [*map(self._outputs_of, stack.members), self._blended(stack)]

    def loss(self, outputs: Outputs) -> Float[np.ndarray, " examples"]:
        """Return each example's loss, summed over the columns."""
        return self._loss(outputs).sum(1)

    def losses_of(self, *members: Member) -> Losses:
        """Return the losses of the members' mean. A member may occur several times."""
        if members not in self._losses:
            counts = Counter(members)
            weights = np.array([*counts.values()])[:, None] / len(members)
            self._losses[members] = self._loss(self._blended(Stack([*counts], weights)))
        return self._losses[members]

    def mean(self, losses: Losses, chosen: Chosen) -> Float[np.ndarray, " k"]:
        """Average losses over the chosen examples."""
        return np.average(losses, 0, self._examples.weights * chosen)

    def variants(self, method: int, chosen: Chosen) -> list[Member]:
        """Return all the variants of a method, each calibrated on the chosen examples."""
        variants = range(len(self._candidates[method].by_fold[0]))
        return [Member(method, one, self._calibration(method, one, chosen)) for one in variants]

    def best_members(self, chosen: Chosen) -> list[Member]:
        """Return each method's first variant that is about as good as its best.

        The smoothest variants come first. One that fits more closely for no gain may fail badly
        once it is fitted again to all groups.
        """

        tie = _TIE * min(1, _TIE_GROUPS / self._independent(chosen))

        def first_good(method: int) -> Member:
            variants = self.variants(method, chosen)
            losses = np.array([self._criterion([one], chosen).sum() for one in variants])
            return variants[np.argmax(losses <= losses.min() + tie * abs(losses.min()))]

        return list(map(first_good, range(len(self._candidates))))

    def _independent(self, chosen: Chosen) -> int:
        """Count the chosen examples, with related ones as one."""
        return len(np.unique(self._examples.families[chosen]))

    def _blended(self, stack: Stack) -> Outputs:
        used = np.flatnonzero(stack.weights.any(1))
        weights, outputs = stack.weights[used], [self._outputs_of(stack.members[j]) for j in used]
        if self._moves_atoms and len(used) > 1:
            return spread_out_each(weights[:, 0], outputs, self._examples.inputs)
        return functools.reduce(np.add, map(np.multiply, weights, outputs))

    def _outputs_of(self, member: Member) -> Outputs:
        return member.calibration(self._outputs(member.method, member.variant))

    def _calibration(self, method: int, variant: int, chosen: Chosen) -> Calibration:
        if not self._has_classes:
            return Calibration()
        weights = self._examples.row_weights * chosen[self._examples.owners]
        live = np.flatnonzero(weights)
        counts = self._stands_for * weights[live] / weights[live].mean()
        return calibrated(self._outputs(method, variant)[live], self._examples.flat_y[live], counts)

    def _criterion(self, members: Sequence[Member], chosen: Chosen) -> Float[np.ndarray, " k"]:
        """Return what the choices minimise: the mean loss, or for measures the geometric mean.

        The losses of populations differ a hundredfold. In a plain mean, the few that no method can
        predict would decide, by chance, at the cost of all those that can be predicted.
        """
        losses = self.losses_of(*members)
        if self._examples.schema.kind != "measure":
            return self.mean(losses, chosen)
        of_prior = self.losses_of(Member(len(self._candidates) - 1, 0))
        floor = _NEGLIGIBLE * self.mean(of_prior, chosen).clip(1e-12)
        return floor * np.expm1(self.mean(np.log1p(losses.clip(0) / floor), chosen))

    def _best_weights(self, members: list[Member], chosen: Chosen) -> np.ndarray:
        """Choose a weighted mean of the methods, for each column that has a loss of its own."""
        # Among methods that are exact but for rounding, the first is the simplest.
        floors = _EXACT * np.abs(self._criterion(members[-1:], chosen))

        # Among few labels, the best method is partly the luckiest. So spread weights are favoured.
        is_label = self._examples.schema.kind == "label"
        caution = is_label * _CAUTION / self._independent(chosen)

        def weights(column: int) -> np.ndarray:
            def loss(methods: Sequence[int]) -> float:
                found = self._criterion([members[method] for method in sorted(methods)], chosen)
                shares = np.bincount(methods) / len(methods)
                return max(found[column] * (1 + caution * shares @ shares), floors[column])

            ranking = sorted(range(len(members)), key=lambda method: loss([method]))
            pool = [method for method in ranking if self._candidates[method].mixes][:_POOL]
            methods = min([ranking[:1], _greedy(pool, loss)], key=loss)
            return np.bincount(methods, minlength=len(members)) / len(methods)

        return np.transpose([weights(column) for column in range(len(floors))])


def _greedy(pool: list[int], loss: Callable[[Sequence[int]], float]) -> list[int]:
    """Add to the best method, again and again, the one that lowers the loss of the mean most.

    See Caruana et al., "Ensemble selection from libraries of models" (2004).
    """
    path = [pool[:1]]
    for _ in range(_ROUNDS - 1):
        path.append(min(([*path[-1], method] for method in pool), key=loss))
    return min(path, key=loss)
