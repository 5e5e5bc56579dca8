"""A linear function with its own transpose.

As the tangent in a `custom_jvp`, it gives a function its own backward pass, and unlike
`custom_vjp` it keeps forward mode and higher orders.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef
from jaxtyping import Array

from mtt._jax.batching import Axes, batch_in_front

Point = TypeVar("Point", contravariant=True)
Tangent = Array | ad.Zero


class LinearMap(Protocol[Point]):
    """A hashable family of linear maps, one at each point. Both methods take any batch axes."""

    def apply(self, point: Point, vectors: Sequence[Array]) -> Array:
        """The map's value, in a form that JAX can differentiate."""
        ...

    def transpose(self, point: Point, cotangent: Array, wanted: Sequence[bool]) -> Sequence[Array]:
        """The cotangent of each vector. Those that are not wanted may hold anything."""
        ...


def apply_linear(linear: LinearMap[Point], point: Point, vectors: Sequence[Array]) -> Array:
    """`linear.apply(point, vectors)`, which reverse mode transposes with `linear.transpose`.

    The point is a pytree, and the result has the shape and the type of its first leaf.
    """
    leaves, structure = jax.tree.flatten(point)
    return _linear.bind(*leaves, *vectors, call=_Call(linear, structure))


@dataclass(frozen=True)
class _Call(Generic[Point]):
    """The static part of a call. The primitive's arguments are the point's leaves, then vectors."""

    linear: LinearMap[Point]
    structure: PyTreeDef  # pyright: ignore[reportInvalidTypeForm]


def _unflatten(arrays: Sequence[Array], call: _Call[Point]) -> tuple[Point, Sequence[Array]]:
    count = call.structure.num_leaves
    return jax.tree.unflatten(call.structure, arrays[:count]), arrays[count:]


def _evaluate(*arrays: Array, call: _Call) -> Array:
    point, vectors = _unflatten(arrays, call)
    return call.linear.apply(point, vectors)


def _jvp(
    arrays: Sequence[Array], tangents: Sequence[Tangent], *, call: _Call
) -> tuple[Array, Array]:
    evaluate = functools.partial(_evaluate, call=call)
    return jax.jvp(evaluate, tuple(arrays), instantiated(tangents))


def _transpose(cotangent: Tangent, *arrays: Array, call: _Call) -> list[Array | None]:
    point, vectors = _unflatten(arrays, call)
    wanted = [ad.is_undefined_primal(vector) for vector in vectors]
    cotangents = call.linear.transpose(point, ad.instantiate_zeros(cotangent), wanted)
    return [None] * call.structure.num_leaves + where_unknown(vectors, cotangents)


def _batch(arrays: Sequence[Array], axes: Axes, *, call: _Call) -> tuple[Array, int]:
    return _linear.bind(*batch_in_front(arrays, axes), call=call), 0


def instantiated(tangents: Sequence[Tangent]) -> tuple[Array, ...]:
    """The tangents, with arrays in place of JAX's symbolic zeros."""
    return tuple(ad.instantiate_zeros(tangent) for tangent in tangents)


def where_unknown(arguments: Sequence[object], cotangents: Sequence[Array]) -> list[Array | None]:
    """What a transpose rule returns: a cotangent for just the arguments that are solved for."""
    return [
        cotangent if ad.is_undefined_primal(argument) else None
        for argument, cotangent in zip(arguments, cotangents, strict=True)
    ]


_linear = Primitive("mtt_linear")
_linear.def_impl(_evaluate)
_linear.def_abstract_eval(lambda first, *others, call: first)
mlir.register_lowering(_linear, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_linear] = _jvp
ad.primitive_transposes[_linear] = _transpose
batching.primitive_batchers[_linear] = _batch
