"""`jit` for programs that a user waits for."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from mtt._jax.tracers import is_outermost

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


def quick_options() -> dict[str, bool | int]:
    """What halves the time that XLA takes to compile mtt's programs for a CPU.

    Their heavy work is in C++ and in matrix products, so they run as fast, with the same values.
    """
    if jax.default_backend() != "cpu" or jax.config.read("jax_disable_most_optimizations"):
        return {}
    options: dict[str, bool | int] = {"xla_backend_optimization_level": 1}
    if jax.__version__.startswith("0.10."):  # later versions have only the new emitters
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def quick_jit(
    f: Callable[Arguments, T], static_argnums: int | tuple[int, ...] = ()
) -> Callable[Arguments, T]:
    """`jax.jit`, with `quick_options` unless the call is part of a larger program."""
    inner = jax.jit(f, static_argnums=static_argnums)

    @functools.cache  # not yet, as asking for the back end would start it
    def outermost() -> Callable[Arguments, T]:
        return jax.jit(f, static_argnums=static_argnums, compiler_options=quick_options())

    @functools.wraps(f)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> T:
        compiled = outermost() if is_outermost() else inner
        return compiled(*arguments, **keywords)

    return call
