"""In-context maps, and the ways to combine them."""

from mtt.maps import _saved as _saved
from mtt.maps._attention import Attention
from mtt.maps._attention_weights import attention_weights
from mtt.maps._base import (
    Chain,
    Conditioned,
    InContextMap,
    as_context,
    as_pytree,
    compose,
    condition,
    fold,
    given_if_taken,
    is_causal,
    parts_of,
    query_width,
    require_map,
)
from mtt.maps._containers import is_one_program, jit_with_parts, rings_of
from mtt.maps._coreset import LARGER, Answer, best_coreset, push_by_coreset
from mtt.maps._display import count
from mtt.maps._dropout import Dropout, check_rate, drop
from mtt.maps._ensemble import Ensemble
from mtt.maps._fit_defaults import FitDefaults, OptimizerName
from mtt.maps._flow import Flow, Population
from mtt.maps._function import Function, Points, Times, query_function
from mtt.maps._fusion import affine, affines, gated, times_rows
from mtt.maps._mixer import CompiledMixer, Mixer, check_context, check_query_times, checked_answer
from mtt.maps._model import Model, unwanted
from mtt.maps._multihead import Context, MultiHead
from mtt.maps._noise import LearntNoise, has_noise
from mtt.maps._norms import OnTokens, RowFunction, SoftNorm, applied, deferred, soft_norm
from mtt.maps._pointwise import MLP, Pointwise, as_attribute
from mtt.maps._recoded import Recoded
from mtt.maps._reweighting import Reweighting, Split
from mtt.maps._units import Units

__all__ = [
    "LARGER",
    "MLP",
    "Answer",
    "Attention",
    "Chain",
    "CompiledMixer",
    "Conditioned",
    "Context",
    "Dropout",
    "Ensemble",
    "FitDefaults",
    "Flow",
    "Function",
    "InContextMap",
    "LearntNoise",
    "Mixer",
    "Model",
    "MultiHead",
    "OnTokens",
    "OptimizerName",
    "Points",
    "Pointwise",
    "Population",
    "Recoded",
    "Reweighting",
    "RowFunction",
    "SoftNorm",
    "Split",
    "Times",
    "Units",
    "affine",
    "affines",
    "applied",
    "as_attribute",
    "as_context",
    "as_pytree",
    "attention_weights",
    "best_coreset",
    "check_context",
    "check_query_times",
    "check_rate",
    "checked_answer",
    "compose",
    "condition",
    "count",
    "deferred",
    "drop",
    "fold",
    "gated",
    "given_if_taken",
    "has_noise",
    "is_causal",
    "is_one_program",
    "jit_with_parts",
    "parts_of",
    "push_by_coreset",
    "query_function",
    "query_width",
    "require_map",
    "rings_of",
    "soft_norm",
    "times_rows",
    "unwanted",
]
