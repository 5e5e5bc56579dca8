"""Looks at the columns of the inputs, and settles their scale and their warp."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from mtt.sklearn._data._examples import Given
from mtt.sklearn._data._ranges import Ranges, extremes
from mtt.sklearn._data._samples import Samples
from mtt.sklearn._data._scale import Rows, Scale
from mtt.sklearn._maps._warp import Warp

_ROWS = 4096
# A code for a missing value lies so many times as far from the median as any ordinary value.
_GAP = 50
_MOST_CODES = 3
_FEWEST_ORDINARY = 5  # distinct values


class Columns(NamedTuple):
    """What has been settled for some columns, without a look at any target."""

    scale: Scale
    warp: Warp
    ranges: Ranges  # without the codes
    notes: list[str]


def of_atoms(samples: Samples, common: bool) -> Columns:
    """Settle the columns of the points. If `common`, they share one spread."""
    rows = samples.some_rows(_ROWS, np.random.default_rng(0))
    seen = np.vstack([rows, extremes(samples)])
    is_code = np.transpose([_are_codes(column) for column in seen.T])
    ordinary = np.where(is_code, np.median(rows, 0), seen)
    notes = [
        f"The column {samples.name_of(j)} holds {seen[is_code[:, j], j][0]:.10g}, so far from its "
        "other values that it is taken to be a code for a missing value. If those rows hold no "
        "information, remove them."
        for j in np.flatnonzero(is_code.any(0))[:5]
    ]
    return _settled(ordinary[: len(rows)], Ranges.of(ordinary), is_code.any(0), common, notes)


def of_covariates(given: Given) -> Columns:
    """Settle the columns of the conditions."""
    rows = given[np.random.default_rng(0).permutation(len(given))[:_ROWS]]
    return _settled(rows, Ranges.of(given), np.zeros(given.shape[1], bool), False, [])


def _settled(
    rows: Rows, ranges: Ranges, has_code: Bool[np.ndarray, " d"], common: bool, notes: list[str]
) -> Columns:
    low, high = map(np.array, ranges)
    scale = Scale.of(rows, high - low, common)
    warp = Warp.of(scale(rows), scale(low), scale(high), scale(np.zeros_like(low)), has_code)
    return Columns(scale, warp, ranges, notes)


def _are_codes(column: np.ndarray) -> Bool[np.ndarray, " n"]:
    """Find the few values that a wide gap parts from all others. A heavy tail has no such gap."""
    distinct = np.unique(column)
    middle = np.median(distinct)
    distances = np.sort(np.abs(distinct - middle))
    for count in range(max(len(distinct) - _MOST_CODES, _FEWEST_ORDINARY), len(distinct)):
        if distances[count] > _GAP * distances[count - 1]:
            return np.abs(column - middle) > distances[count - 1]
    return np.zeros(len(column), bool)
