"""Mutual information, as a difference of cross-fitted entropies."""

import numpy as np
from jaxtyping import Float, Int
from scipy.special import entr, ndtri

from mtt._util import Numbers, is_traced
from mtt.estimation import _checks as checks
from mtt.estimation._columns import Columns, read_sample, read_weights
from mtt.estimation._copies import are_copies
from mtt.estimation._density import density
from mtt.estimation._network import DensityNetwork

Rows = Float[np.ndarray, "n d"]
Column = Float[np.ndarray, " n"]
Classes = Int[np.ndarray, " n"]

_MOST_CLASSES = 32
_SMALLEST_CLASS = 20  # rows, which are enough for a density in any dimension


def mutual_information(
    x: Numbers, y: Numbers, *, weights: Numbers | None = None, network: DensityNetwork | None = None
) -> float:
    """Estimate the mutual information I(X; Y) = H(X) + H(Y) − H(X, Y) of paired samples, in nats.

    It is 0 if X and Y are independent, and grows with any kind of dependence. Each column is first
    replaced by the normal scores of its ranks, which leaves the true value as it is. So no unit,
    skew or outlier affects the estimate. The entropies are those of `mtt.density`, cross-fitted.
    If X or Y is a label with a few frequent classes, they are taken within each class. The ranks
    are taken on the host, so this does not run under `jit`.

    Args:
        x: The values of X, as an array (n, a) or (n,), or a frame.
        y: The values of Y in the same rows. The two may have 16 columns together.
        weights: An importance weight for each row.
        network: A `DensityNetwork` of your own.

    Returns:
        The estimate, which is never negative. Where Y is nearly a function of X, it is too low.

    >>> import numpy as np
    >>> import mtt
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 250))
    >>> mtt.mutual_information(x, x**2 + noise / 2) > 0.3  # though they are uncorrelated
    True
    """
    if is_traced(x, y, weights):
        raise ValueError(
            "mutual_information takes ranks, so it cannot run under jit, grad or vmap."
        )
    x, x_columns = read_sample(x, "x")
    y, y_columns = read_sample(y, "y")
    if len(x) != len(y):
        raise ValueError(f"x and y must pair up row by row, but have {len(x)} and {len(y)} rows.")
    checks.check_shape(len(x), x_columns.dim + y_columns.dim)
    weights = np.asarray(read_weights(weights, len(x)), float)
    rows = np.hstack([x, y])
    columns = _side_by_side(x=x_columns, y=y_columns)
    checks.check_finite_rows(rows, weights > 0, columns)
    rows, weights = rows[weights > 0], weights[weights > 0]
    offsets = rows - np.median(rows, axis=0)
    checks.checked_spreads(offsets, columns)

    rows, weights = _without_copies(rows, weights)
    rng = np.random.default_rng(0)
    scores = np.column_stack([_normal_scores(column, rng) for column in rows.T])
    x, y = np.hsplit(scores, [x_columns.dim])
    x_classes, y_classes = map(_classes, np.hsplit(rows, [x_columns.dim]))

    def entropy(points: Rows, weights: Column = weights) -> float:
        return float(density(points, weights=weights, network=network).entropy())

    def given(classes: Classes, points: Rows) -> float:
        """Return the conditional entropy."""
        shares = np.bincount(classes, weights)
        return sum(
            share * entropy(points, weights * (classes == c)) for c, share in enumerate(shares)
        )

    if x_classes is not None and y_classes is not None:
        information = _of_table(x_classes, y_classes, weights)
    elif x_classes is not None:
        information = entropy(y) - given(x_classes, y)
    elif y_classes is not None:
        information = entropy(x) - given(y_classes, x)
    else:
        checks.check_spread(offsets, columns)
        checks.check_spread(scores, columns, kind_of_copy="a monotone function")
        information = entropy(x) + entropy(y) - entropy(scores)
    return max(0.0, float(information))


def _side_by_side(**parts: Columns) -> Columns:
    """Name the columns of several samples for messages, as in x[0] and y[age]."""
    names = [
        name if part.is_flat else f"{name}[{column}]"
        for name, part in parts.items()
        for column in part.names or range(part.dim)
    ]
    return Columns(len(names), tuple(names), is_flat=False)


def _without_copies(rows: Rows, weights: Column) -> tuple[Rows, Column]:
    """Sort the rows. Copies of a row become one, or they would look like a perfect dependence."""
    distinct, index, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    is_copy = np.asarray(are_copies(distinct, counts))
    order = np.lexsort([weights, index])
    others = order[~is_copy[index[order]]]
    merged_weights = np.bincount(index, weights)[is_copy]
    return np.vstack([distinct[is_copy], rows[others]]), np.r_[merged_weights, weights[others]]


def _normal_scores(column: Column, rng: np.random.Generator) -> Column:
    """Map a column to the normal law. Ties are broken at random, which adds no information."""
    ranks = np.lexsort([rng.random(len(column)), column]).argsort()
    return ndtri((ranks + 0.5) / len(column))


def _classes(rows: Rows) -> Classes | None:
    """Number the distinct rows, if they are few and each is frequent."""
    _, classes, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    return classes if len(counts) <= _MOST_CLASSES and counts.min() >= _SMALLEST_CLASS else None


def _of_table(x: Classes, y: Classes, weights: Column) -> float:
    """Return the information in a contingency table, with the correction of Miller and Madow."""

    def entropy(classes: Classes) -> float:
        shares = np.bincount(classes, weights)
        return entr(shares).sum() + (np.count_nonzero(shares) - 1) * (weights @ weights) / 2

    return entropy(x) + entropy(y) - entropy(x * _MOST_CLASSES + y)
