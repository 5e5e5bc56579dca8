"""The mean and the spread of each column of some examples, in float64 on the host."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float

from mtt.measure import Measure

Columns = Float[np.ndarray, " d"]

_MOST_NUMBERS = 4096  # from one batch; more would only slow the estimate down
_FEWEST_ROWS = 64  # from one batch, however many columns it has
_BULK = 0.1, 0.9  # the quantiles between which the bulk of a column lies


class Rows(NamedTuple):
    """The weighted rows of one batch of examples."""

    values: Float[np.ndarray, "m d"]
    weights: Float[np.ndarray, " m"]

    @classmethod
    def of(cls, mu: Measure) -> "Rows":
        """Take the atoms of all the measures in a batch."""
        points = np.asarray(mu.points, float).reshape(-1, mu.dim)
        return cls(points, np.asarray(mu.weights, float).ravel())

    @classmethod
    def each(cls, vectors: Float[ArrayLike, "*batch d"]) -> "Rows":
        """Take each vector of a batch as a row."""
        values = np.asarray(vectors, float).reshape(-1, np.shape(vectors)[-1])
        return cls(values, np.ones(len(values)))

    def live(self) -> "Rows":
        """Keep the finite rows that have mass, and give them a total weight of 1."""
        values, weights = self
        is_live = (weights > 0) & (weights < np.inf) & np.isfinite(values).all(1)
        return Rows(values[is_live], weights[is_live] / weights[is_live].sum())


def moments(batches: list[Rows], robust: bool = False) -> tuple[Columns, Columns]:
    """Return each column's mean and standard deviation.

    The standard deviation is exactly 0 for a column that is constant up to rounding.

    Args:
        batches: The rows.
        robust: Whether to clip far values first, so that they decide neither.
    """
    values, weights = map(np.concatenate, zip(*map(_thinned, batches), strict=True))
    if not len(values):
        return np.zeros(values.shape[1]), np.zeros(values.shape[1])
    if robust:
        values = _within_fences(Rows(values, weights))
    mean = np.average(values, 0, weights)
    spread = np.sqrt(np.average((values - mean) ** 2, 0, weights))
    rounding = 2 * float(jnp.finfo(jnp.result_type(float)).eps) * np.abs(mean)
    varies = (spread > rounding) & (np.ptp(values, axis=0) > 0)
    return mean, np.where(varies, spread, 0)


def usable(scale: Columns, mean: Columns) -> Columns:
    """Replace a scale of 0. A constant column takes its own size, or 1 if it is 0."""
    return np.where(scale > 0, scale, np.where(mean != 0, np.abs(mean), 1))


def _within_fences(rows: Rows) -> Float[np.ndarray, "m d"]:
    """Clip each column at one width of its bulk beyond the bulk, as Tukey's fences do.

    For a normal column that is at 3.8 standard deviations. A column whose bulk is a single value,
    such as a rare flag, is left whole.
    """
    values, weights = rows
    low, high = np.quantile(values, _BULK, 0, method="inverted_cdf", weights=weights)
    width = high - low
    return np.where(width > 0, values.clip(low - width, high + width), values)


def _thinned(rows: Rows) -> Rows:
    """Keep the live rows, or a sample of them if they are many."""
    values, weights = rows.live()
    most = max(_MOST_NUMBERS // values.shape[1], _FEWEST_ROWS)
    if len(values) <= most:
        return Rows(values, weights)
    picks = np.random.default_rng(0).choice(len(values), most, p=weights)
    return Rows(values[picks], np.full(most, 1 / most))
