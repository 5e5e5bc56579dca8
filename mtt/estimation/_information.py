"""Mutual information, as a difference of cross-fitted entropies."""

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from mtt._util import Numbers, is_traced
from mtt.estimation import _checks as checks
from mtt.estimation._columns import Columns, read_sample, read_weights
from mtt.estimation._density import density
from mtt.estimation._entropy import repeats_are_copies
from mtt.estimation._network import DensityNetwork

Rows = Float[np.ndarray, "n d"]
Column = Float[np.ndarray, " n"]


def mutual_information(
    x: Numbers, y: Numbers, *, weights: Numbers | None = None, network: DensityNetwork | None = None
) -> float:
    """Estimate the mutual information I(X; Y) = H(X) + H(Y) − H(X, Y) of paired samples, in nats.

    It is 0 if X and Y are independent, and grows with any kind of dependence. Each column is first
    replaced by the normal scores of its ranks, which leaves the true value as it is. So no unit,
    skew or outlier affects the estimate, and a column may be discrete. The entropies are those of
    `mtt.density`, cross-fitted. The ranks are taken on the host, so this does not run under `jit`.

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
    checks.check_spread(rows - np.median(rows, axis=0), columns)

    rows, weights = _without_copies(rows, weights)
    rng = np.random.default_rng(0)
    scores = np.column_stack([_normal_scores(column, weights, rng) for column in rows.T])
    checks.check_spread(scores, columns, kind_of_copy="a monotone function")

    def entropy(points: Rows) -> float:
        return float(density(points, weights=weights, network=network).entropy())

    x, y = np.hsplit(scores, [x_columns.dim])
    return max(0.0, entropy(x) + entropy(y) - entropy(scores))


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
    distinct, index = np.unique(rows, axis=0, return_inverse=True)
    values = np.array([len(np.unique(column)) for column in distinct.T])
    if repeats_are_copies(len(distinct), values):
        return distinct, np.bincount(index, weights)
    order = np.lexsort([weights, index])
    return rows[order], weights[order]


def _normal_scores(column: Column, weights: Column, rng: np.random.Generator) -> Column:
    """Map a column to the normal law. Ties are broken at random, which adds no information."""
    order = np.lexsort([rng.random(len(column)), column])
    shares = weights[order] / weights.sum()
    scores = np.empty_like(column)
    scores[order] = ndtri(np.clip(shares.cumsum() - shares / 2, 1e-9, 1 - 1e-9))
    return scores
