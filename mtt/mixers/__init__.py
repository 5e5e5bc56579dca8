"""Other kinds of attention. Each is a `Mixer`, and fits into `Transformer(mixer=)`."""

from mtt.mixers._geometric import Geometric
from mtt.mixers._pool import Pool

__all__ = ["Geometric", "Pool"]
