"""Compiles a program once, however many functions turn out to compute it.

`jax.jit` knows a function by its identity. So it compiles a new closure again, and serves an old
program for a function whose globals have changed. Here the function is traced anew, and known by
the text of its lowered program. The arrays that it closes over become arguments.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jaxtyping import Array, PyTree

from mtt._jax._compiling import quick_options
from mtt._jax._host import has_unnamed_callback
from mtt._jax._tracers import current_program, is_outermost

T = TypeVar("T")

_MOST_PROGRAMS = 32


def reusing_jit(f: Callable[..., T]) -> Callable[..., T]:
    """Like `jax.jit`, but trace f anew, and reuse any earlier program that computes the same."""
    by_types: dict[Hashable, Callable[[list[Array]], T]] = {}

    def call(*arguments: PyTree) -> T:
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            return f(*arguments)
        if current_program() is not None:  # the larger program is what compiles
            return jax.jit(_afresh(f))(*arguments)
        leaves, structure = jax.tree.flatten(arguments)
        settings = jax.enable_x64.value, jax.default_matmul_precision.value, is_outermost()
        types = structure, tuple(map(jax.typeof, leaves)), settings
        if types not in by_types:
            by_types[types] = _prepared(f, arguments)
        return by_types[types](leaves)

    return call


def _afresh(f: Callable[..., T]) -> Callable[..., T]:
    """Wrap f in a new function, of which JAX remembers nothing."""
    return functools.wraps(f)(lambda *arguments: f(*arguments))


def _prepared(f: Callable[..., T], arguments: tuple[PyTree, ...]) -> Callable[[list[Array]], T]:
    """Trace f, and return it as a function of the leaves of its arguments."""
    closed, shapes = jax.make_jaxpr(_afresh(f), return_shape=True)(*arguments)
    jaxpr, results = closed.jaxpr, jax.tree.structure(shapes)
    constants = list(map(_on_device, closed.consts))
    leaves, structure = jax.tree.flatten(arguments)

    def program(constants: list[Array], leaves: list[Array]) -> list[Array]:
        return jaxpr_as_fun(ClosedJaxpr(jaxpr, constants))(*leaves)

    program.__name__ = getattr(f, "__name__", "program")
    options = quick_options() if is_outermost() else None
    # With unused arguments left out, programs that read different ones could have the same text.
    run = jax.jit(program, keep_unused=True, compiler_options=options)
    text = run.lower(constants, leaves).as_text()
    if not has_unnamed_callback(text):
        # The text shows no rule of differentiation. So under `grad` or `vmap`, the arguments must
        # also hold the very same functions.
        functions = None if is_outermost() else structure
        types = tuple(map(jax.typeof, [*constants, *leaves])), tuple(closed.out_avals)
        run = _first_like(_Program(hashlib.sha256(text.encode()).digest(), types, functions, run))
    return lambda leaves: jax.tree.unflatten(results, run(constants, leaves))


def _on_device(constant: Array | np.ndarray) -> Array:
    """Copy a NumPy array, as its owner may change it."""
    if isinstance(constant, np.ndarray):
        return jax.device_put(constant, may_alias=False)
    return constant


@dataclass(frozen=True)
class _Program:
    """A jitted function, which equals any other that computes the same."""

    checksum: bytes
    types: Hashable  # the text does not tell random keys from integers
    functions: Hashable
    run: Callable[..., list[Array]] = field(compare=False)


@functools.lru_cache(_MOST_PROGRAMS)
def _first_like(program: _Program) -> Callable[..., list[Array]]:
    """Return the function of the first equal program, which is compiled already."""
    return program.run
