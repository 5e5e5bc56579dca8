"""The transformers, their baselines, and heads for each kind of target."""

from mtt.models import _saved as _saved
from mtt.models._block import Block
from mtt.models._equivariant import EquivariantTransformer
from mtt.models._error_bars import ErrorBars, Normal
from mtt.models._geometric import GeometricTransformer
from mtt.models._given import Given
from mtt.models._heads import Head, Pushforward, Readout
from mtt.models._layers import input_layer, layer_norm, output_layer
from mtt.models._networks import ContextFree, DeepSets, Transformer
from mtt.models._residual import Residual

__all__ = [
    "Block",
    "ContextFree",
    "DeepSets",
    "EquivariantTransformer",
    "ErrorBars",
    "GeometricTransformer",
    "Given",
    "Head",
    "Normal",
    "Pushforward",
    "Readout",
    "Residual",
    "Transformer",
    "input_layer",
    "layer_norm",
    "output_layer",
]
