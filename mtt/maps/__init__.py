"""In-context maps, and the ways to combine them."""

from mtt.maps._attention import Attention
from mtt.maps._base import Chain, InContextMap, Model
from mtt.maps._coreset import push_by_coreset
from mtt.maps._dropout import Dropout
from mtt.maps._flow import Flow
from mtt.maps._mixer import Mixer
from mtt.maps._pointwise import MLP, Pointwise

__all__ = [
    "MLP",
    "Attention",
    "Chain",
    "Dropout",
    "Flow",
    "InContextMap",
    "Mixer",
    "Model",
    "Pointwise",
    "push_by_coreset",
]
