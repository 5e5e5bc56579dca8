"""Chooses the shares of the methods, by their errors on snapshots that they did not see.

With the shares s, the energy distance of the mixture is a quadratic form sᵀQs. So is the squared
error of its log-mass. Each held-out snapshot gives one Q of each kind.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial.distance import cdist

from mtt.sklearn._data._samples import Atoms
from mtt.sklearn._dynamics._flows import FIELD
from mtt.sklearn._dynamics._following import INTERPOLATION, NEAREST
from mtt.sklearn._dynamics._methods import LAWS, METHODS, Shares

Form = Float[np.ndarray, "methods methods"]

_PARTS = 10  # shares are multiples of a tenth
_MOST_ATOMS = 512
_TIE = 1e-9
# The nearest snapshot jumps in mid-gap, so its error at one time tells nothing of that at others.
_BLENDED = tuple(name for name in METHODS if name != NEAREST)


class Forms(NamedTuple):
    """The errors of any blend on one snapshot."""

    energy: Form
    mass: Form

    @classmethod
    def of(
        cls, predicted: Mapping[str, Atoms], true: Atoms, mass_errors: Mapping[str, float]
    ) -> "Forms":
        """Take each method's prediction for the same atoms, and its error in the log-mass."""
        rng = np.random.default_rng(0)
        rows = rng.permutation(len(predicted[FIELD].weights))[:_MOST_ATOMS]
        ours = [predicted[name].take(rows) for name in METHODS]
        ours = [Atoms(x, weights / max(weights.sum(), 1e-300)) for x, weights in ours]
        rows, weights = true.some(2 * _MOST_ATOMS, rng)
        to_truth = np.array([w @ cdist(x, true.points[rows]) @ weights for x, w in ours])
        between = np.zeros((len(ours), len(ours)))
        for i, j in itertools.combinations_with_replacement(range(len(ours)), 2):
            between[i, j] = between[j, i] = _between_other_atoms(ours[i], ours[j])
        errors = np.array([mass_errors[name] for name in METHODS])
        return cls(to_truth[:, None] + to_truth - between, np.outer(errors, errors))


def _between_other_atoms(a: Atoms, b: Atoms) -> float:
    """Return the mean distance from an atom under one method to another atom under the other."""
    pairs = np.outer(a.weights, b.weights)
    np.fill_diagonal(pairs, 0)
    return float((pairs * cdist(a.points, b.points)).sum() / max(pairs.sum(), 1e-300))


class Blend(NamedTuple):
    """The shares in the measure and in the mass, up to the last time of training and after it."""

    shares: Shares
    mass_shares: Shares
    later_shares: Shares
    later_mass_shares: Shares

    @classmethod
    def of(cls, forms: Sequence[Forms]) -> "Blend":
        """Choose the shares with the least error. With no evidence, trust both kinds of method."""
        if not forms:
            halves, law = {FIELD: 0.5, INTERPOLATION: 0.5}, {FIELD: 1.0}
            return cls(halves, halves, law, law)
        energy, mass = np.mean(forms, axis=0)
        return cls(*(_best(form, names) for names in (_BLENDED, LAWS) for form in (energy, mass)))

    @classmethod
    def of_one(cls, method: str) -> "Blend":
        """Return the blend in which one method has every share."""
        return cls(*[{method: 1.0}] * len(cls._fields))


def _best(form: Form, names: Sequence[str]) -> Shares:
    """Try all shares of these methods. In a tie, the earlier ones in the list get them."""
    places = [METHODS.index(name) for name in names]
    form = form[np.ix_(places, places)]
    is_sound = np.isfinite(form.diagonal())
    candidates = _all_shares(len(names))
    candidates = candidates[~candidates[:, ~is_sound].any(1)]
    errors = np.einsum("ci,ij,cj->c", candidates, np.nan_to_num(form, posinf=0), candidates)
    best = candidates[np.argmax(errors <= errors.min() + _TIE * abs(errors.min()))]
    return {name: float(share) for name, share in zip(names, best, strict=True) if share}


@functools.cache
def _all_shares(count: int) -> Float[np.ndarray, "candidates methods"]:
    choices = itertools.combinations_with_replacement(range(count), _PARTS)
    return np.array([np.bincount(choice, minlength=count) for choice in choices]) / _PARTS
