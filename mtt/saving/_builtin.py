"""The names of mtt's own classes and functions in a saved model.

These tables are part of the format. An entry may gain arguments that have defaults, at its end,
and may never be removed or renamed.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from mtt._util import Entry, add
from mtt.maps import (
    MLP,
    Attention,
    AwaitingTime,
    Chain,
    Dropout,
    Ensemble,
    Flow,
    Pointwise,
    Recoded,
)
from mtt.mixers import L2, Geometric, Inducing, Pool, Sigmoid, Sinkhorn
from mtt.models import (
    ContextFree,
    DeepSets,
    ErrorBars,
    GeometricTransformer,
    Given,
    Pushforward,
    Readout,
    Reweighting,
    Transformer,
)
from mtt.sequence import Decoder, Embedding, Encoder, EncoderDecoder, Tokenizer, exact_gelu
from mtt.theory import Compiled, Expression, squared_relu

_HEADS = "token_dim heads key_dim value_dim causal skip bias"
_NETWORK = "in_dim out_dim width depth hidden octaves residual"
_STACK = "depth heads hidden dropout norm_first activation epsilon"

# Each class, with the arguments of its constructor that it keeps as attributes of the same name.
_CLASSES: dict[str, tuple[type, str]] = {
    "Attention": (Attention, _HEADS),
    "L2": (L2, _HEADS),
    "Sigmoid": (Sigmoid, _HEADS),
    "Sinkhorn": (Sinkhorn, f"{_HEADS} iterations"),
    "Pool": (Pool, "token_dim hidden skip"),
    "Geometric": (Geometric, "token_dim heads key_dim value_dim space causal skip"),
    "Inducing": (Inducing, "token_dim heads key_dim value_dim inducing space skip"),
    "Chain": (Chain, "layers"),
    "Flow": (Flow, "field duration steps method sphere time_dependent"),
    "AwaitingTime": (AwaitingTime, "field c"),
    "Ensemble": (Ensemble, "members"),
    "Recoded": (Recoded, "body code"),
    "Pointwise": (Pointwise, "fn"),
    "MLP": (MLP, "in_dim out_dim hidden activation skip"),
    "Transformer": (
        Transformer,
        f"{_NETWORK} standardize heads causal covariates mixer condition_mixers",
    ),
    "GeometricTransformer": (
        GeometricTransformer,
        f"{_NETWORK} standardize heads space causal covariates inducing standardize_features",
    ),
    "DeepSets": (DeepSets, f"{_NETWORK} standardize covariates"),
    "ContextFree": (ContextFree, f"{_NETWORK} covariates"),
    "Given": (Given, "network c"),
    "Pushforward": (Pushforward, "body"),
    "Reweighting": (Reweighting, "body"),
    "Readout": (Readout, "body then"),
    "ErrorBars": (ErrorBars, "body"),
    "Compiled": (Compiled, "layers grid_error"),
    "Expression": (Expression, "in_dim out_dim terms factors"),
    "Dropout": (Dropout, "rate"),
    "Tokenizer": (Tokenizer, "definition"),
    "Embedding": (
        Embedding,
        "width vocabulary features positions length axes segments tokenizer padding exact_angles",
    ),
    "Encoder": (Encoder, f"embedding out_dim {_STACK} causal fine_tuning_rate"),
    "Decoder": (Decoder, f"embedding {_STACK} tied stop fine_tuning_rate"),
    "EncoderDecoder": (EncoderDecoder, f"source target start stop {_STACK}"),
    "nnx.Linear": (nnx.Linear, "in_features out_features use_bias"),
    "nnx.LayerNorm": (nnx.LayerNorm, "num_features epsilon use_bias use_scale use_fast_variance"),
}

_ACTIVATIONS = "celu elu gelu identity leaky_relu mish relu selu sigmoid silu softmax softplus tanh"
_ELEMENTARY = "abs arcsinh cos exp log sin sinh sqrt square"
_FUNCTIONS = {
    "mtt.squared_relu": squared_relu,
    "mtt.exact_gelu": exact_gelu,
    **{f"jax.nn.{name}": getattr(jax.nn, name) for name in _ACTIVATIONS.split()},
    **{f"jax.numpy.{name}": getattr(jnp, name) for name in _ELEMENTARY.split()},
}


def register_builtins() -> None:
    """Enter the tables in the registry."""
    for name, (cls, attributes) in _CLASSES.items():
        add(Entry(name, cls, tuple(attributes.split())))
    for name, function in _FUNCTIONS.items():
        add(Entry(name, function, ()))
