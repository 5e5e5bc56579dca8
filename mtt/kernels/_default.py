"""The kernel that `kernel=None` stands for."""

from dataclasses import dataclass
from typing import final

from mtt.kernels._attended import Attended, Inputs, OnePass
from mtt.kernels._fused import fastest
from mtt.kernels._scalar import Scalar

_FEWEST_FOR_SERIES = 512  # atoms
_QUERIES_PER_PANEL = 12  # a panel costs at most as much as this many queries


@final
@dataclass(frozen=True)
class Default(OnePass):
    """The series for many keys of size 1, and otherwise the fastest kernel."""

    def _attend(self, inputs: Inputs, wants_log: bool) -> Attended:
        m, _, key_dim = inputs.q.shape[-3:]
        n = inputs.k.shape[-3]
        if key_dim == 1 and min(m, n) >= _FEWEST_FOR_SERIES:
            panels = min(m // _QUERIES_PER_PANEL, Scalar.panels)
            return Scalar(panels)._attend(inputs, wants_log)
        return fastest(inputs, wants_log)
