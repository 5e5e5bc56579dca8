"""Weighted attention on bare arrays.

A kernel is a frozen, hashable value. All kernels compute the same function: pass one to
`mtt.attend` or to a layer as `kernel=`, or leave the choice to mtt.
"""

from mtt.kernels._attend import attend
from mtt.kernels._dense import Dense
from mtt.kernels._flash import Flash
from mtt.kernels._fused import Fused
from mtt.kernels._kernel import Kernel
from mtt.kernels._ring import Ring
from mtt.kernels._scalar import Scalar
from mtt.kernels._tiled import Tiled

__all__ = ["Dense", "Flash", "Fused", "Kernel", "Ring", "Scalar", "Tiled", "attend"]
