"""A function with a version that calls a library, and a plain one for the programs that may not.

An exported program may run where the library is missing, and XLA cannot split a call to CUDA
between devices. So the choice falls when the program is lowered, as only then is its use known.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.core import AbstractValue
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, PyTree

from mtt._jax._batching import Axes
from mtt._jax._sharding import may_call_out, varying

Tree = TypeVar("Tree")
Arrays = Sequence[Array]
Test = Callable[[mlir.LoweringRuleContext], bool]

_PLATFORMS = {"cuda"}


def call_on_gpu(cuda: Callable[..., Tree], plain: Callable[..., Tree], *trees: PyTree) -> Tree:
    """Return cuda(*trees) in a program that may call CUDA, and plain(*trees) in any other.

    Both must give results of the same types. The call works under `vmap`, but has no derivative.
    """
    results = _call(_may_call_cuda, cuda, plain, trees)
    return jax.tree.unflatten(jax.tree.structure(jax.eval_shape(cuda, *trees)), results)


def unless_exported(
    native: Callable[..., Arrays], plain: Callable[..., Arrays], *trees: PyTree
) -> Arrays:
    """Return the arrays native(*trees), or plain(*trees) in an export, as `call_on_gpu` does."""
    return _call(_is_not_exported, native, plain, trees)


def _may_call_cuda(context: mlir.LoweringRuleContext) -> bool:
    return may_call_out(context, _PLATFORMS)


def _is_not_exported(context: mlir.LoweringRuleContext) -> bool:
    return not context.module_context.lowering_parameters.for_export


def _call(
    is_allowed: Test, native: Callable[..., PyTree], plain: Callable[..., PyTree], trees: PyTree
) -> Arrays:
    arrays, structure = jax.tree.flatten(varying(trees))
    precision = jax.default_matmul_precision.value
    return _either.bind(
        *arrays, versions=_Versions(is_allowed, native, plain, structure, precision)
    )


class _Versions(NamedTuple):
    """Both versions, and what they need to be traced later on flat arrays."""

    is_allowed: Test
    native: Callable[..., PyTree]
    plain: Callable[..., PyTree]
    structure: Any
    precision: str | None
    mapped: tuple[Axes, ...] = ()  # the axes of each enclosing `vmap`, from the innermost

    def call(self, version: Callable[..., PyTree], *arrays: Array) -> Arrays:
        def flat(*arrays: Array) -> Arrays:
            return jax.tree.leaves(version(*jax.tree.unflatten(self.structure, arrays)))

        with jax.default_matmul_precision(self.precision):
            return functools.reduce(jax.vmap, self.mapped, flat)(*arrays)


@functools.partial(jax.jit, static_argnames="versions")
def _compiled(*arrays: Array, versions: _Versions) -> Arrays:
    return _either.bind(*arrays, versions=versions)


def _run(*arrays: Array, versions: _Versions) -> Arrays:
    """Evaluate the primitive outside any program, by compiling one for it alone."""
    with jax.disable_jit(False):  # only a lowering can choose
        return _compiled(*arrays, versions=versions)


def _abstract(*avals: AbstractValue, versions: _Versions) -> Sequence[AbstractValue]:
    return jax.make_jaxpr(functools.partial(versions.call, versions.native))(*avals).out_avals


def _batch(arrays: Arrays, axes: Axes, *, versions: _Versions) -> tuple[Arrays, list[int]]:
    versions = versions._replace(mapped=(*versions.mapped, tuple(axes)))
    results = _either.bind(*arrays, versions=versions)
    return results, [0] * len(results)


def _lower(
    context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, versions: _Versions
) -> Sequence[mlir.ir.Value | Sequence[mlir.ir.Value]]:
    version = versions.native if versions.is_allowed(context) else versions.plain
    return mlir.lower_fun(functools.partial(versions.call, version))(context, *operands)


_either = Primitive("mtt_native_or_plain")
_either.multiple_results = True
_either.def_impl(_run)
_either.def_abstract_eval(_abstract)
batching.primitive_batchers[_either] = _batch
mlir.register_lowering(_either, _lower)
