"""Other kinds of attention. Each is an `mtt.Mixer`, for a `Block` or `Transformer(mixer=)`."""

from mtt.mixers import _saved as _saved
from mtt.mixers._centre import live_centre as live_centre
from mtt.mixers._geometric import Geometric
from mtt.mixers._inducing import Inducing
from mtt.mixers._l2 import L2
from mtt.mixers._pool import Pool
from mtt.mixers._sigmoid import Sigmoid
from mtt.mixers._sinkhorn import Sinkhorn

__all__ = ["L2", "Geometric", "Inducing", "Pool", "Sigmoid", "Sinkhorn"]
