"""Looks inside closures and plain objects, to tell apart two that have the same name."""

import contextlib
import functools
import inspect

import jax
import numpy as np
from flax import nnx

from mtt._util import is_key, is_traced

_DEPTH = 5


def contents(value: object, depth: int = _DEPTH) -> object:
    """Return the numbers, text and arrays that a value holds, in a form that == can compare."""
    if isinstance(value, bool | int | float | str):
        return repr(value)
    if isinstance(value, jax.Array | np.ndarray | np.generic) and not is_traced(value):
        if isinstance(value, jax.Array) and is_key(value):
            value = jax.random.key_data(value)
        return np.asarray(value).tobytes()
    if depth == 0 or isinstance(value, type | nnx.Module | nnx.Rngs | nnx.Variable):
        return None
    return [contents(part, depth - 1) for part in _parts(value)]


def _parts(value: object) -> list[object]:
    """Return the entries of a container, the closure of a function, or an object's attributes."""
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.isfunction(value):
        parts = [value.__defaults__, value.__kwdefaults__]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is still empty
                parts.append(cell.cell_contents)
        return parts
    if inspect.ismodule(value):
        return []
    return list(getattr(value, "__dict__", {}).values())
