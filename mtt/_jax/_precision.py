"""By default, a GPU rounds the factors of a float32 product to 11 bits, and a TPU to 8."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


def highest_precision(f: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Decorate f so that its matrix products, and their derivatives, keep all bits of float32.

    A custom derivative is traced later than f, so its rule needs this decorator too.
    """

    @functools.wraps(f)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return f(*arguments, **keywords)

    return call
