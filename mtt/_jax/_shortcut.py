"""Primitives that are defined by a plain JAX function of rows, and that may call C++ instead.

The plain function gives the derivatives, and the program on every platform. Whether to take the
shortcut is decided when the program is lowered, as only then are its platform and its mesh known.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.core import AbstractValue
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from mtt._jax._batching import Axes
from mtt._jax._linear import Tangent, instantiated
from mtt._jax._sharding import is_partitioned

Arrays = Sequence[Array]
Plain = Callable[..., Arrays]  # f(*arrays, form=), where the form is static
Attributes = Mapping[str, object]


class Definition(NamedTuple):
    """A function whose first argument holds rows. Any axes before those are just more rows.

    Attributes:
        name: The name of the primitive, and of the target in XLA's foreign function interface.
        plain: The function, in JAX.
        shortcut: Takes what `plain` takes, but reads only shapes and dtypes. It returns the
            attributes of the call to C++, or `None` if that does not suit them.
        split_on_cpu: What stands in for `plain` in a program that is split between CPUs.
    """

    name: str
    plain: Plain
    shortcut: Callable[..., Attributes | None] | None = None
    split_on_cpu: Plain | None = None


def with_shortcut(definition: Definition) -> Primitive:
    """Make a primitive that acts as the plain function does, and calls C++ where that pays."""
    plain = jax.jit(definition.plain, static_argnames="form")

    def abstract(*avals: AbstractValue, form: Hashable) -> Sequence[AbstractValue]:
        return jax.make_jaxpr(functools.partial(plain, form=form))(*avals).out_avals

    def jvp(arrays: Arrays, tangents: Sequence[Tangent], form: Hashable) -> tuple[Arrays, Arrays]:
        return jax.jvp(functools.partial(plain, form=form), tuple(arrays), instantiated(tangents))

    primitive = Primitive(definition.name)
    primitive.multiple_results = True
    primitive.def_impl(plain)
    primitive.def_abstract_eval(abstract)
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = functools.partial(batch_plainly, plain)

    portable = Definition(definition.name, plain)
    mlir.register_lowering(primitive, functools.partial(_lower, primitive, portable))
    if definition.shortcut is not None:
        on_cpu = definition._replace(plain=plain)
        mlir.register_lowering(primitive, functools.partial(_lower, primitive, on_cpu), "cpu")
    return primitive


def batch_plainly(
    plain: Plain, arrays: Arrays, axes: Axes, form: Hashable
) -> tuple[Arrays, list[int]]:
    """Batch a primitive by mapping its plain function."""
    results = jax.vmap(functools.partial(plain, form=form), tuple(axes))(*arrays)
    return results, [0] * len(results)


def _lower(
    primitive: Primitive,
    definition: Definition,
    context: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    form: Hashable,
) -> Sequence[mlir.ir.Value | Sequence[mlir.ir.Value]]:
    """Lower to the call to C++ if the program allows it, and otherwise to the plain function."""
    # Examples and atoms may each be split between devices, so they must stay two axes.
    if is_partitioned(context):
        split = definition.split_on_cpu or definition.plain
        return mlir.lower_fun(split)(context, *operands, form=form)

    if len(_shape(context.avals_in[0])) != 2:
        shapes = [_shape(aval) for aval in context.avals_out]
        as_rows = functools.partial(_as_rows, primitive, shapes, form)
        return mlir.lower_fun(as_rows)(context, *operands)

    # An exported program may run where the library is missing.
    exported = context.module_context.lowering_parameters.for_export
    if definition.shortcut is not None and not exported:
        attributes = definition.shortcut(*context.avals_in, form=form)
        if attributes is not None:
            return jax.ffi.ffi_lowering(definition.name)(context, *operands, **attributes)
    return mlir.lower_fun(definition.plain)(context, *operands, form=form)


def _as_rows(
    primitive: Primitive, shapes: Sequence[tuple[int, ...]], form: Hashable, *arrays: Array
) -> Arrays:
    """Apply the primitive with all leading axes flattened into rows, and restore their shapes."""
    rows = math.prod(arrays[0].shape[:-1])
    flat = [x.reshape(rows, x.shape[-1]) if x.ndim > 2 else x for x in arrays]
    results = primitive.bind(*flat, form=form)
    return [y.reshape(shape) for y, shape in zip(results, shapes, strict=True)]


def _shape(aval: AbstractValue) -> tuple[int, ...]:
    return aval.shape  # pyright: ignore[reportAttributeAccessIssue]
