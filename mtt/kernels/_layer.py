"""A linear layer, fused with the layer norm or the GELU in front of it.

Each of the three primitives here is defined by a plain function, which gives its derivatives and
its program on every platform. On a CPU, two of them have a shortcut in C++.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from mtt._jax.sharding import is_partitioned, varying
from mtt.kernels._library import library

Before = Literal["nothing", "standardise", "gelu"]
Arrays = Sequence[Array]

_LARGEST_MATRIX = 2**16  # entries; a larger one leaves the cache, and XLA's product is then quicker


class _Form(NamedTuple):
    before: Before
    epsilon: float
    widths: tuple[int, ...]


def fuses(entries: int) -> bool:
    """Whether a matrix of this size is small enough for the shortcut."""
    return 0 < entries <= _LARGEST_MATRIX


def layer(
    x: Float[Array, "m a"],
    matrix: Float[Array, "a b"],
    bias: Float[Array, " b"] | None = None,
    *,
    before: Before = "nothing",
    epsilon: float = 0,
    widths: Sequence[int] | None = None,
) -> list[Float[Array, "m _"]]:
    """before(x) @ matrix + bias, cut into columns of the given widths."""
    bias = jnp.zeros_like(matrix, shape=matrix.shape[1]) if bias is None else bias
    dtype = jnp.result_type(x, matrix, bias)
    form = _Form(before, float(epsilon), tuple(widths or matrix.shape[1:]))
    return _layer.bind(*varying([array.astype(dtype) for array in (x, matrix, bias)]), form=form)


def _apply(x: Array, matrix: Array, bias: Array, *, form: _Form) -> Arrays:
    if form.before == "gelu":
        x = jax.nn.gelu(x)
    elif form.before == "standardise":
        # The squares of half-precision numbers overflow too soon.
        precise = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        variance = precise.var(-1, keepdims=True)  # in two passes, to survive a large offset
        x = jax.nn.standardize(precise, variance=variance, epsilon=form.epsilon).astype(x.dtype)
    return jnp.split(x @ matrix + bias, list(itertools.accumulate(form.widths))[:-1], axis=-1)


def _push(x: Array, matrix: Array, dx: Array, dmatrix: Array, db: Array, *, form: _Form) -> Arrays:
    primals = x, matrix, jnp.zeros_like(db)
    return jax.jvp(functools.partial(_apply, form=form), primals, (dx, dmatrix, db))[1]


def _pull(x: Array, matrix: Array, *cotangents: Array, form: _Form) -> Arrays:
    primals = x, matrix, jnp.zeros_like(matrix, shape=matrix.shape[1])
    return jax.vjp(functools.partial(_apply, form=form), *primals)[1](list(cotangents))


def _pull_afresh(x: Array, matrix: Array, *cotangents: Array, form: _Form) -> Arrays:
    """`_pull`, without the memory for what came before the product in the forward pass.

    XLA would store that, to compute it only once. On a CPU it sees through a barrier, but not into
    a branch. The other branch is for a matrix of NaNs, whose gradients are of no use.
    """
    pull = functools.partial(_pull, x, matrix, *cotangents, form=form)
    nans = tuple(jnp.full_like(like, jnp.nan) for like in (x, matrix, matrix[0]))
    return jax.lax.cond(jnp.isnan(matrix).all(), lambda: nans, pull)


def _batch(plain: Callable[..., Arrays], arrays: Arrays, axes: Any, form: _Form) -> Any:
    results = jax.vmap(functools.partial(plain, form=form), tuple(axes))(*arrays)
    return results, [0] * len(results)


def _primitive(
    name: str, plain: Callable[..., Arrays], native: bool, split_on_cpu: Any = None
) -> Primitive:
    """A primitive that is `plain` in every respect, and calls `name` in C++ where that pays."""
    plain = jax.jit(plain, static_argnames="form")

    def abstract(*avals: Any, form: _Form) -> Any:
        return jax.make_jaxpr(functools.partial(plain, form=form))(*avals).out_avals

    def jvp(arrays: Arrays, tangents: Any, form: _Form) -> Any:
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(plain, form=form), tuple(arrays), tangents)

    def anywhere(context: Any, *operands: Any, form: _Form, cpu: bool = False) -> Any:
        # Examples and atoms may each be split between devices, so they must stay two axes.
        if is_partitioned(context):
            return mlir.lower_fun((cpu and split_on_cpu) or plain)(context, *operands, form=form)
        if context.avals_in[0].ndim == 2:
            return (on_cpu if cpu else lower)(context, *operands, form=form)

        def as_rows(*arrays: Array) -> Arrays:
            rows = math.prod(arrays[0].shape[:-1])
            flat = (x.reshape(rows, x.shape[-1]) if x.ndim > 2 else x for x in arrays)
            pairs = zip(primitive.bind(*flat, form=form), context.avals_out, strict=True)
            return [y.reshape(aval.shape) for y, aval in pairs]

        return mlir.lower_fun(as_rows)(context, *operands)

    def on_cpu(context: Any, *operands: Any, form: _Form) -> Any:
        x, matrix = context.avals_in[:2]
        # An exported program may run where the library is missing.
        exported = context.module_context.lowering_parameters.for_export
        suits = x.dtype == jnp.float32 and x.size and fuses(matrix.size)
        if exported or not suits or library().problem:
            return lower(context, *operands, form=form)
        return jax.ffi.ffi_lowering(name)(
            context,
            *operands,
            instruction_set=library().instruction_sets[0],
            before=form.before,
            epsilon=np.float32(form.epsilon),
        )

    primitive, lower = Primitive(name), mlir.lower_fun(plain)
    primitive.multiple_results = True
    primitive.def_impl(plain)
    primitive.def_abstract_eval(abstract)
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = functools.partial(_batch, plain)
    mlir.register_lowering(primitive, anywhere)
    if native:
        mlir.register_lowering(primitive, functools.partial(anywhere, cpu=True), platform="cpu")
    return primitive


_layer = _primitive("mtt_layer_forward", _apply, native=True)
_tangent = _primitive("mtt_layer_tangent", _push, native=False)
_cotangent = _primitive("mtt_layer_backward", _pull, native=True, split_on_cpu=_pull_afresh)


def _layer_jvp(arrays: Arrays, tangents: Any, form: _Form) -> Any:
    tangents = map(ad.instantiate_zeros, tangents)
    return _layer.bind(*arrays, form=form), _tangent.bind(*arrays[:2], *tangents, form=form)


def _tangent_transpose(cotangents: Any, x: Array, matrix: Array, *tangents: Any, form: Any) -> Any:
    gradients = _cotangent.bind(x, matrix, *map(ad.instantiate_zeros, cotangents), form=form)
    return [None, None, *_where_unknown(tangents, gradients)]


def _cotangent_transpose(
    tangents: Any, x: Array, matrix: Array, *cotangents: Any, form: Any
) -> Any:
    pushed = _tangent.bind(x, matrix, *map(ad.instantiate_zeros, tangents), form=form)
    return [None, None, *_where_unknown(cotangents, pushed)]


def _where_unknown(arguments: Any, results: Arrays) -> list[Array | None]:
    pairs = zip(arguments, results, strict=True)
    return [result if ad.is_undefined_primal(argument) else None for argument, result in pairs]


def _layer_batch(arrays: Arrays, axes: Any, form: _Form) -> Any:
    """Examples that share the parameters are just more rows."""
    if axes[1] is not None or axes[2] is not None:
        return _batch(_apply, arrays, axes, form)
    results = _layer.bind(jnp.moveaxis(arrays[0], axes[0], 0), *arrays[1:], form=form)
    return results, [0] * len(results)


ad.primitive_jvps[_layer] = _layer_jvp
ad.primitive_transposes[_tangent] = _tangent_transpose
ad.primitive_transposes[_cotangent] = _cotangent_transpose
batching.primitive_batchers[_layer] = _layer_batch
