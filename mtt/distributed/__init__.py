"""Several devices and several hosts. `fit` and `evaluate` take the mesh as `mesh=`."""

from mtt.distributed._hosts import initialize
from mtt.distributed._shard import shard

__all__ = ["initialize", "shard"]
