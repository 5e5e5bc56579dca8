"""Where the training data lay, and warnings for groups and conditions that lie elsewhere."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mtt._util import dense, listed, stored_values, warn
from mtt.sklearn._data._examples import Given, Schema
from mtt.sklearn._data._samples import Atoms, Samples
from mtt.sklearn._data._scale import Scale

# In widths of the range: how far beyond it half of a group may lie, and how far any one row.
_MARGIN = 0.25
_FARTHEST = 3
_ROUNDING = 1e-6  # of a value, which float32 or a text file may have changed
_FEWEST_COUNTED = 10  # rows, and columns

Codes = list[list[float]]  # a column's index and a value, for each code for a missing value


class Ranges(NamedTuple):
    """The least and the largest value of each column."""

    low: list[float]
    high: list[float]

    @classmethod
    def of(cls, rows: Float[np.ndarray, "n d"]) -> "Ranges":
        """Return those of some rows."""
        return cls(rows.min(0).tolist(), rows.max(0).tolist())

    @classmethod
    def likely(cls, scale: Scale) -> "Ranges":
        """Guess them for a model of mtt 0.1. In its scale, a constant column has the spread 1."""
        centre, spread = map(np.array, scale)
        reach = np.where(spread == 1, 0, 3 * spread)
        return cls((centre - reach).tolist(), (centre + reach).tolist())


def extremes(samples: Samples) -> Float[np.ndarray, "2*groups d"]:
    """Return the least and the largest live value of each column in each group, unscaled."""

    def ends(atoms: Atoms) -> list[np.ndarray]:
        x = atoms.live().points
        return [dense(x.min(0)).ravel(), dense(x.max(0)).ravel()]

    return np.array(samples.of_each(ends), float).reshape(-1, samples.dim)


def are_codes(points: np.ndarray, codes: Codes) -> Bool[np.ndarray, "n d"]:
    """Find the entries that hold one of these codes."""
    found = np.zeros(points.shape, bool)
    for column, code in codes:
        found[:, int(column)] |= points[:, int(column)] == code
    return found


def warn_of_strays(samples: Samples, ranges: Ranges, codes: Codes, scale: Scale) -> None:
    """Give one warning, which names each column and the groups that lie outside its range."""
    low, high = map(np.array, ranges)

    def mass_beyond(atoms: Atoms, widths: float) -> Float[np.ndarray, " d"]:
        margin = np.where(low == high, _ROUNDING * np.abs(low), widths * (high - low))
        beyond = (atoms.points < low - margin) | (atoms.points > high + margin)
        beyond &= ~are_codes(atoms.points, codes)
        return atoms.weights @ beyond if beyond.any() else np.zeros(len(low))

    def is_stray(atoms: Atoms) -> Bool[np.ndarray, " d"]:
        return (mass_beyond(atoms, _MARGIN) >= 0.5) | (mass_beyond(atoms, _FARTHEST) > 0)

    def fault(column: int) -> str:
        trained = f"about {scale.centre[column]:.4g} ± {scale.spread[column]:.4g}"
        if low[column] == high[column]:
            trained = f"always {low[column]:.10g}"
        keys = [samples.keys[i] for i in np.flatnonzero(strays[:, column])]
        return (
            f"The column {samples.name_of(column)} lies far outside what the model was trained on, "
            f"which is {trained}, in {len(keys):,} of the {len(samples):,} groups: "
            f"{listed(keys, 5)}."
        )

    strays = np.array(list(map(is_stray, samples.groups)))
    columns = np.flatnonzero(strays.any(0)).tolist()
    faults = list(map(fault, columns[:5]))
    if len(columns) > 5:
        faults.append(f"So do {len(columns) - 5} more columns.")
    if faults:
        warn(f"{' '.join(faults)} Is it in the same unit? These predictions may be far off.")


def are_counts(samples: Samples) -> bool:
    """Tell whether all values are whole numbers, and none is negative."""

    def of_group(atoms: Atoms) -> bool:
        values = stored_values(atoms.points)
        return bool(((values >= 0) & (values == np.round(values))).all())

    return all(map(of_group, samples.groups))


def _are_fractions(values: np.ndarray) -> bool:
    return bool(np.count_nonzero(values % 1) > np.count_nonzero(values) / 2)


def refuse_raw_counts(samples: Samples, ranges: Ranges) -> None:
    """Refuse counts that exceed the fractions, such as logarithms, that training saw."""
    low, high = map(np.array, ranges)
    saw_logarithms = _are_fractions(high) and np.median(low) >= 0
    # A few numbers may all be whole by chance, or because someone has typed them.
    is_plenty = samples.dim >= _FEWEST_COUNTED and samples.sizes.sum() >= _FEWEST_COUNTED
    if saw_logarithms and is_plenty and are_counts(samples):
        largest = extremes(samples).max(0)
        if np.count_nonzero(largest > high) > np.count_nonzero(largest) / 10:
            raise ValueError(
                f"The points look like raw counts: they are whole numbers, up to "
                f"{largest.max():,.0f}. Training saw fractions up to {high.max():.3g}, such as "
                "logarithms. Normalise and transform these cells as those of training were."
            )


def warn_of_other_units(samples: Samples, ranges: Ranges) -> None:
    """Warn if very many columns are on another scale. A single one may lie anywhere."""
    low, high = map(np.array, ranges)
    ends = extremes(samples)
    least, largest, width = ends.min(0), ends.max(0), high - low
    is_far = (largest > high + width) | (least < low - width) | ((least < 0) & (low >= 0))
    are_far = np.count_nonzero(is_far & (width > 0)) > np.count_nonzero(width) / 10
    are_flat = np.ptp(ends) < (high.max() - low.min()) / 10
    are_no_counts = _are_fractions(largest) and not _are_fractions(high)
    if are_far or are_flat or are_no_counts:
        warn(
            f"The points lie from {least.min():.3g} to {largest.max():.3g}, and those of training "
            f"from {low.min():.3g} to {high.max():.3g}. Were they transformed in the same way? "
            "These predictions may be far off."
        )


def check_conditions(given: Given, schema: Schema, ranges: Ranges) -> None:
    """Refuse a class that training never saw, and warn of a number outside its range."""
    faults = []
    for (name, classes), span in schema.spans:
        values = given[:, span]
        low, high = (np.array(ends[span]) for ends in ranges)
        if classes is None:
            margin = _ROUNDING * np.maximum(abs(low), abs(high))
            outside = np.unique(values[(values < low - margin) | (values > high + margin)])
            if len(outside):
                faults.append(
                    f"Training saw {name!r} from {low.item():.10g} to {high.item():.10g}, and it "
                    f"is given as {listed(outside.tolist(), 5)}."
                )
        elif (is_new := values.any(0) & (high == 0)).any():  # which only held-out groups had
            seen = list(itertools.compress(classes, high))
            raise ValueError(
                f"For {name!r}, training never saw the class {classes[is_new.argmax()]!r:.80}, "
                f"only {listed(seen, 10)}."
            )
    if len(faults) > 2:  # an embedding has many numbers
        faults[2:] = [f"So it is with {len(faults) - 2:,} more conditions."]
    if faults:
        warn(f"{' '.join(faults)} These predictions may be far off.")
