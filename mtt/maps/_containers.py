"""Compiles a map that holds other maps as one program, if all of those allow it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from flax import nnx

from mtt.measure import Jitted

Method = TypeVar("Method", bound=Callable[..., object])


def jit_with_parts(condition: Method) -> Method:
    """Like `mtt.jit`, for the `condition` of a map whose parts may be a user's.

    A part that is not itself decorated may print, read values or change between calls. With any
    such part the map runs as plain Python, and each decorated part is still compiled on its own.
    """
    return cast(Method, _JittedWithParts(condition))


def is_jitted(model: nnx.Module) -> bool:
    """Tell whether every in-context map in the model has `mtt.jit` on its `condition`."""
    parts = [part for _, part in nnx.iter_modules(model)]
    conditions = [getattr(type(part), "condition", None) for part in parts]
    return all(isinstance(condition, Jitted | None) for condition in conditions)


class _JittedWithParts(Jitted):
    def __call__(self, model: Any, *arguments: object, **keywords: object) -> Any:
        call = super().__call__ if is_jitted(model) else self.__wrapped__
        return call(model, *arguments, **keywords)
