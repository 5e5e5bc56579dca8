"""How a model shows itself: as one line of text, and in Jupyter with a table of its parts."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mtt._util import markup

_MOST_PARTS = 16  # rows


def count(module: nnx.Module) -> int:
    """The number of parameters."""
    return sum(math.prod(jnp.shape(x)) for x in jax.tree.leaves(nnx.state(module, nnx.Param)))


def call_of(value: Any) -> str:
    """A model in one line, as the call that would build it. `nnx.display` shows its arrays."""
    if not isinstance(value, nnx.Module):
        return getattr(value, "__name__", repr(value))
    if (links := _links(value)) is not None:
        return f"Chain({', '.join(map(call_of, links))})"
    settings = [
        f"{name}={call_of(vars(value)[name])}"
        for name, parameter in inspect.signature(type(value).__init__).parameters.items()
        if vars(value).get(name, parameter.default) is not parameter.default
        and not isinstance(vars(value)[name], nnx.Variable | jax.Array)
    ]
    return f"{type(value).__name__}({', '.join(settings)})"


def html(model: nnx.Module) -> str:
    """The model's line of text, above a row for each of its parts."""
    rows = [(name, type(part).__name__, f"{count(part):,}") for name, part in _parts(model)]
    if len(rows) > _MOST_PARTS:
        rows[_MOST_PARTS - 1 : -1] = [("…", "", "")]
    parts = markup.table(["", "Kind", "Parameters"], rows) if rows else ""
    return markup.elements("code", [repr(model)]) + parts


def _links(value: Any) -> tuple[nnx.Module, ...] | None:
    """The layers, if this is a `Chain`."""
    return value._links if hasattr(type(value), "_links") else None


def _parts(module: nnx.Module, prefix: str = "") -> Iterator[tuple[str, nnx.Module]]:
    """The modules that a model holds, by their paths. Chains and lists are opened."""
    links = _links(module)
    attributes: dict[str, Any] = vars(module) if links is None else {"layers": links}
    for name, part in attributes.items():
        if _links(part) is not None:
            yield from _parts(part, f"{prefix}{name}.")
        elif isinstance(part, tuple | nnx.List):
            named = ((f"{prefix}{name}[{i}]", item) for i, item in enumerate(part))
            yield from (pair for pair in named if isinstance(pair[1], nnx.Module))
        elif isinstance(part, nnx.Module):
            yield prefix + name, part
