"""The mean and the spread of each column of some examples, in float64 on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from mtt.measure import Measure

Columns = Float[np.ndarray, " d"]

_MOST_ROWS = 4096  # of one example; more would only slow the estimate down


class Rows(NamedTuple):
    """The weighted rows of one example."""

    values: Float[np.ndarray, "m d"]
    weights: Float[np.ndarray, " m"]

    @classmethod
    def of(cls, mu: Measure) -> "Rows":
        """Take the atoms of a measure, or of all the measures in a batch."""
        points = np.asarray(mu.points, float).reshape(-1, mu.dim)
        return cls(points, np.asarray(mu.weights, float).ravel())

    @classmethod
    def each(cls, vectors: Float[ArrayLike, "*batch d"]) -> "Rows":
        """Take a vector as a row, or each vector of a batch."""
        values = np.asarray(vectors, float).reshape(-1, np.shape(vectors)[-1])
        return cls(values, np.ones(len(values)))

    @classmethod
    def one(cls, values: ArrayLike) -> "Rows":
        """Take all the values as a single row."""
        return cls(np.asarray(values, float).reshape(1, -1), np.ones(1))


def moments(examples: list[Rows], tail: float = 0.0) -> tuple[Columns, Columns]:
    """Return each column's mean and standard deviation, after clipping `tail` at both ends.

    A column that clipping would make constant, such as a rare flag, is left whole. The standard
    deviation of a constant column is exactly 0.
    """
    values, weights = map(np.concatenate, zip(*map(_live, examples), strict=True))
    if not len(values):
        return np.zeros(values.shape[1]), np.zeros(values.shape[1])
    if tail:
        low, high = np.quantile(values, [tail, 1 - tail], 0, method="inverted_cdf", weights=weights)
        values = np.where(low < high, values.clip(low, high), values)
    mean = np.average(values, 0, weights)
    spread = np.sqrt(np.average((values - mean) ** 2, 0, weights))
    return mean, np.where(np.ptp(values, axis=0) > 0, spread, 0)


def usable(scale: Columns, mean: Columns) -> Columns:
    """Replace a scale of 0. A constant column takes its own size, or 1 if it is 0."""
    return np.where(scale > 0, scale, np.where(mean != 0, np.abs(mean), 1))


def _live(rows: Rows) -> Rows:
    """Keep the finite rows that have mass, or an even sample of them, with a total weight of 1."""
    is_live = (rows.weights > 0) & (rows.weights < np.inf) & np.isfinite(rows.values).all(1)
    values, weights = rows.values[is_live], rows.weights[is_live]
    weights = weights / weights.sum()
    if len(values) <= _MOST_ROWS:
        return Rows(values, weights)
    picks = np.random.default_rng(0).choice(len(values), _MOST_ROWS, p=weights)
    return Rows(values[picks], np.full(_MOST_ROWS, 1 / _MOST_ROWS))
