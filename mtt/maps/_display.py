"""How a model shows itself: as one line of text, and in Jupyter with a table of its parts."""

import inspect
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import nnx

from mtt._util import markup

_MOST_PARTS = 16  # rows


def count(module: nnx.Module) -> int:
    """Count the parameters of a module."""
    return sum(math.prod(jnp.shape(x)) for x in jax.tree.leaves(nnx.state(module, nnx.Param)))


def call_of(value: object) -> str:
    """Write a model in one line, as the call that would build it."""
    if not isinstance(value, nnx.Module):
        return getattr(value, "__name__", repr(value))
    links = _links(value)
    if links is not None:
        return f"Chain({', '.join(map(call_of, links))})"
    settings = [
        f"{name}={call_of(vars(value)[name])}"
        for name, parameter in inspect.signature(type(value).__init__).parameters.items()
        if vars(value).get(name, parameter.default) is not parameter.default
        and not isinstance(vars(value)[name], nnx.Variable | jax.Array)
    ]
    return f"{type(value).__name__}({', '.join(settings)})"


def html(model: nnx.Module) -> str:
    """Show the model's line of text, above a table with a row for each of its parts."""
    rows = [(name, type(part).__name__, f"{count(part):,}") for name, part in _parts(model)]
    if len(rows) > _MOST_PARTS:
        rows[_MOST_PARTS - 1 : -1] = [("…", "", "")]
    parts = markup.table(["", "Kind", "Parameters"], rows) if rows else ""
    return markup.elements("code", [repr(model)]) + parts


def _links(value: object) -> tuple[nnx.Module, ...] | None:
    """Return the layers of a `Chain`, or `None` for anything else."""
    return getattr(value, "_links", None)


def _parts(module: nnx.Module, prefix: str = "") -> Iterator[tuple[str, nnx.Module]]:
    """Yield the modules that a model holds, with their paths. Chains and lists are opened."""
    links = _links(module)
    attributes: dict[str, object] = vars(module) if links is None else {"layers": links}
    for name, part in attributes.items():
        if isinstance(part, nnx.Module) and _links(part) is not None:
            yield from _parts(part, f"{prefix}{name}.")
        elif isinstance(part, tuple | nnx.List):
            for index, item in enumerate(part):
                if isinstance(item, nnx.Module):
                    yield f"{prefix}{name}[{index}]", item
        elif isinstance(part, nnx.Module):
            yield prefix + name, part
