"""Fits column transport, and chooses its share in the mean effect from out-of-fold predictions."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mtt._util import dense
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._data._samples import Atoms
from mtt.sklearn._learning._folds import Folds
from mtt.sklearn._maps._reduction import ColumnTransport, Reduction

Effects = Float[np.ndarray, "examples d"]  # in the units of the reduction
Chosen = Bool[np.ndarray, " examples"]

_MOST_ENTRIES = 2 * 10**7  # examples times columns, as each example's numbers are kept
_QUANTILES = 512
_POWERS = 2.0, 4.0, 8.0
_SHARES = np.linspace(0, 1, 5)


class Setting(NamedTuple):
    """A fitted column transport, and how much it counts."""

    transport: ColumnTransport | None = None
    share: float = 0.0


def is_affordable(examples: Examples) -> bool:
    """Tell whether the numbers of all these examples may be kept."""
    return examples.count * examples.inputs.dim <= _MOST_ENTRIES


def variants(examples: Examples, reduction: Reduction) -> list[ColumnTransport]:
    """Fit the method in all its variants, the smoothest first. They share their arrays."""
    means, after = (
        np.array([reduction.standardised(atoms.mean()) for atoms in side.groups], "f")
        for side in (examples.inputs, examples.y)
    )
    slopes = np.array(list(map(_slopes, examples.inputs.groups, examples.y.groups)), "f")
    arrays = means, after - means, slopes, examples.given, examples.weights

    is_number, deviations = examples.schema.number_columns, examples.given.std(0)
    # A class must match before any number counts.
    by_all = np.where(is_number, 1 / np.where(deviations > 0, deviations, 1), 1e3)
    choices = [by_all * ~is_number, by_all] if is_number.any() else [by_all]
    return [ColumnTransport(*arrays, *pair) for pair in itertools.product(choices, _POWERS)]


def _slopes(before: Atoms, after: Atoms) -> Float[np.ndarray, " d"]:
    """Regress each column's displacement under optimal transport on where it started.

    The slope is kept at or below 0. A difference between two populations may then shrink under
    the treatment, but never grows, so that no prediction is extrapolated.
    """
    count = min(max(len(before.weights), len(after.weights)), _QUANTILES)
    x, y = (np.sort(dense(side.points[side.evenly(count)]), 0) for side in (before, after))
    x, y = x - x.mean(0), y - y.mean(0)
    variances, covariances = (np.einsum("nd,nd->d", x, other) for other in (x, y))
    is_constant = x[0] == x[-1]
    ratios = np.divide(covariances, variances, out=np.ones_like(variances), where=~is_constant)
    return np.clip(ratios - 1, -1, 0)


def without(transport: ColumnTransport, held_out: Chosen) -> ColumnTransport:
    """Return the method as it is fitted without some of its examples."""
    means, effects, slopes = transport.means, transport.effects, transport.slopes
    weights = transport.weights * ~held_out
    return ColumnTransport(
        means, effects, slopes, transport.conditions, weights, transport.factors, transport.power
    )


def chooser(
    transports: list[ColumnTransport], folds: Folds, of_blend: Effects
) -> Callable[[Chosen], Setting]:
    """Return the function that chooses the variant and the share from some examples alone.

    It minimises the geometric mean of the squared errors of the out-of-fold effects.

    Args:
        transports: The variants, fitted to all the examples.
        folds: The fold of each example.
        of_blend: The out-of-fold effects that the blend of the other methods predicts.
    """
    true, weights = np.asarray(transports[0].effects), np.asarray(transports[0].weights)
    settings, errors = [], []
    for transport in transports:
        own = np.empty_like(of_blend)
        for held_out in (folds == fold for fold in np.unique(folds)):
            fitted = without(transport, held_out)
            own[held_out] = fitted(transport.means[held_out], transport.conditions[held_out])
        for share in _SHARES:
            settings.append(Setting(transport, float(share)))
            errors.append(np.square(share * own + (1 - share) * of_blend - true).sum(1))
    logarithms = np.log(np.array(errors, float) + 1e-30)
    return lambda chosen: settings[int(np.argmin(logarithms @ (weights * chosen)))]
