"""The transformers, their baselines, and heads for each kind of target."""

from mtt.models._defaults import FitDefaults
from mtt.models._error_bars import ErrorBars, Normal
from mtt.models._geometric import GeometricTransformer
from mtt.models._heads import Pushforward, Readout, Reweighting
from mtt.models._networks import ContextFree, DeepSets, Transformer

__all__ = [
    "ContextFree",
    "DeepSets",
    "ErrorBars",
    "FitDefaults",
    "GeometricTransformer",
    "Normal",
    "Pushforward",
    "Readout",
    "Reweighting",
    "Transformer",
]
