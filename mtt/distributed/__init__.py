"""Training on several devices and several hosts. `fit` and `evaluate` take a mesh as `mesh=`."""

from mtt.distributed._hosts import initialize
from mtt.distributed._layout import Layout as Layout
from mtt.distributed._layout import all_devices as all_devices
from mtt.distributed._layout import unpadded as unpadded
from mtt.distributed._layout import without_set_mesh as without_set_mesh
from mtt.distributed._shard import shard
from mtt.distributed._shutdown import abandon as abandon

__all__ = ["initialize", "shard"]
