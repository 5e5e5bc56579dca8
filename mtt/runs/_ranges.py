"""Where the training points lay, and a warning for groups that lie elsewhere."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from mtt._util.warn import warn
from mtt.runs._plan import Scale
from mtt.tables._groups import Groups
from mtt.tables._names import listed

# In widths of the range: how far beyond it half of a group may lie, and how far any one row.
_MARGIN = 0.25
_FARTHEST = 3
_ROUNDING = 1e-6  # of a value, which float32 or a text file may have changed


class Ranges(NamedTuple):
    """The least and the largest value of each column."""

    low: list[float]
    high: list[float]

    @classmethod
    def of(cls, groups: Groups) -> "Ranges":
        """Those of the live rows."""
        live = groups.points[groups.shares > 0]
        return cls(live.min(0).tolist(), live.max(0).tolist())

    @classmethod
    def around(cls, scale: Scale) -> "Ranges":
        """For a run that recorded only its scale, in which a constant column has spread 1."""
        centre, spread = map(np.array, scale)
        reach = np.where(spread == 1, 0, 3 * spread)
        return cls((centre - reach).tolist(), (centre + reach).tolist())

    def warn_of_strays(self, groups: Groups) -> None:
        """One warning, which names each column and the groups that lie outside in it."""
        strays = groups.mean(self._beyond(groups, _MARGIN)) >= 0.5
        strays |= groups.mean(self._beyond(groups, _FARTHEST)) > 0
        columns = np.flatnonzero(strays.any(0))
        if len(columns):
            faults = [self._describe(groups, j, strays[:, j]) for j in columns[:5]]
            if len(columns) > 5:
                faults.append(f"So do {len(columns) - 5} more columns.")
            warn(f"{' '.join(faults)} Is it in the same unit? These predictions may be far off.")

    def _beyond(self, groups: Groups, widths: float) -> Bool[np.ndarray, "rows d"]:
        low, high = map(np.array, self)
        margin = widths * (high - low) + _ROUNDING * np.maximum(-low, high) * (low == high)
        return (groups.points < low - margin) | (groups.points > high + margin)

    def _describe(self, groups: Groups, column: int, strays: Bool[np.ndarray, " groups"]) -> str:
        low, high = self.low[column], self.high[column]
        trained = f"always {low:.10g}" if low == high else f"from {low:.10g} to {high:.10g}"
        keys = [groups.spellings[i] for i in np.flatnonzero(strays)]
        return (
            f"The column {groups.columns.points[column]!r} lies far outside what the run was "
            f"trained on, which is {trained}, in {len(keys):,} of the {len(groups):,} groups: "
            f"{listed(keys, 5)}."
        )
