"""Looks at the columns of the inputs, and settles their scale and their warp."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mtt.sklearn._data._examples import Given
from mtt.sklearn._data._ranges import Codes, Ranges, are_codes, extremes
from mtt.sklearn._data._samples import Atoms, Samples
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
    codes: Codes


def of_atoms(samples: Samples, common: int) -> Columns:
    """Settle the columns of the points. The first `common` of them share one spread."""
    rows, ends = _seen(samples)
    seen = np.vstack([rows, ends])
    codes = _codes_among(seen)
    ordinary = np.where(are_codes(seen, codes), np.nan, seen)
    ordinary = np.where(np.isnan(ordinary), np.nanmedian(ordinary, 0), ordinary)
    return _settled(ordinary[: len(rows)], Ranges.of(ordinary), codes, common)


def codes_in(samples: Samples) -> Codes:
    """Find the values that seem to stand for missing ones."""
    return _codes_among(np.vstack(_seen(samples)))


def _codes_among(rows: Rows) -> Codes:
    return [[j, code] for j, column in enumerate(rows.T) for code in _far_values(column)]


def without_codes(samples: Samples, codes: Codes) -> Samples:
    """Give no weight to the atoms that hold a code, unless a group has no others."""

    def cleaned(atoms: Atoms) -> Atoms:
        is_coded = are_codes(atoms.points, codes).any(1)
        weights = atoms.weights * ~is_coded
        if not weights.any():
            return atoms
        points = np.where(is_coded[:, None], atoms.points[weights.argmax()], atoms.points)
        return Atoms(points, weights / weights.sum())

    return replace(samples, groups=list(map(cleaned, samples.groups))) if codes else samples


def in_words(samples: Samples, codes: Codes) -> list[str]:
    """Tell the user of the codes."""
    return [
        f"The column {samples.name_of(int(j))} holds {code:.10g}, so far from its other values "
        "that it is taken to be a code for a missing value. If those rows hold no information, "
        "remove them."
        for j, code in codes[:5]
    ]


def _seen(samples: Samples) -> tuple[Rows, Rows]:
    return samples.some_rows(_ROWS, np.random.default_rng(0)), extremes(samples)


def of_covariates(given: Given) -> Columns:
    """Settle the columns of the conditions."""
    rows = given[np.random.default_rng(0).permutation(len(given))[:_ROWS]]
    return _settled(rows, Ranges.of(given), [], 0)


def _settled(rows: Rows, ranges: Ranges, codes: Codes, common: int) -> Columns:
    has_code = np.isin(np.arange(rows.shape[1]), [j for j, _ in codes])
    low, high = map(np.array, ranges)
    scale = Scale.of(rows, high - low, common)
    warp = Warp.of(scale(rows), scale(low), scale(high), has_code)
    return Columns(scale, warp, ranges, codes)


def _far_values(column: np.ndarray) -> list[float]:
    """Find the few values that a wide gap parts from all others. A heavy tail has no such gap."""
    distinct = np.unique(column)
    middle = np.median(distinct)
    distances = np.sort(np.abs(distinct - middle))
    for count in range(max(len(distinct) - _MOST_CODES, _FEWEST_ORDINARY), len(distinct)):
        if distances[count] > _GAP * distances[count - 1]:
            return distinct[np.abs(distinct - middle) > distances[count - 1]].tolist()
    return []
