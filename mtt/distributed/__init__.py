"""Several devices and several hosts. `fit` and `evaluate` take the mesh as `mesh=`."""

from mtt.distributed._hosts import initialize
from mtt.distributed._layout import Layout as Layout
from mtt.distributed._layout import all_devices as all_devices
from mtt.distributed._layout import unpadded as unpadded
from mtt.distributed._layout import without_set_mesh as without_set_mesh
from mtt.distributed._leaving import abandon as abandon
from mtt.distributed._shard import shard

__all__ = ["initialize", "shard"]
