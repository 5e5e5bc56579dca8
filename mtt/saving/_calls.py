"""Lets a user's registered class remember the arguments with which it was built.

mtt's own classes need none of this, because they keep each argument as an attribute.
"""

import functools
import inspect
from dataclasses import dataclass, field

import jax
import numpy as np
from flax import nnx

CALL = "_constructor_call"  # the attribute in which a module remembers its arguments


@dataclass(frozen=True)
class Submodule:
    """Stands for an argument that is a module, by the path at which its owner holds it."""

    path: tuple[object, ...] | None  # `None` if the owner does not hold it whole


@dataclass(frozen=True)
class Call:
    """The arguments that a module did not keep under their own names.

    All calls are equal, so that two models of one shape have the same pytree structure.
    """

    arguments: dict[str, object] = field(compare=False)


def parameters_of(cls: type) -> list[inspect.Parameter]:
    """Return the constructor's parameters, without `self`."""
    if cls.__init__ is object.__init__:
        return []
    return list(inspect.signature(cls.__init__).parameters.values())[1:]


def arguments_of(module: nnx.Module) -> dict[str, object]:
    """Return the arguments that would build a user's registered module again."""
    unkept = vars(module).get(CALL, Call({})).arguments
    known = vars(module) | unkept
    return {p.name: known[p.name] for p in parameters_of(type(module)) if p.name in known}


def remember_calls(cls: type[nnx.Module]) -> None:
    """Wrap the constructor, so that each instance gets a `Call`."""
    construct = cls.__init__
    signature = inspect.Signature(parameters_of(cls))
    if not signature.parameters:
        return

    @functools.wraps(construct)
    def construct_and_remember(self: nnx.Module, *arguments: object, **keywords: object) -> None:
        construct(self, *arguments, **keywords)
        if type(self) is not cls:
            return
        call = signature.bind(*arguments, **keywords)
        call.apply_defaults()
        unkept = {
            name: _without_arrays(value, self)
            for name, value in call.arguments.items()
            if name not in vars(self) or vars(self)[name] is not value
        }
        setattr(self, CALL, Call(unkept))

    cls.__init__ = construct_and_remember  # pyright: ignore[reportAttributeAccessIssue]


def _without_arrays(value: object, owner: nnx.Module) -> object:
    """Strip an argument of its arrays, which may be tracers, and are saved with the model."""
    if isinstance(value, nnx.Rngs):
        return nnx.Rngs
    if isinstance(value, nnx.Module):
        paths = (path for path, part in nnx.iter_modules(owner) if part is value)
        return Submodule(next(paths, None))
    if isinstance(value, jax.Array | np.ndarray):
        return jax.ShapeDtypeStruct(value.shape, value.dtype)
    if type(value) is list:
        return [_without_arrays(entry, owner) for entry in value]
    if type(value) is tuple:
        return tuple(_without_arrays(entry, owner) for entry in value)
    if type(value) is dict:
        return {key: _without_arrays(entry, owner) for key, entry in value.items()}
    return value
