"""Builds a model from its architecture. Only what the registry holds is ever called."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt._util import Json
from mtt.saving._calls import parameters_of
from mtt.saving._registry import Entry, entry_named


class NeedsSkeleton(Exception):
    """The architecture holds code that has no name. The argument says what it is."""


class Unregistered(Exception):
    """The architecture names code that the registry lacks. The argument is that name."""


def build_model(architecture: Json) -> nnx.Module:
    """Build a model of this architecture. Its arrays are placeholders."""
    if any(_is_users(node) for node in _nodes(architecture)):
        return construct(architecture)  # a user's constructor may need to read its arrays
    return nnx.eval_shape(lambda: construct(architecture))


def construct(architecture: Json, given: Sequence[object] = ()) -> Any:
    """Call the constructors of an architecture. Its node {"same_as": i} may refer to `given[i]`."""
    return _Builder(given).value(architecture)


def is_builtin_only(architecture: Json) -> bool:
    """Return whether an architecture holds no code of a user's, registered or not."""
    return not any("foreign" in node or _is_users(node) for node in _nodes(architecture))


def _is_users(node: dict[str, Json]) -> bool:
    """Return whether a node names a class or a function that a user has registered."""
    name = node.get("module") or node.get("function")
    entry = entry_named(name) if isinstance(name, str) else None
    return entry is not None and not entry.is_builtin


def _nodes(node: Json) -> Iterator[dict[str, Json]]:
    """Yield a node and all the nodes inside it."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _nodes(child)


class _Builder:
    """Numbers the modules as it builds them, in the order in which they were described."""

    def __init__(self, given: Sequence[object]) -> None:
        self.built = list(given)

    @functools.cached_property
    def rngs(self) -> nnx.Rngs:
        """The source of the parameters that stand in for the saved ones."""
        return nnx.Rngs(0)

    def value(self, node: Json) -> Any:
        """Return the value that a node describes."""
        match node:
            case [*entries]:
                return tuple(map(self.value, entries))
            case {"foreign": name}:
                raise NeedsSkeleton(name)
            case {"same_as": number}:
                return self.built[number]
            case {"function": name}:
                return _look_up(name).code
            case {"module": name, "arguments": arguments}:
                self.built.append(self._module(_look_up(name), arguments))
                return self.built[-1]
            case {"partial": [cls, arguments, keywords]}:
                cls, arguments, keywords = self.value([cls, arguments, keywords])
                return functools.partial(cls, *arguments, **keywords)
            case {"list": entries}:
                return list(self.value(entries))
            case {"dict": items}:
                return dict(self.value(items))
            case {"float": text}:
                return float(text)
            case {"array": shape, "dtype": dtype}:
                return np.ones(shape, jnp.dtype(dtype))
            case {"key": shape}:
                return jax.random.split(self.rngs.params(), tuple(shape))
            case {"rngs": _}:
                return self.rngs
            case dict():
                raise ValueError(f"it has a part of an unknown kind, {min(node, default='')!r}")
        return node

    def _module(self, entry: Entry, nodes: dict[str, Json]) -> object:
        """Call a registered class with the arguments that these nodes describe."""
        cls = entry.code
        if not isinstance(cls, type):
            raise ValueError(f"{entry.name} is not a class")
        parameters = parameters_of(cls)
        known = entry.attributes or [parameter.name for parameter in parameters]
        unknown = set(nodes) - set(known)
        if unknown:
            raise ValueError(f"{entry.name} has no argument {min(unknown)!r}")
        # In the order of `known`, which is the one that numbered the shared modules.
        arguments = {name: self.value(nodes[name]) for name in known if name in nodes}
        if entry.is_builtin and any(p.name == "rngs" for p in parameters):
            arguments["rngs"] = self.rngs
        call = inspect.BoundArguments(inspect.Signature(parameters), arguments)  # pyright: ignore[reportArgumentType]
        call.apply_defaults()
        return cls(*call.args, **call.kwargs)


def _look_up(name: str) -> Entry:
    """Return the entry with this name, or raise `Unregistered`."""
    entry = entry_named(name)
    if entry is None:
        raise Unregistered(name)
    return entry
