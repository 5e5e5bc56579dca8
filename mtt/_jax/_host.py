"""A function with two implementations, of which one may call back to the host.

A callback stops an export, and makes an accelerator wait. So the choice falls when the program is
lowered, as only then is its use known. The implementation that is not chosen is never traced.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import jax
import numpy as np
from jax.core import AbstractValue
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, ArrayLike

from mtt._jax._batching import Axes, batch_in_front
from mtt._jax._sharding import may_call_out, varying

Arrays = Sequence[Array]

_NAME = "mtt_implementations"
_numbers = itertools.count()


class Implementations(Protocol):
    """Two ways to compute the same arrays: one in NumPy on the host, and one in JAX.

    It must be hashable, and equal to another only if both compute the same.
    """

    def shapes(self, *arrays: Array) -> Arrays:
        """Return any arrays of the results' types, by a function that is quick to trace."""
        ...

    def prefers_host(self, *shapes: tuple[int, ...]) -> bool:
        """Tell whether arrays of these shapes should go to the host, if a program may call it."""
        ...

    def on_host(self, *arrays: np.ndarray) -> Sequence[ArrayLike]:
        """Compute in NumPy alone. A call to JAX from within a program can deadlock."""
        ...

    def in_jax(self, *arrays: Array) -> Arrays:
        """Compute in JAX, for a program that does not call the host."""
        ...

    def refuse_derivative(self) -> None:
        """Raise an error that says why the function has no derivative."""
        ...


def call_either(implementations: Implementations, *arrays: Array) -> Arrays:
    """Call the implementation that suits the program that is being built. It works under `vmap`."""
    return _either.bind(*varying(arrays), implementations=implementations, batch_axes=0)


def _mapped(f: Callable[..., Arrays], batch_axes: int) -> Callable[..., Arrays]:
    """Map f over so many leading axes."""
    for _ in range(batch_axes):
        f = jax.vmap(f)
    return f


@functools.partial(jax.jit, static_argnames=("implementations", "batch_axes"))
def _compiled(*arrays: Array, implementations: Implementations, batch_axes: int) -> Arrays:
    return _either.bind(*arrays, implementations=implementations, batch_axes=batch_axes)


def _run(*arrays: Array, implementations: Implementations, batch_axes: int) -> Arrays:
    """Evaluate the primitive outside any program, by compiling one for it alone."""
    with jax.disable_jit(False):  # only a lowering can choose
        return _compiled(*arrays, implementations=implementations, batch_axes=batch_axes)


def _abstract(
    *avals: AbstractValue, implementations: Implementations, batch_axes: int
) -> Sequence[AbstractValue]:
    return jax.make_jaxpr(_mapped(implementations.shapes, batch_axes))(*avals).out_avals


def _batch(
    arrays: Arrays, axes: Axes, *, implementations: Implementations, batch_axes: int
) -> tuple[Arrays, list[int]]:
    arrays = batch_in_front(arrays, axes)
    results = _either.bind(*arrays, implementations=implementations, batch_axes=batch_axes + 1)
    return results, [0] * len(results)


def _jvp(*_: object, implementations: Implementations, batch_axes: int) -> None:
    implementations.refuse_derivative()


def _lower(
    context: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    implementations: Implementations,
    batch_axes: int,
) -> Sequence[mlir.ir.Value | Sequence[mlir.ir.Value]]:
    """Lower the primitive to a Python callback if it may and prefers to, and otherwise to JAX."""
    inputs: Sequence[Any] = context.avals_in
    outputs: Sequence[Any] = context.avals_out
    shapes = [aval.shape[batch_axes:] for aval in inputs]
    if not (may_call_out(context, {"cpu"}) and implementations.prefers_host(*shapes)):
        return mlir.lower_fun(_mapped(implementations.in_jax, batch_axes))(context, *operands)

    def callback(*arrays: np.ndarray) -> Sequence[np.ndarray]:
        results = [np.empty(aval.shape, aval.dtype) for aval in outputs]
        for index in np.ndindex(arrays[0].shape[:batch_axes]):
            values = implementations.on_host(*(array[index] for array in arrays))
            for result, value in zip(results, values, strict=True):
                result[index] = value
        return results

    # `jax.pure_callback` would copy the arrays on JAX's threads, which may all be in callbacks.
    results, _, _ = mlir.emit_python_callback(
        context,
        callback,
        None,
        operands,
        inputs,
        outputs,
        has_side_effect=False,
        returns_token=False,
    )
    name = mlir.ir.StringAttr.get(str(_number_of(implementations)))
    call = cast(Any, results[0]).owner
    call.attributes["mhlo.frontend_attributes"] = mlir.ir.DictAttr.get({_NAME: name})
    return results


@functools.cache
def _number_of(implementations: Implementations) -> int:
    """Number the implementations, so that the text of a program shows which one it calls."""
    return next(_numbers)


def has_unnamed_callback(text: str) -> bool:
    """Tell whether a lowered program calls a Python function that its text does not identify."""
    calls = re.findall(r"custom_call @\w*callback.*", text)
    return any(_NAME not in call for call in calls)


_either = Primitive("mtt_either")
_either.multiple_results = True
_either.def_impl(_run)
_either.def_abstract_eval(_abstract)
ad.primitive_jvps[_either] = _jvp
batching.primitive_batchers[_either] = _batch
mlir.register_lowering(_either, _lower, cacheable=False)  # each callback has a number of its own
