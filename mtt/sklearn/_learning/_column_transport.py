"""Fits column transport, and chooses its shares in the mean effect from out-of-fold predictions."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtt._util import dense
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._data._samples import Atoms
from mtt.sklearn._learning._folds import Folds
from mtt.sklearn._learning._stacking import Chosen
from mtt.sklearn._maps._reduction import ColumnTransport, Reduction, Shares

Effects = Float[np.ndarray, "examples d"]  # in the units of the reduction

_MOST_ENTRIES = 2 * 10**7  # examples times columns, as each example's numbers are kept
_QUANTILES = 512
_POWERS = 2.0, 4.0, 8.0
_SHARES = 0.0, 0.25, 0.5, 0.75, 1.0


class Setting(NamedTuple):
    """A fitted column transport, and how much it counts."""

    transport: ColumnTransport
    shares: Shares


def is_affordable(examples: Examples) -> bool:
    """Tell whether the numbers of all these examples may be kept."""
    return examples.count * examples.inputs.dim <= _MOST_ENTRIES


def variants(examples: Examples, reduction: Reduction, with_slopes: bool) -> list[ColumnTransport]:
    """Fit the method in all its variants, the smoothest first. They share their arrays."""
    means, after = (
        np.array([reduction.standardised(atoms.mean()) for atoms in side.groups], "f")
        for side in (examples.inputs, examples.y)
    )
    slopes = np.zeros_like(means)
    if with_slopes:
        slopes[:] = list(map(_slopes, examples.inputs.groups, examples.y.groups))

    def error_of_mean(atoms: Atoms) -> float:
        return float(
            (atoms.weights @ atoms.weights) * (atoms.variances() / reduction.units**2).sum()
        )

    noise = np.add(examples.inputs.of_each(error_of_mean), examples.y.of_each(error_of_mean))
    arrays = means, after - means, slopes, examples.given, examples.weights, noise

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
    arrays = transport.means, transport.effects, transport.slopes, transport.conditions
    weights = transport.weights * ~held_out
    return ColumnTransport(*arrays, weights, transport.noise, transport.factors, transport.power)


def chooser(
    transports: list[ColumnTransport],
    folds: Folds,
    of_folds: list[Reduction],
    mean_moves: Float[np.ndarray, "examples k"],
    keeps_moves: bool,
) -> Callable[[Chosen], Setting]:
    """Return the function that chooses the variant and the shares from some examples alone.

    It minimises the geometric mean of the squared errors of the out-of-fold effects.

    Args:
        transports: The variants, fitted to all the examples.
        folds: The fold of each example.
        of_folds: The components of each fold.
        mean_moves: The out-of-fold effects that the blend predicts, in those components.
        keeps_moves: Whether the method may count only across the axes.
    """

    def parted(effects: Effects) -> tuple[np.ndarray, Effects]:
        """Split each example's effect into its components, and the rest."""
        axes = [np.asarray(of_folds[fold].axes) for fold in folds]
        moves = np.array(list(map(np.matmul, effects, axes)))
        return moves, effects - np.array(list(map(np.matmul, axes, moves)))

    true_moves, true_rest = parted(np.asarray(transports[0].effects))
    settings, errors = [], []
    for transport in transports:
        own = np.empty_like(true_rest)
        for held_out in (folds == fold for fold in np.unique(folds)):
            fitted = without(transport, held_out)
            own[held_out] = fitted(transport.means[held_out], transport.conditions[held_out])
        moves, rest = parted(own)
        along = {
            share: np.square(share * moves + (1 - share) * mean_moves - true_moves).sum(1)
            for share in (_SHARES[:1] if keeps_moves else _SHARES)
        }
        across = {share: np.square(share * rest - true_rest).sum(1) for share in _SHARES}
        for shares in itertools.product(along, across):
            settings.append(Setting(transport, (shares[0], shares[1])))
            errors.append(along[shares[0]] + across[shares[1]])
    logarithms, weights = np.log(np.array(errors, float) + 1e-30), transports[0].weights
    return lambda chosen: settings[int(np.argmin(logarithms @ (weights * chosen)))]
