"""Fits the regressors of the simple methods with scikit-learn, each in all its variants."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from sklearn.ensemble import RandomForestRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import euclidean_distances

from mtt.sklearn._maps._regressors import Affine, Forest, KernelExpansion, Nearest

_PENALTIES = np.logspace(4, -6, 11)  # the last is for groups that are too few to choose one
_KERNEL_PENALTIES = np.logspace(0, -4, 5)
_GAMMAS = 0.03, 0.2, 1  # of exp(−γ |f − f′|²), in units of one over the total variance
_MOST_SUPPORTS = 1500
MOST_ROWS = 50_000
_TREES = 64
_MOST_DEPTH = 16
_MOST_TREE_ROWS = 2000
_MOST_TRIED = 128  # features, at each node
_MOST_TREE_ENTRIES = 40_000  # rows times those features, which bounds the time
_NUDGE = 1e-5  # halfway between two whole numbers lies a third, and rounding would choose its side
_ROUNDING = 1e-4  # a feature that varies less than this may be constant


class Table(NamedTuple):
    """A row of features, a row of targets and a weight for each training example."""

    features: Float[np.ndarray, "n features"]
    wanted: Float[np.ndarray, "n k"]
    weights: Float[np.ndarray, " n"]

    def at_most(self, count: int) -> "Table":
        """Keep at most so many rows, with weights whose mean is 1."""
        rows = np.random.default_rng(0).permutation(np.flatnonzero(self.weights))[:count]
        features, wanted, weights = (column[rows] for column in self)
        return Table(features, wanted, weights / weights.mean())

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Average the rows by weight."""
        return np.average(values, 0, self.weights)


def ridge(table: Table, standardise: bool = True) -> list[Affine]:
    """Fit ridge regression for each penalty. One singular value decomposition serves them all."""
    table = table.at_most(MOST_ROWS)
    centre, level = table.mean(table.features), table.mean(table.wanted)
    deviations = np.maximum(table.features.std(0), _ROUNDING) if standardise else 1
    count, outputs = len(_PENALTIES), len(level)
    model = Ridge(np.repeat(_PENALTIES, outputs), fit_intercept=False, solver="svd")  # pyright: ignore[reportArgumentType]
    wanted = np.tile(table.wanted - level, count)
    model.fit((table.features - centre) / deviations, wanted, table.weights)
    matrices = (model.coef_ / deviations).reshape(count, outputs, -1)
    return [Affine(centre, matrix.T, level) for matrix in matrices]


def kernel_ridge(table: Table, covariates: int) -> list[KernelExpansion]:
    """Fit Gaussian kernel ridge regression for each width and penalty.

    The last features are covariates. Together they count half as much as the others do.
    """
    table = table.at_most(_MOST_SUPPORTS)
    centre, level = table.mean(table.features), table.mean(table.wanted)
    variances = table.features.var(0)
    is_covariate = np.arange(len(centre)) >= len(centre) - covariates
    totals = np.where(is_covariate, 2 * variances @ is_covariate, variances @ ~is_covariate)
    factors = 1 / np.maximum(np.sqrt(totals), _ROUNDING)
    distances = euclidean_distances((table.features - centre) * factors, squared=True)

    variants = []
    for gamma in _GAMMAS:
        own_factors, gram = np.sqrt(gamma) * factors, np.exp(-gamma * distances)
        supports = ((table.features - centre) * own_factors).astype(np.float32)
        for penalty in _KERNEL_PENALTIES:
            model = KernelRidge(penalty, kernel="precomputed")
            duals = model.fit(gram, table.wanted - level, table.weights).dual_coef_
            variants.append(KernelExpansion(centre, own_factors, supports, duals, level))
    return variants


def forest(table: Table) -> list[Forest]:
    """Fit a random forest. It ignores useless columns, and any monotone change of the others."""
    table = table.at_most(MOST_ROWS)
    count, features = table.features.shape
    rows = min(count, _MOST_TREE_ROWS)
    model = RandomForestRegressor(
        _TREES,
        max_depth=_MOST_DEPTH,
        min_samples_leaf=3,
        max_features=min(math.ceil(features / 3), _MOST_TRIED, _MOST_TREE_ENTRIES // rows),  # pyright: ignore[reportArgumentType]
        max_samples=rows,
        random_state=0,
    )
    wanted = table.wanted if table.wanted.shape[1] > 1 else table.wanted[:, 0]
    model.fit(table.features, wanted, table.weights)
    return [_as_arrays([each.tree_ for each in model.estimators_])]


def _as_arrays(trees: list[Any]) -> Forest:
    """Join scikit-learn's trees, in which a leaf has negative children and a negative feature."""
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])

    def children(tree: Any) -> np.ndarray:
        both = np.c_[tree.children_left, tree.children_right]
        return np.where(both < 0, np.arange(tree.node_count)[:, None], both)

    return Forest(
        roots,
        np.concatenate([tree.feature.clip(0) for tree in trees]),
        np.concatenate([tree.threshold for tree in trees]) + _NUDGE,
        np.concatenate([root + children(tree) for root, tree in zip(roots, trees, strict=True)]),
        np.concatenate([tree.value[..., 0] for tree in trees]),
        max(tree.max_depth for tree in trees),
    )


def distinct_rows(features: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the distinct rows, and the indices at which each occurs."""
    keys, places, counts = np.unique(features, axis=0, return_inverse=True, return_counts=True)
    return keys, np.split(np.argsort(places, kind="stable"), counts.cumsum()[:-1])


def nearest(table: Table, factors: Float[np.ndarray, " features"]) -> Nearest:
    """Fit the mean target of the nearest examples. A feature whose factor is 0 is ignored."""
    keys, members = distinct_rows(table.features * factors)
    values = [np.average(table.wanted[some], 0, table.weights[some]) for some in members]
    return Nearest(factors, keys, np.array(values))
