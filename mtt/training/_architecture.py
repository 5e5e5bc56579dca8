"""A model's architecture as JSON data: the calls that would build it again.

The tables here are part of the saved format. An entry may gain arguments that have defaults, and
may never be removed or renamed.
"""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt.maps import MLP, Attention, Chain, Pointwise
from mtt.models import ContextFree, DeepSets, Pushforward, Readout, Reweighting, Transformer

_NETWORK = "in_dim out_dim width depth hidden octaves residual"

# Each class, with the arguments of its constructor that it keeps as attributes of the same name.
_MODULES: dict[str, tuple[type, str]] = {
    "Attention": (Attention, "token_dim heads key_dim value_dim causal skip"),
    "Chain": (Chain, "layers"),
    "Pointwise": (Pointwise, "fn"),
    "MLP": (MLP, "in_dim out_dim hidden activation"),
    "Transformer": (Transformer, f"{_NETWORK} standardize heads causal"),
    "DeepSets": (DeepSets, f"{_NETWORK} standardize"),
    "ContextFree": (ContextFree, _NETWORK),
    "Pushforward": (Pushforward, "body"),
    "Reweighting": (Reweighting, "body"),
    "Readout": (Readout, "body then"),
    "nnx.Linear": (nnx.Linear, "in_features out_features use_bias"),
    "nnx.LayerNorm": (nnx.LayerNorm, "num_features epsilon use_bias use_scale use_fast_variance"),
}

_ACTIVATIONS = "celu elu gelu identity leaky_relu mish relu selu sigmoid silu softmax softplus tanh"
_FUNCTIONS = {
    **{f"jax.nn.{name}": getattr(jax.nn, name) for name in _ACTIVATIONS.split()},
    **{
        f"jax.numpy.{name}": getattr(jnp, name)
        for name in ("abs", "cos", "exp", "log", "sin", "sqrt", "square")
    },
}


class NeedsSkeleton(Exception):
    """The architecture holds code that is not mtt's. The argument names it."""


def describe_model(model: nnx.Module) -> Any:
    """The architecture. A part that data cannot build again appears as {"foreign": its name}."""
    seen: dict[int, int] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float):
            return value
        if isinstance(value, tuple):
            return [describe(entry) for entry in value]
        if id(value) in seen:
            return {"same_as": seen[id(value)]}
        for name, function in _FUNCTIONS.items():
            if value is function:
                return {"function": name}
        for name, (cls, arguments) in _MODULES.items():
            if type(value) is cls:
                node = {
                    argument: describe(getattr(value, argument)) for argument in arguments.split()
                }
                seen[id(value)] = len(seen)
                return {"module": name, "arguments": node}
        return {"foreign": getattr(value, "__name__", type(value).__name__)}

    return describe(model)


def build_model(architecture: Any) -> nnx.Module:
    """A model of that architecture, with shapes in place of its arrays."""

    def build(node: Any, built: list[nnx.Module], rngs: nnx.Rngs) -> Any:
        if isinstance(node, list):
            return tuple(build(entry, built, rngs) for entry in node)
        if not isinstance(node, dict):
            return node
        if "foreign" in node:
            raise NeedsSkeleton(node["foreign"])
        if "same_as" in node:
            return built[node["same_as"]]
        if "function" in node:
            return _look_up(_FUNCTIONS, node["function"])
        cls, known = _look_up(_MODULES, node["module"])
        if unknown := set(node["arguments"]) - set(known.split()):
            raise ValueError(f"{node['module']} has no argument {min(unknown)!r}")
        # In the table's order, which is the one that numbered the shared modules.
        names = [name for name in known.split() if name in node["arguments"]]
        arguments = {name: build(node["arguments"][name], built, rngs) for name in names}
        if "rngs" in inspect.signature(cls.__init__).parameters:
            arguments["rngs"] = rngs
        built.append(Chain(*arguments["layers"]) if cls is Chain else cls(**arguments))
        return built[-1]

    return nnx.eval_shape(lambda: build(architecture, [], nnx.Rngs(0)))


def _look_up(table: dict[str, Any], name: str) -> Any:
    if name not in table:
        raise ValueError(f"this version of mtt does not know {name!r}")
    return table[name]
