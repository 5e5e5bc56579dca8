"""Describes a model's architecture as JSON: the calls of constructors that would build it again.

Each value becomes a node. docs/saving.md lists the kinds of nodes, and `_building.py` reads them.
"""

import functools
import math

import jax
import numpy as np
from flax import nnx

from mtt._util import Json, is_key
from mtt.kernels import Kernel
from mtt.saving._calls import CALL, Submodule, arguments_of, parameters_of
from mtt.saving._registry import Entry, entry_of

Seen = dict[int, int]  # for each module that has been described, by its id, its number
Held = dict[tuple[object, ...], nnx.Module]  # the modules in a module, by their paths


def node_of(value: object, seen: Seen) -> Json:
    """Describe a value as data. Code that is not registered becomes {"foreign": its name, ...}."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list | nnx.List):
        return [node_of(entry, seen) for entry in value]
    if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return _array_node(value)
    if id(value) in seen:
        return {"same_as": seen[id(value)]}
    code = entry_of(value)
    if code is not None:
        return {"function": code.name}
    kind = entry_of(type(value))
    if kind is not None:
        node = {"module": kind.name, "arguments": _arguments(value, kind, seen)}
        seen[id(value)] = len(seen)
        return node
    if isinstance(value, nnx.Module):
        return {"foreign": type(value).__name__, "parts": parts_of(value, seen)}
    if type(value) is functools.partial:
        return _partial_node(value)
    return {"foreign": getattr(value, "__name__", type(value).__name__)}


def parts_of(module: nnx.Module, seen: Seen) -> dict[str, Json]:
    """Describe a module that cannot be built by its attributes, to check a skeleton against."""
    seen = seen | {id(module): -1}  # apart, so that it shifts no number of a known module
    return {name: node_of(value, seen) for name, value in settings_of(module).items()}


def settings_of(module: nnx.Module) -> dict[str, object]:
    """Return a module's attributes, without its arrays and its kernel."""
    return {
        name: value
        for name, value in attributes_of(module).items()
        if name not in ("kernel", CALL)
        and not isinstance(value, nnx.Variable | jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    }


def attributes_of(module: object) -> dict[str, object]:
    """Return a module's attributes, without those in which flax keeps its own books."""
    return {name: x for name, x in sorted(vars(module).items()) if not name.startswith("_pytree")}


def _array_node(array: jax.Array | np.ndarray | jax.ShapeDtypeStruct) -> Json:
    """Describe an argument by its shape. What the module makes of its values is saved anyway."""
    if is_key(array):
        return {"key": list(array.shape)}
    return {"array": list(array.shape), "dtype": array.dtype.name}


def _partial_node(partial: functools.partial[object]) -> Json:
    """Describe a `functools.partial`. Only that of a registered class can be built again."""
    if isinstance(partial.func, type) and entry_of(partial.func) is not None:
        bound = [partial.func, list(partial.args), partial.keywords]
        return {"partial": [_exact_node(value, {}, {}) for value in bound]}
    bound = {f"argument {i}": value for i, value in enumerate(partial.args)} | partial.keywords
    return {"foreign": "partial", "parts": {name: node_of(x, {}) for name, x in bound.items()}}


def _arguments(module: object, kind: Entry, seen: Seen) -> dict[str, Json]:
    """Describe the arguments of the call that would build the module again."""
    if kind.attributes is not None:
        return {name: node_of(getattr(module, name), seen) for name in kind.attributes}
    assert isinstance(module, nnx.Module)
    defaults = {p.name: p.default for p in parameters_of(type(module))}
    held: Held = {tuple(path): part for path, part in nnx.iter_modules(module)}
    nodes = {}
    for name, value in arguments_of(module).items():
        node = _exact_node(value, held, seen)
        is_foreign = isinstance(node, dict) and "foreign" in node
        if not (is_foreign and value is defaults[name]):  # the constructor will supply that
            nodes[name] = node
    return nodes


def _exact_node(value: object, held: Held, seen: Seen) -> Json:
    """Describe an argument of a user's constructor, which may tell a list from a tuple."""
    if isinstance(value, Submodule):
        if value.path is None or value.path not in held:
            return {"foreign": "an argument that its owner does not keep"}
        return node_of(held[value.path], seen)
    if value is nnx.Rngs or isinstance(value, nnx.Rngs):
        return {"rngs": 0}
    if isinstance(value, Kernel):
        return None
    if isinstance(value, float | np.floating) and not math.isfinite(value):
        return {"float": str(value)}
    if type(value) is tuple:
        return [_exact_node(entry, held, seen) for entry in value]
    if type(value) is list or isinstance(value, nnx.List):
        return {"list": [_exact_node(entry, held, seen) for entry in value]}
    if type(value) is dict:
        return {"dict": [_exact_node(item, held, seen) for item in value.items()]}
    if isinstance(value, tuple | list):  # a subclass, such as a named tuple
        return {"foreign": type(value).__name__}
    return node_of(value, seen)
