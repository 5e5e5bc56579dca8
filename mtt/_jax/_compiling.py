"""`jit` for programs that a user waits for."""

import functools
import math
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax._src.config import persistent_cache_min_compile_time_secs

from mtt._jax._tracers import is_outermost

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


def quick_options() -> dict[str, bool | int]:
    """What halves the time that XLA takes to compile mtt's programs for a CPU.

    A model's heavy work is in C++ and in matrix products, so it runs as fast.
    """
    if jax.default_backend() != "cpu" or jax.config.read("jax_disable_most_optimizations"):
        return {}
    options: dict[str, bool | int] = {"xla_backend_optimization_level": 1}
    if jax.__version__.startswith("0.10."):  # later versions have only the new emitters
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def quick_jit(
    f: Callable[Arguments, T], static_argnums: int | tuple[int, ...] = (), most: int | None = None
) -> Callable[Arguments, T]:
    """`jax.jit`, with `quick_options` for an outermost call whose arrays have at `most` entries."""
    inner = jax.jit(f, static_argnums=static_argnums)

    @functools.cache  # not yet, as asking for the back end would start it
    def outermost() -> Callable[Arguments, T]:
        return jax.jit(f, static_argnums=static_argnums, compiler_options=quick_options())

    def is_small(tree: object) -> bool:
        # With no bound, a model need not be walked in every call.
        return most is None or all(getattr(x, "size", 1) <= most for x in jax.tree.leaves(tree))

    @functools.wraps(f)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> T:
        compiled = outermost() if is_outermost() and is_small(arguments) else inner
        return compiled(*arguments, **keywords)

    return call


# For a program whose own loops do the work, and which at a large size repays a full optimisation.
quick_if_small = functools.partial(quick_jit, most=4096)


def for_several_cpus(compiled: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Avoids two deadlocks of jaxlib 0.10, in programs that exchange arrays between CPUs.

    One comes when many calls are under way. The other is in a program that was read from the cache
    on disk, whose exchanges each device may then start in an order of its own.
    """

    @functools.wraps(compiled)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> T:
        with persistent_cache_min_compile_time_secs(math.inf):  # in this thread alone
            return jax.block_until_ready(compiled(*arguments, **keywords))

    return call
