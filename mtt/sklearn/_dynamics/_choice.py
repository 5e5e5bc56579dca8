"""Chooses the methods that predict, by their errors on snapshots that they did not see.

One method moves all the atoms. A mixture of methods can have a smaller energy distance, but it gets
that by hedging: each method puts a copy of a cluster where it expects the cluster to be.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mtt.sklearn._data._samples import Atoms, concatenated
from mtt.sklearn._dynamics._flows import FIELD, FLOWS
from mtt.sklearn._dynamics._following import INTERPOLATION, NEAREST
from mtt.sklearn._dynamics._methods import LAWS, METHODS
from mtt.sklearn._learning._baselines import NO_CHANGE
from mtt.sklearn._scores._populations import MOST_ATOMS, energy_distances

# The nearest snapshot jumps in mid-gap, so its error at one time tells nothing of that at others.
_CANDIDATES = tuple(name for name in METHODS if name != NEAREST)


class Losses(NamedTuple):
    """Each method's errors on one snapshot."""

    energy: dict[str, float]
    mass: dict[str, float]
    chance: float  # roughly the most energy distance that the samples' noise alone would cause

    @classmethod
    def of(
        cls, predicted: Mapping[str, Atoms], true: Atoms, log_mass_errors: Mapping[str, float]
    ) -> "Losses":
        """Score the predictions. One that is not finite is infinitely wrong."""
        samples = true, predicted[NO_CHANGE]
        fewest = min(MOST_ATOMS, *(1 / (x.weights @ x.weights) for x in samples))
        variance = true.weights @ np.square(true.points - true.weights @ true.points).sum(1)
        chance = 6 * np.sqrt(2 * variance) / fewest  # the 98th percentile for two equal clusters
        losses = cls(dict.fromkeys(predicted, np.inf), dict.fromkeys(predicted, np.inf), chance)
        target = concatenated([true])
        for name, atoms in predicted.items():
            if all(np.isfinite(part).all() for part in (*atoms, log_mass_errors[name])):
                losses.energy[name] = energy_distances(concatenated([atoms]), target).item()
                losses.mass[name] = log_mass_errors[name] ** 2
        return losses


class Pair(NamedTuple):
    """The method that predicts the measure, and the one that predicts its total mass."""

    measure: str
    mass: str

    @classmethod
    def best(cls, losses: Sequence[Losses], names: Sequence[str], has_masses: bool) -> "Pair":
        """Choose among these methods. If the masses tie, one method predicts both.

        A simple method explains growth by moving atoms between clusters, which no snapshot can
        show. So with masses, it must halve a flow's error, by more than chance.
        """

        def error(name: str) -> float:
            energy = sum(x.energy[name] for x in losses)
            if has_masses and name not in FLOWS:
                return 2 * max(energy, 0) + sum(x.chance for x in losses)
            return energy

        measure = min(names, key=error)
        mass = min((measure, *names), key=lambda name: sum(x.mass[name] for x in losses))
        return cls(measure, mass)


class Choice(NamedTuple):
    """The methods up to the last time of training, those after it, and the better flow."""

    within: Pair
    later: Pair
    flow: str

    @classmethod
    def of(cls, losses: Sequence[Losses], has_masses: bool) -> "Choice":
        """With no evidence, interpolate, unless there is growth, which only a flow can place."""
        if not losses:
            within = Pair(FIELD if has_masses else INTERPOLATION, INTERPOLATION)
            return cls(within, Pair(FIELD, FIELD), FIELD)
        within, later, flow = (Pair.best(losses, x, has_masses) for x in (_CANDIDATES, LAWS, FLOWS))
        return cls(within, later, flow.measure)

    @property
    def shares(self) -> dict[str, float]:
        """The choice as a blend, which is how a `Comparison` shows it."""
        return {self.within.measure: 1.0}
