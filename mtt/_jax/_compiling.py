"""Settings of the compiler, which shorten the wait on a CPU and avoid its deadlocks."""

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
    """Return XLA's options that halve the time to compile for a CPU.

    A model's heavy work is in C++ and in matrix products, so it runs as fast.
    """
    if jax.default_backend() != "cpu" or jax.config.read("jax_disable_most_optimizations"):
        return {}
    options: dict[str, bool | int] = {"xla_backend_optimization_level": 1}
    if jax.__version__.startswith("0.10."):  # later versions have only the new emitters
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def quick_jit(f: Callable[Arguments, T], most: int | None = None) -> Callable[Arguments, T]:
    """Like `jax.jit`, with `quick_options` unless an argument has more than `most` entries.

    Only an outermost call gets the options, as JAX refuses them on a nested one.
    """
    inner = jax.jit(f)

    @functools.cache  # not yet, as asking for the back end would start it
    def outermost() -> Callable[Arguments, T]:
        return jax.jit(f, compiler_options=quick_options())

    def is_small(tree: object) -> bool:
        # With no bound, a model need not be walked in every call.
        return most is None or all(getattr(x, "size", 1) <= most for x in jax.tree.leaves(tree))

    @functools.wraps(f)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> T:
        compiled = outermost() if is_outermost() and is_small(arguments) else inner
        return compiled(*arguments, **keywords)

    return call


def for_several_cpus(compiled: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Wrap a program that exchanges arrays between CPUs, to avoid two deadlocks of jaxlib 0.10.

    One comes when many calls are under way, so each call waits for its result. The other comes in
    a program that was read from the cache on disk, whose exchanges each device may start in an
    order of its own. So the program is never written there.
    """

    @functools.wraps(compiled)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> T:
        with persistent_cache_min_compile_time_secs(math.inf):  # in this thread alone
            return jax.block_until_ready(compiled(*arguments, **keywords))

    return call
