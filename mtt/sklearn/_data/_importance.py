"""Importance sampling of a large group, so that a subsample keeps the atoms that stand out."""

from dataclasses import replace

import numpy as np

from mtt.sklearn._data._samples import Atoms, Samples, Weights

_ROWS = 4096  # that estimate a covariance, and that are whitened at once
_RIDGE = 1e-3  # of a column's variance, so that the correlations have an inverse


def by_rarity(atoms: Atoms) -> Weights:
    """Return chances that fall as 1 / rank, from the atom that lies farthest from its group.

    Distances are Mahalanobis's, so an unusual combination of usual values is far too. As only
    ranks count, the farthest atom gets a share of about 1 / log n, in any dimension.
    """
    x = atoms.points
    some = x[atoms.draw(_ROWS, np.random.default_rng(0))[0]].astype(float)
    mean = some.mean(0)
    deviation = some.std(0)
    deviation = np.where(deviation > 0, deviation, 1e-6 * np.maximum(np.abs(mean), 1e-6))
    standardised = (some - mean) / deviation
    variances, axes = np.linalg.eigh(standardised.T @ standardised / len(some))
    whitening = axes / np.sqrt(variances + _RIDGE) / deviation[:, None]

    blocks = np.split(x, range(_ROWS, len(x), _ROWS))
    distances = np.concatenate([np.square((block - mean) @ whitening).sum(1) for block in blocks])
    chances = np.zeros(len(x))
    chances[np.argsort(-distances)] = 1 / np.arange(1, len(x) + 1)
    chances *= atoms.weights > 0
    return chances / chances.sum()


def reduced(samples: Samples, size: int) -> Samples:
    """Draw at most `size` atoms of each group, half by rarity, and correct their weights."""

    def reduce(atoms: Atoms) -> Atoms:
        atoms = atoms.live()
        if len(atoms.weights) <= size:
            return atoms
        chances = (atoms.weights + by_rarity(atoms)) / 2
        # Each group has the same seed, so that no prediction depends on the other groups.
        rows, shares = Atoms(atoms.points, chances).draw(size, np.random.default_rng(0))
        weights = shares * atoms.weights[rows] / chances[rows]
        return Atoms(atoms.points[rows], weights / weights.sum())

    return replace(samples, groups=list(map(reduce, samples.groups)))
