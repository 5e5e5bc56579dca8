"""Compiles a map that holds other maps as one program, if all of those allow it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from flax import nnx

from mtt._jax import current_program
from mtt.kernels import Ring
from mtt.measure import Jitted

Method = TypeVar("Method", bound=Callable[..., object])


def jit_with_parts(condition: Method) -> Method:
    """Like `mtt.jit`, for the `condition` of a map whose parts may be a user's.

    A part that is not itself decorated may print, read values or change between calls. With any
    such part the map runs as plain Python, and each decorated part is still compiled on its own.
    """
    return cast(Method, _JittedWithParts(condition))


def is_one_program(model: nnx.Module) -> bool:
    """Tell whether the model may be padded and compiled as a whole.

    Each in-context map in it must have a decorated `condition`. It must also have no ring, since a
    program with several can deadlock on CPUs when it is read from JAX's cache on disk.
    """
    conditions = [getattr(type(part), "condition", None) for _, part in nnx.iter_modules(model)]
    is_decorated = all(isinstance(condition, Jitted | None) for condition in conditions)
    return is_decorated and not rings_of(model)


def rings_of(model: object) -> list[Ring]:
    """List the `Ring` kernels in a model, which split its atoms between devices."""
    parts = nnx.iter_modules(model) if isinstance(model, nnx.Module) else ()
    kernels = [vars(part).get("kernel") for _, part in parts]
    return [kernel for kernel in kernels if isinstance(kernel, Ring)]


class _JittedWithParts(Jitted):
    """A method that is compiled only on those models that are one program."""

    def __call__(self, *arguments: Any, **keywords: object) -> Any:
        is_whole = current_program() is None and is_one_program(arguments[0])
        call = super().__call__ if is_whole else self.__wrapped__
        return call(*arguments, **keywords)
