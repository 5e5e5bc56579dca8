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

from mtt._jax._batching import Axes, batch_in_front

Point = TypeVar("Point", contravariant=True)
Result = TypeVar("Result")
Tangent = Array | ad.Zero


class LinearMap(Protocol[Point, Result]):
    """A hashable family of linear maps, one at each point. Its methods accept any batch axes."""

    def like_result(self, point: Point) -> Result:
        """Return leaves of the point that have the shapes and the dtypes of the result."""
        ...

    def apply(self, point: Point, vectors: Sequence[Array]) -> Result:
        """Apply the map at this point to the vectors, in a way that JAX can differentiate."""
        ...

    def transpose(self, point: Point, cotangent: Result, wanted: Sequence[bool]) -> Sequence[Array]:
        """Return the cotangent of each vector. Those that are not wanted may hold anything."""
        ...


def apply_linear(
    linear: LinearMap[Point, Result], point: Point, vectors: Sequence[Array]
) -> Result:
    """Compute `linear.apply(point, vectors)`, and use `linear.transpose` in reverse mode.

    The point and the result are pytrees.
    """
    leaves, structure = jax.tree.flatten(point)
    results = _linear.bind(*leaves, *vectors, call=_Call(linear, structure))
    return jax.tree.unflatten(jax.tree.structure(linear.like_result(point)), results)


@dataclass(frozen=True)
class _Call(Generic[Point, Result]):
    """The static part of a call. The primitive's arguments are the point's leaves, then vectors."""

    linear: LinearMap[Point, Result]
    structure: PyTreeDef  # pyright: ignore[reportInvalidTypeForm]


def _unflatten(
    arrays: Sequence[Array], call: _Call[Point, Result]
) -> tuple[Point, Sequence[Array]]:
    """Split the primitive's arguments into the point and the vectors."""
    count = call.structure.num_leaves
    return jax.tree.unflatten(call.structure, arrays[:count]), arrays[count:]


def _evaluate(*arrays: Array, call: _Call) -> list[Array]:
    point, vectors = _unflatten(arrays, call)
    return jax.tree.leaves(call.linear.apply(point, vectors))


def _abstract(*avals: Array, call: _Call) -> list[Array]:
    point, _ = _unflatten(avals, call)
    return jax.tree.leaves(call.linear.like_result(point))


def _jvp(
    arrays: Sequence[Array], tangents: Sequence[Tangent], *, call: _Call
) -> tuple[list[Array], list[Array]]:
    evaluate = functools.partial(_evaluate, call=call)
    return jax.jvp(evaluate, tuple(arrays), instantiated(tangents))


def _transpose(results: Sequence[Tangent], *arrays: Array, call: _Call) -> list[Array | None]:
    point, vectors = _unflatten(arrays, call)
    wanted = [ad.is_undefined_primal(vector) for vector in vectors]
    structure = jax.tree.structure(call.linear.like_result(point))
    cotangent = jax.tree.unflatten(structure, instantiated(results))
    cotangents = call.linear.transpose(point, cotangent, wanted)
    return [None] * call.structure.num_leaves + where_unknown(vectors, cotangents)


def _batch(
    arrays: Sequence[Array], axes: Axes, *, call: _Call
) -> tuple[Sequence[Array], list[int]]:
    results = _linear.bind(*batch_in_front(arrays, axes), call=call)
    return results, [0] * len(results)


def instantiated(tangents: Sequence[Tangent]) -> tuple[Array, ...]:
    """Replace JAX's symbolic zeros among the tangents by arrays."""
    return tuple(ad.instantiate_zeros(tangent) for tangent in tangents)


def where_unknown(arguments: Sequence[object], cotangents: Sequence[Array]) -> list[Array | None]:
    """Keep the cotangents of just the arguments that are solved for, as a transpose rule must."""
    return [
        cotangent if ad.is_undefined_primal(argument) else None
        for argument, cotangent in zip(arguments, cotangents, strict=True)
    ]


_linear = Primitive("mtt_linear")
_linear.multiple_results = True
_linear.def_impl(_evaluate)
_linear.def_abstract_eval(_abstract)
mlir.register_lowering(_linear, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_linear] = _jvp
ad.primitive_transposes[_linear] = _transpose
batching.primitive_batchers[_linear] = _batch
