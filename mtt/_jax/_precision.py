"""By default, a GPU rounds the factors of a float32 product to 11 bits, and a TPU to 8."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


def unrounded(f: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """With full precision in the products of f, and in their derivatives.

    A custom derivative is traced later, so its rule needs this too.
    """

    @functools.wraps(f)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> T:
        with jax.default_matmul_precision("highest"):
            return f(*arguments, **keywords)

    return call
