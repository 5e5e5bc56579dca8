"""Refuses a sample that has no density, or of which none can be estimated."""

import numpy as np
from jaxtyping import Float

from mtt._util import first
from mtt.estimation._columns import Columns
from mtt.estimation._origin import Precise, is_outside

Rows = Float[np.ndarray, "n d"]

MOST_DIMENSIONS = 16
_DEPENDENT = 3e-6  # a thinner sample is flat, up to the rounding of float32
_SPREADS = 1e-25, 1e25


def check_shape(n: int, d: int) -> None:
    """Refuse too many columns, and too few rows."""
    if d > MOST_DIMENSIONS:
        advice = "transpose it" if n < d else "choose some, or take principal components"
        raise ValueError(
            f"The sample has {d:,} columns, and the estimator was tested in at most "
            f"{MOST_DIMENSIONS} dimensions. Each row must be one point: {advice}."
        )
    if n < d + 2:
        advice = " Each row must be one point." if n < d else ""
        raise ValueError(
            f"A density in dimension {d} needs at least {d + 2} points, got {n}.{advice}"
        )


def check_draws(draws: float, d: int, is_stated: bool) -> None:
    """Refuse a sample whose weights leave too few points."""
    if draws < d + 1.99:
        cause = "draws is" if is_stated else "the weights are so uneven that they amount to"
        raise ValueError(
            f"A density in dimension {d} needs at least {d + 2} points, but {cause} {draws:.3g}."
            + (
                ""
                if is_stated
                else " If they are counts, repeat the rows, or give mtt.density draws=."
            )
        )


def check_finite_rows(x: Rows, is_live: np.ndarray, columns: Columns) -> None:
    """Refuse NaN and infinity."""
    bad = ~np.isfinite(x) & is_live[:, None]
    if bad.any():
        row, column = first(bad)
        value = "NaN" if np.isnan(x[row, column]) else x[row, column]
        raise ValueError(
            f"The sample holds {value} in row {row}, {columns.called(column)}. Every value must be "
            f"finite, so drop or fill the {bad.any(1).sum():,} such row(s)."
        )


def check_inside(x: Rows, is_live: np.ndarray, bounds: Precise, columns: Columns) -> None:
    """Refuse a point that lies outside the stated bounds."""
    outside = np.asarray(is_outside(x, bounds)) & is_live[:, None]
    if outside.any():
        row, column = first(outside)
        low, high = bounds.whole()[:, column]
        raise ValueError(
            f"The sample holds {x[row, column]} in row {row}, {columns.called(column)}, which is "
            f"outside the bounds ({low:g}, {high:g})."
        )


def check_spread(
    offsets: Rows, columns: Columns, kind_of_copy: str = "a duplicate, up to units,"
) -> None:
    """Refuse a column that is constant, or an affine function of others.

    Args:
        offsets: The live rows, less the median of each column.
        columns: Their layout.
        kind_of_copy: What to call a column that is a function of a single other one.
    """
    spreads = checked_spreads(offsets, columns)
    # Scaling a row keeps any exact relation, and stops a far outlier from faking one.
    rows = np.column_stack([np.ones(len(offsets)), np.clip(offsets / spreads, -1e150, 1e150)])
    rows /= np.abs(rows).max(1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=0)
    eigenvalues, vectors = np.linalg.eigh(rows.T @ rows)
    if eigenvalues[0] > _DEPENDENT**2:
        return
    relation = np.abs(vectors[1:, 0])
    *others, last = map(columns.called, np.flatnonzero(relation > 1e-3 * relation.max()).tolist())
    kind = kind_of_copy if len(others) == 1 else "a linear function"
    raise ValueError(
        f"The sample has no density in dimension {columns.dim}, because {last} is {kind} of "
        f"{' and '.join(others)}. Drop it."
    )


def checked_spreads(offsets: Rows, columns: Columns) -> list[float]:
    """Return the spread of each column about its median, and refuse a constant one."""
    return [_spread(values, columns.called(index)) for index, values in enumerate(offsets.T)]


def _spread(offsets: Float[np.ndarray, " n"], name: str) -> float:
    """Return the median size of the offsets that are not 0."""
    sizes = np.abs(offsets[offsets != 0])
    if not len(sizes):
        raise ValueError(f"The sample has no density, because {name} is constant. Drop it.")
    spread = float(np.median(sizes))
    if not _SPREADS[0] < spread < _SPREADS[1]:
        raise ValueError(
            f"The spread of {name} is {spread:.1e}, which is beyond what float32 can work with. "
            "Change its unit, or take its logarithm."
        )
    return spread
