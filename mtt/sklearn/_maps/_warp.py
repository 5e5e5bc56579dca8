"""Maps of single points that make heavy tails and far values harmless."""

from typing import NamedTuple, TypeVar, final

import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from mtt._util import numpy_for
from mtt.sklearn._data._scale import PerColumn, Rows, spread_of

# The simple methods run both under `jit`, and in NumPy on the host.
Numbers = Array | np.ndarray
Points = Float[Numbers, "*n d"]
Same = TypeVar("Same", bound=Numbers)

_LINEAR = 1024.0  # a knee that is too far away to bend anything
_KNEES = 2.0 ** np.arange(2, -40, -1)  # from the mildest
_DECILES = np.arange(1, 10) / 10
_HEAVIEST = 0.05  # the share of a column that one value may count for
_RESOLUTION = 0.06  # a uniform column has 0.2, a normal one 0.15, and an exponential one 0.07


@final
class Warp(nnx.Module):
    """Bends each column by z ↦ gain · arcsinh((z − anchor) / knee) + offset.

    That is linear near the anchor, and logarithmic beyond the knee. First z is clipped to its
    range in training, widened by that range on either side.

    Args:
        table: For each column: the two bounds, the anchor, the knee, the gain, the offset, and 1
            if the column had a code for a missing value.
    """

    def __init__(self, table: Float[Numbers, "7 d"]) -> None:
        self.table = table

    @classmethod
    def of(cls, rows: Rows, low: PerColumn, high: PerColumn, has_code: PerColumn) -> "Warp":
        """Fit it to a sample of scaled rows, whose range is given."""
        bends = np.transpose(list(map(_bend, rows.T, low, high)))
        return cls(np.vstack([2 * low - high, 2 * high - low, bends, has_code]).astype("f"))

    def __call__(self, z: Same) -> Same:
        """Bend the points."""
        xp = numpy_for(z)
        low, high, anchor, knee, gain, offset, _ = self.table
        return gain * xp.arcsinh((xp.clip(z, low, high) - anchor) / knee) + offset

    def filled(self, z: Points) -> Points:
        """Return the points unbent, with the median in the place of each code."""
        low, high, *_, has_code = self.table
        return numpy_for(z).where((has_code > 0) & ((z < low) | (z > high)), 0, z)


@final
class BothScales(nnx.Module):
    """Gives each column both unbent and bent, as a target may be linear in either.

    A code for a missing value becomes the median, or its one group would bend a linear fit.
    """

    def __init__(self, warp: Warp) -> None:
        self.warp = warp

    @property
    def in_features(self) -> int:
        """The number of columns."""
        return self.warp.table.shape[1]

    def __call__(self, z: Points) -> Float[Numbers, "*n 2*d"]:
        """Return the two versions side by side."""
        z = self.warp.filled(z)
        return numpy_for(z).concatenate([z, self.warp(z)], axis=-1)


class _Bend(NamedTuple):
    anchor: float
    knee: float
    gain: float
    offset: float


def _bend(values: np.ndarray, low: float, high: float) -> _Bend:
    """Choose the mildest bend after which the deciles can be told apart."""
    distinct, counts = np.unique(values, return_counts=True)
    masses = np.minimum(counts, _HEAVIEST * len(values))  # no bend could part equal values
    levels = masses.cumsum() - masses / 2
    wanted = levels[0] + _DECILES * np.ptp(levels)

    def spread(anchor: float, knee: float) -> float:
        ends = np.arcsinh((np.array([low, high]) - anchor) / knee)
        return float(spread_of(np.arcsinh((values - anchor) / knee), np.ptp(ends)))

    def resolution(anchor: float, knee: float) -> float:
        deciles = np.interp(wanted, levels, np.arcsinh((distinct - anchor) / knee))
        return np.diff(deciles).min() / spread(anchor, knee)

    anchor, knee = 0.0, _LINEAR
    if len(distinct) > 2 and (unbent := resolution(anchor, knee)) < _RESOLUTION:
        anchors = low, 0.0  # for amounts, and for a tail on either side of the median
        trials = [(a, k) for k in _KNEES for a in anchors]
        scores = np.minimum([resolution(*trial) for trial in trials], _RESOLUTION)
        if scores.max() >= min(2 * unbent, _RESOLUTION):  # no bend helps tight clusters
            anchor, knee = trials[scores.argmax()]
    before = float(spread_of(values, high - low))
    gain = before / spread(anchor, knee) if before else 0.0
    return _Bend(anchor, knee, gain, -gain * np.arcsinh((values - anchor) / knee).mean())
