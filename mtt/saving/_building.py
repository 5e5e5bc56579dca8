"""From an architecture back to a model. Only what the registry holds is ever called."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mtt._util import Entry, Json, entry_named, parameters_of


class NeedsSkeleton(Exception):
    """The architecture holds code that has no name. The argument says what it is."""


class Unregistered(Exception):
    """The architecture names code that the registry lacks. The argument is that name."""


def build_model(architecture: Json) -> nnx.Module:
    """A model of that architecture. Its arrays are placeholders."""

    def build() -> nnx.Module:
        return _Builder().value(architecture)

    if holds_users_code(architecture):
        return build()  # a user's constructor may need to read its arrays
    return nnx.eval_shape(build)


def holds_users_code(architecture: Json) -> bool:
    """Whether building it would call anything that a user has registered or put together."""
    for node in _nodes(architecture):
        name = node.get("module") or node.get("function")
        entry = entry_named(name) if isinstance(name, str) else None
        if "partial" in node or (entry is not None and entry.attributes is None):
            return True
    return False


def _nodes(node: Json) -> Iterator[dict[str, Json]]:
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _nodes(child)


class _Builder:
    """Numbers the modules as it builds them, in the order in which they were described."""

    def __init__(self) -> None:
        self.built: list[object] = []
        self.rngs = nnx.Rngs(0)

    def value(self, node: Json) -> Any:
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
        if entry.attributes is not None and any(p.name == "rngs" for p in parameters):
            arguments["rngs"] = self.rngs
        call = inspect.BoundArguments(inspect.Signature(parameters), arguments)  # pyright: ignore[reportArgumentType]
        call.apply_defaults()
        return cls(*call.args, **call.kwargs)


def _look_up(name: str) -> Entry:
    entry = entry_named(name)
    if entry is None:
        raise Unregistered(name)
    return entry
