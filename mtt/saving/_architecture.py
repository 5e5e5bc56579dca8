"""A model's architecture as JSON data: the calls that would build it again.

The tables here are part of the saved format. An entry may gain arguments that have defaults, and
may never be removed or renamed.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt._util.checks import is_key
from mtt.maps import MLP, Attention, Chain, Dropout, Model, Pointwise
from mtt.models import ContextFree, DeepSets, Pushforward, Readout, Reweighting, Transformer
from mtt.sequence import Decoder, Embedding, Encoder, EncoderDecoder, Tokenizer
from mtt.sequence._stack import exact_gelu
from mtt.theory._algebra import Expression
from mtt.theory._circuit import squared_relu
from mtt.theory._compiled import Compiled

CUSTOMISED = "customised "
_NETWORK = "in_dim out_dim width depth hidden octaves residual"
_STACK = "depth heads hidden dropout norm_first activation epsilon"

# Each class, with the arguments of its constructor that it keeps as attributes of the same name.
_MODULES: dict[str, tuple[type, str]] = {
    "Attention": (Attention, "token_dim heads key_dim value_dim causal skip bias"),
    "Chain": (Chain, "layers"),
    "Pointwise": (Pointwise, "fn"),
    "MLP": (MLP, "in_dim out_dim hidden activation skip"),
    "Transformer": (Transformer, f"{_NETWORK} standardize heads causal"),
    "DeepSets": (DeepSets, f"{_NETWORK} standardize"),
    "ContextFree": (ContextFree, _NETWORK),
    "Pushforward": (Pushforward, "body"),
    "Reweighting": (Reweighting, "body"),
    "Readout": (Readout, "body then"),
    "Compiled": (Compiled, "layers grid_error"),
    "Expression": (Expression, "in_dim out_dim terms factors"),
    "Dropout": (Dropout, "rate"),
    "Tokenizer": (Tokenizer, "definition"),
    "Embedding": (Embedding, "width vocabulary features positions length axes segments tokenizer"),
    "Encoder": (Encoder, f"embedding out_dim {_STACK} causal"),
    "Decoder": (Decoder, f"embedding {_STACK} tied stop"),
    "EncoderDecoder": (EncoderDecoder, f"source target start stop {_STACK}"),
    "nnx.Linear": (nnx.Linear, "in_features out_features use_bias"),
    "nnx.LayerNorm": (nnx.LayerNorm, "num_features epsilon use_bias use_scale use_fast_variance"),
}

_ACTIVATIONS = "celu elu gelu identity leaky_relu mish relu selu sigmoid silu softmax softplus tanh"
_FUNCTIONS = {
    "mtt.squared_relu": squared_relu,
    "mtt.exact_gelu": exact_gelu,
    **{f"jax.nn.{name}": getattr(jax.nn, name) for name in _ACTIVATIONS.split()},
    **{
        f"jax.numpy.{name}": getattr(jnp, name)
        for name in ("abs", "cos", "exp", "log", "sin", "sqrt", "square")
    },
}


class NeedsSkeleton(Exception):
    """The architecture holds code that is not mtt's. The argument names it."""


def named_arrays(model: nnx.Module) -> dict[str, Any]:
    """The model's arrays by path, in the order of its state's leaves."""
    named = {}
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        leaves = jax.tree.leaves(variable)
        for i, leaf in enumerate(leaves):
            name = "/".join(map(str, [*path, i] if len(leaves) > 1 else path))
            if is_key(leaf):
                raise ValueError(
                    f"The model holds a random key at {name}. Pass keys as key= instead."
                )
            named[name] = leaf
    return named


def describe_model(model: nnx.Module) -> dict[str, Any]:
    """The architecture. A part that data cannot build again is {"foreign": its name, ...}."""

    def outline(model: Any) -> Any:
        plain = model.with_kernel(None) if isinstance(model, Model) else model
        shapes = {name: jnp.shape(array) for name, array in named_arrays(plain).items()}
        return jax.tree.structure(plain), shapes

    architecture = _describe(model, {})
    # If the user has edited the model since it was built, its arguments do not tell all.
    with contextlib.suppress(ValueError):
        try:
            if outline(build_model(architecture)) == outline(model):
                return architecture
        except NeedsSkeleton:
            return architecture
    return {"foreign": CUSTOMISED + type(model).__name__, "parts": _parts(model, {})}


def _describe(value: Any, seen: dict[int, int]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return str(value) if isinstance(value, float) and not np.isfinite(value) else value
    if isinstance(value, tuple | list | nnx.List):
        return [_describe(entry, seen) for entry in value]
    if id(value) in seen:
        return {"same_as": seen[id(value)]}
    for name, function in _FUNCTIONS.items():
        if value is function:
            return {"function": name}
    for name, (cls, arguments) in _MODULES.items():
        if type(value) is cls:
            node = {key: _describe(getattr(value, key), seen) for key in arguments.split()}
            seen[id(value)] = len(seen)
            return {"module": name, "arguments": node}
    if isinstance(value, nnx.Module):
        return {"foreign": type(value).__name__, "parts": _parts(value, seen)}
    if type(value) is functools.partial:
        bound = {f"argument {i}": x for i, x in enumerate(value.args)} | value.keywords
        return {"foreign": "partial", "parts": {k: _describe(x, {}) for k, x in bound.items()}}
    return {"foreign": getattr(value, "__name__", type(value).__name__)}


def _parts(module: nnx.Module, seen: dict[int, int]) -> dict[str, Any]:
    """What can be told of a foreign module, to check a skeleton against."""
    seen = seen | {id(module): -1}  # apart, so that it shifts no number of a known module
    return {
        name: _describe(value, seen)
        for name, value in sorted(vars(module).items())
        if not name.startswith("_pytree")
        and name != "kernel"
        and not isinstance(value, nnx.Variable | jax.Array | np.ndarray)
    }


def mismatch(saved: dict[str, Any], skeleton: nnx.Module) -> str | None:
    """The first place where a skeleton departs from the saved architecture, if there is one."""
    given = {"parts": _parts(skeleton, {})} if "foreign" in saved else _describe(skeleton, {})
    return next(_differences(saved, given), None)


def _differences(saved: Any, given: Any, where: str = "the top") -> Iterator[str]:
    # Foreign code is compared by its parts alone, so that users may rename it.
    if isinstance(saved, dict) and "foreign" in saved:
        saved, given = (
            saved.get("parts", {}),
            given.get("parts", {}) if isinstance(given, dict) else {},
        )
        for key in sorted(saved.keys() & given.keys()):
            yield from _differences(saved[key], given[key], key)
    elif (
        isinstance(saved, dict)
        and isinstance(given, dict)
        and saved.get("module", 0) == given.get("module")
    ):
        parameters = inspect.signature(_MODULES[saved["module"]][0].__init__).parameters
        # An argument that is newer than the save had its default.
        newer = {key: p.default for key, p in parameters.items() if key in given["arguments"]}
        for key, argument in (newer | saved["arguments"]).items():
            yield from _differences(argument, given["arguments"].get(key), key)
    elif isinstance(saved, list) and isinstance(given, list) and len(saved) == len(given):
        for pair in zip(saved, given, strict=True):
            yield from _differences(pair[0], pair[1], where)
    elif saved != given:
        yield f"at {where}, it has {given!s:.200} in place of {saved!s:.200}"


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
