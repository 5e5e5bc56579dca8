"""Compiles a map that holds other maps as one program, if all of those allow it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx

from mtt.kernels import Ring
from mtt.measure import Jitted

Method = TypeVar("Method", bound=Callable[..., object])

_ACTIVATIONS = *vars(jax.nn).values(), jnp.sin, jnp.cos


def jit_with_parts(condition: Method) -> Method:
    """Like `mtt.jit`, for the `condition` of a map that may hold a user's maps or functions.

    Those may print, read values or change between calls, unless they are decorated themselves.
    With any such part the map runs as plain Python, and each decorated part compiles on its own.
    """
    return cast(Method, _JittedWithParts(condition))


def is_one_program(model: nnx.Module) -> bool:
    """Tell whether the model may be padded and compiled as a whole.

    Each in-context map in it must have a decorated `condition`, and hold only fixed functions. It
    must also have no ring, since a program with several can deadlock on CPUs when it is read from
    JAX's cache on disk.
    """
    is_map = hasattr(model, "condition")
    if is_map and not isinstance(getattr(type(model), "condition", None), Jitted):
        return False

    def allows(part: object) -> bool:
        if isinstance(part, nnx.Module):
            return is_one_program(part)
        if isinstance(part, nnx.Variable):
            return True
        if callable(part):
            return not is_map or _is_fixed(part)
        return not isinstance(part, Ring)

    # This runs in every call, and `nnx.iter_modules` would take longer than a small model does.
    return all(map(allows, jax.tree.leaves(list(vars(model).values()), is_leaf=_is_part)))


def _is_part(x: object) -> bool:
    """Tell whether `is_one_program` looks at this as a whole."""
    return isinstance(x, nnx.Module) or callable(x)


def _is_fixed(f: Callable[..., object]) -> bool:
    """Tell whether a function cannot change: it is decorated, or is one of JAX's activations."""
    if isinstance(f, functools.partial):
        return _is_fixed(f.func)
    # A class only builds parts, and those are checked on their own.
    return isinstance(f, Jitted | type) or any(f is known for known in _ACTIVATIONS)


def rings_of(model: object) -> list[Ring]:
    """List the `Ring` kernels in a model, which split its atoms between devices."""
    parts = nnx.iter_modules(model) if isinstance(model, nnx.Module) else ()
    kernels = [vars(part).get("kernel") for _, part in parts]
    return [kernel for kernel in kernels if isinstance(kernel, Ring)]


class _JittedWithParts(Jitted):
    """A method that is compiled only on those models that are one program."""

    def __call__(self, *arguments: Any, **keywords: object) -> Any:
        call = super().__call__ if is_one_program(arguments[0]) else self.__wrapped__
        return call(*arguments, **keywords)
