"""Kernel ridge regression from measures, on their mean embeddings or their histograms."""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from mtt.measure import Ragged

Fitted = dict[str, np.ndarray]
Features = Float[np.ndarray, "groups features"]
Wanted = Float[np.ndarray, "groups k"]

# Each γ of a kernel exp(−γ |x − y|²), in units of one over the total variance.
_ATOM_GAMMAS = 0.25, 1, 4, 16
_GROUP_GAMMAS = 0.03, 0.1, 0.3, 1
_PENALTIES = np.logspace(-4, 1, 11)
_FOLDS = 5
_MOST_TUNED = 400  # groups
_LANDMARKS = 512
_MOST_ATOMS = 256  # of a group, in its embedding
_GROUPS_AT_ONCE = 64


def embeddings_to_try(groups: Ragged, rng: np.random.Generator) -> list[Fitted]:
    """Nyström's features for Gaussian kernels of several widths, on landmarks among the atoms."""
    count = min(_LANDMARKS, np.count_nonzero(groups.shares))
    rows = rng.choice(len(groups.points), count, False, groups.shares / groups.shares.sum())
    landmarks = groups.points[rows]

    def embedding(gamma: float) -> Fitted:
        values, vectors = np.linalg.eigh(_gaussian(landmarks, landmarks, gamma))
        kept = values > 1e-6 * values[-1]
        whitening = vectors[:, kept] / np.sqrt(values[kept])
        return {"landmarks": landmarks, "atom_gamma": np.array(gamma), "whitening": whitening}

    return [embedding(gamma / _variance(landmarks)) for gamma in _ATOM_GAMMAS]


def embedded(groups: Ragged, fitted: Fitted) -> Features:
    """∫ φ dμ for each group μ."""
    size = min(int(groups.sizes.max()), _MOST_ATOMS)
    rng = np.random.default_rng(0)
    means = []
    for start in range(0, len(groups), _GROUPS_AT_ONCE):
        some = np.arange(start, min(start + _GROUPS_AT_ONCE, len(groups)))
        rows, weights = groups.sample(some, size, rng)
        live = weights > 0
        values = _gaussian(groups.points[rows[live]], fitted["landmarks"], fitted["atom_gamma"])
        firsts = np.r_[0, live.sum(1).cumsum()[:-1]]
        means.append(np.add.reduceat(weights[live][:, None] * values, firsts))
    return np.vstack(means) @ fitted["whitening"]


def fit_machine(
    candidates: Sequence[Features], wanted: Wanted, families: Int[np.ndarray, " groups"]
) -> tuple[int, Fitted]:
    """The features, the width and the penalty that do best in cross-validation over families."""
    folds = np.unique(families[:_MOST_TUNED], return_inverse=True)[1] % _FOLDS
    trials = list(itertools.product(range(len(candidates)), _GROUP_GAMMAS))

    def errors(choice: int, gamma: float) -> Float[np.ndarray, " penalties"]:
        x = candidates[choice][:_MOST_TUNED]
        return _errors(_gaussian(x, x, gamma / _variance(x)), wanted[:_MOST_TUNED], folds)

    table = np.array([errors(*trial) for trial in trials])
    best, penalty = np.unravel_index(table.argmin(), table.shape)
    choice, gamma = trials[best]
    x = candidates[choice]
    gamma /= _variance(x)
    gram = _gaussian(x, x, gamma) + _PENALTIES[penalty] * np.eye(len(x))
    return choice, {
        "supports": x,
        "group_gamma": np.array(gamma),
        "duals": np.linalg.solve(gram, wanted - wanted.mean(0)),
        "level": wanted.mean(0),
    }


def machine(features: Features, fitted: Fitted) -> Wanted:
    """Its predictions."""
    blocks = np.split(features, range(1024, len(features), 1024))
    grams = (_gaussian(block, fitted["supports"], fitted["group_gamma"]) for block in blocks)
    return np.vstack([gram @ fitted["duals"] for gram in grams]) + fitted["level"]


def _errors(gram: np.ndarray, wanted: Wanted, folds: np.ndarray) -> Float[np.ndarray, " penalties"]:
    """One eigendecomposition for each fold serves all the penalties."""
    total = np.zeros(len(_PENALTIES))
    for fold in np.unique(folds) if folds.any() else ():
        out = folds == fold
        level = wanted[~out].mean(0)
        values, vectors = np.linalg.eigh(gram[np.ix_(~out, ~out)])
        left = gram[np.ix_(out, ~out)] @ vectors
        right = vectors.T @ (wanted[~out] - level)
        for i, penalty in enumerate(_PENALTIES):
            total[i] += np.square(left / (values + penalty) @ right + level - wanted[out]).sum()
    return total


def _gaussian(x: np.ndarray, y: np.ndarray, gamma: float | np.ndarray) -> np.ndarray:
    from sklearn.metrics.pairwise import rbf_kernel

    return rbf_kernel(x, y, float(gamma))


def _variance(x: np.ndarray) -> float:
    return float(x.var(0).sum()) or 1.0
