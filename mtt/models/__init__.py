"""The transformer, its baselines, and heads for each kind of target."""

from mtt.models._heads import Pushforward, Readout, Reweighting
from mtt.models._networks import ContextFree, DeepSets, Transformer

__all__ = ["ContextFree", "DeepSets", "Pushforward", "Readout", "Reweighting", "Transformer"]
