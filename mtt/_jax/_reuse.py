"""Compiles a program once, however many functions turn out to compute it.

`jax.jit` knows a function by its identity. So it compiles a new closure again, and serves an old
program for a function whose globals have changed. Here the function is traced anew, and known by
the operations that it performs. The arrays that it closes over become arguments.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxpr_as_fun
from jaxtyping import Array, PyTree

from mtt._jax._compiling import quick_options
from mtt._jax._tracers import current_program, is_outermost

T = TypeVar("T")

_MOST_PROGRAMS = 32
# They say how to differentiate or batch a call, and are new objects in each trace.
_RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "rule"})


def reusing_jit(f: Callable[..., T]) -> Callable[..., T]:
    """`jax.jit`, which reuses any earlier program that is the same."""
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
            by_types[types] = _traced(f, arguments)
        return by_types[types](leaves)

    return call


def _afresh(f: Callable[..., T]) -> Callable[..., T]:
    """A new function, of which JAX remembers nothing."""
    return functools.wraps(f)(lambda *arguments: f(*arguments))


def _traced(f: Callable[..., T], arguments: tuple[PyTree, ...]) -> Callable[[list[Array]], T]:
    closed, shapes = jax.make_jaxpr(_afresh(f), return_shape=True)(*arguments)
    results = jax.tree.structure(shapes)
    constants = list(map(_on_device, closed.consts))
    name = getattr(f, "__name__", "program")
    # Under `grad` or `vmap` the rules matter, so the arguments must hold the very same functions.
    transformed = None if is_outermost() else jax.tree.structure(arguments)
    run = _compiled(_Program(_Describer().jaxpr(closed.jaxpr), transformed, closed.jaxpr, name))
    return lambda leaves: jax.tree.unflatten(results, run(constants, leaves))


def _on_device(constant: Array | np.ndarray) -> Array:
    """A copy of a NumPy array, which its owner may change."""
    if isinstance(constant, np.ndarray):
        return jax.device_put(constant, may_alias=False)
    return constant


@dataclass(frozen=True)
class _Program:
    description: Hashable
    transformed: Hashable
    jaxpr: Jaxpr = field(compare=False)
    name: str = field(compare=False)


@functools.lru_cache(_MOST_PROGRAMS)
def _compiled(program: _Program) -> Callable[[list[Array], list[Array]], list[Array]]:
    def run(constants: list[Array], leaves: list[Array]) -> list[Array]:
        return jaxpr_as_fun(ClosedJaxpr(program.jaxpr, constants))(*leaves)

    run.__name__ = program.name
    return jax.jit(run, compiler_options=quick_options() if program.transformed is None else None)


class _Describer:
    """Makes a value of a jaxpr, which is equal for two only if they compute the same.

    What it does not know, such as a callback, is compared as JAX's own caches compare it.
    """

    def __init__(self) -> None:
        self._known: dict[Jaxpr, Hashable] = {}

    def jaxpr(self, jaxpr: Jaxpr) -> Hashable:
        if jaxpr not in self._known:
            self._known[jaxpr] = self._describe(jaxpr)
        return self._known[jaxpr]

    def _describe(self, jaxpr: Jaxpr) -> Hashable:
        numbers: dict[Var, int] = {}

        def atom(x: Var | Literal) -> Hashable:
            if isinstance(x, Literal):
                return x.aval, _digest(x.val)
            return x.aval, numbers.setdefault(x, len(numbers))

        def atoms(*xs: Var | Literal) -> Hashable:
            return tuple(map(atom, xs))

        lines = [atoms(*jaxpr.constvars), atoms(*jaxpr.invars)]
        for equation in jaxpr.eqns:
            rules = _RULES if equation.primitive.name.startswith("custom_") else ()
            settings = [(k, self._setting(x)) for k, x in equation.params.items() if k not in rules]
            wires = atoms(*equation.invars), atoms(*equation.outvars)
            lines.append((equation.primitive, wires, tuple(settings), repr(equation.ctx)))
        return *lines, atoms(*jaxpr.outvars)

    def _setting(self, value: object) -> Hashable:
        if isinstance(value, ClosedJaxpr):
            return self.jaxpr(value.jaxpr), tuple(map(_digest, value.consts))
        if isinstance(value, Jaxpr):
            return self.jaxpr(value)
        if isinstance(value, tuple):
            return type(value), tuple(map(self._setting, value))
        return type(value), value


def _digest(constant: Array | np.ndarray | complex) -> Hashable:
    is_key = jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
    if is_key and isinstance(constant, jax.Array):
        constant = jax.random.key_data(constant)
    return hashlib.sha256(np.asarray(constant).tobytes()).digest()
