"""Where the training points lay, and a warning for groups that lie elsewhere."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtt._util import warn
from mtt.runs._scale import Scale
from mtt.tables import Groups, listed

# In widths of the range: how far beyond it half of a group may lie, and how far any one row.
_MARGIN = 0.25
_FARTHEST = 3
ROUNDING = 1e-6  # of a value, which float32 or a text file may have changed


class Ranges(NamedTuple):
    """The least and the largest value of each column."""

    low: list[float]
    high: list[float]

    @classmethod
    def of(cls, rows: Float[np.ndarray, "n d"]) -> "Ranges":
        """Those of some rows."""
        return cls(rows.min(0).tolist(), rows.max(0).tolist())


def warn_of_strays(groups: Groups, ranges: Ranges | None, scale: Scale) -> None:
    """One warning, which names each column and the groups that lie outside the range in it."""
    low, high = map(np.array, ranges or _likely_ranges(scale))

    def mass_beyond(widths: float) -> Float[np.ndarray, "groups d"]:
        margin = np.where(low == high, ROUNDING * np.abs(low), widths * (high - low))
        return groups.mean((groups.points < low - margin) | (groups.points > high + margin))

    def fault(column: int) -> str:
        trained = f"about {scale.centre[column]:.4g} ± {scale.spread[column]:.4g}"
        if low[column] == high[column]:
            trained = f"always {low[column]:.10g}"
        keys = [groups.spellings[i] for i in np.flatnonzero(strays[:, column])]
        return (
            f"The column {groups.columns.points[column]!r} lies far outside what the run was "
            f"trained on, which is {trained}, in {len(keys):,} of the {len(groups):,} groups: "
            f"{listed(keys, 5)}."
        )

    strays = (mass_beyond(_MARGIN) >= 0.5) | (mass_beyond(_FARTHEST) > 0)
    columns = np.flatnonzero(strays.any(0)).tolist()
    faults = list(map(fault, columns[:5]))
    if len(columns) > 5:
        faults.append(f"So do {len(columns) - 5} more columns.")
    if faults:
        warn(f"{' '.join(faults)} Is it in the same unit? These predictions may be far off.")


def _likely_ranges(scale: Scale) -> Ranges:
    """For a run that recorded only its scale, in which a constant column has the spread 1."""
    centre, spread = map(np.array, scale)
    reach = np.where(spread == 1, 0, 3 * spread)
    return Ranges((centre - reach).tolist(), (centre + reach).tolist())
