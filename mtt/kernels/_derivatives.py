"""The rules that let JAX differentiate, to any order, a kernel that has its own backward pass.

The forward pass has a `custom_jvp` whose tangent is a linear primitive. Reverse mode transposes
that primitive, which calls the backward pass. Forward mode and higher orders evaluate or
differentiate it, which goes through the same function in plain JAX.
"""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from mtt.kernels._kernel import Averages, Keys, Queries, Times, Values, Weights
from mtt.measure._dead import batch_in_front

Inputs = tuple[Queries, Keys, Values, Weights, Times]
Gradients = tuple[Array, ...]  # in q, k, v and w


class Softmax(NamedTuple):
    """The averages, each query's largest logit, and its total mass relative to that."""

    out: Averages
    peak: Float[Array, "*batch m H 1"]
    mass: Float[Array, "*batch m H 1"]


class Passes(Protocol):
    """A hashable value that computes attention in three ways."""

    def forward(self, inputs: Inputs) -> Softmax:
        """The value. It is never differentiated."""
        ...

    def backward(self, inputs: Inputs, known: Softmax, g: Averages, wants_dw: bool) -> Gradients:
        """The gradients of ⟨g, out⟩. They are never differentiated."""
        ...

    def plain(self, inputs: Inputs) -> Averages:
        """The value, in a form that JAX can differentiate."""
        ...


def differentiable(passes: Passes, inputs: Inputs) -> Averages:
    """The averages, with all their derivatives."""
    return _forward(passes, inputs).out


def _twin(passes: Passes, times: Times) -> Any:
    return lambda q, k, v, w: passes.plain((q, k, v, w, times))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(passes: Passes, inputs: Inputs) -> Softmax:
    return passes.forward(inputs)


@_forward.defjvp
def _forward_jvp(passes: Passes, primals: tuple[Inputs], tangents: Any) -> Any:
    (inputs,), directions = primals, tangents[0][:4]
    known = _forward(passes, inputs)
    tangent = _tangent.bind(*known, *jax.tree.leaves(inputs), *directions, passes=passes)
    # The peak and the mass only save work: no derivative is taken through them.
    return known, Softmax(tangent, jnp.zeros_like(known.peak), jnp.zeros_like(known.mass))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _backward(passes: Passes, wants_dw: bool, inputs: Inputs, known: Softmax, g: Array) -> Any:
    return tuple(passes.backward(inputs, known, g, wants_dw))


@_backward.defjvp
def _backward_jvp(passes: Passes, _: bool, primals: Any, tangents: Any) -> Any:
    (inputs, _, g), (directions, _, dg) = primals, tangents

    def backward(qkvw: tuple[Array, ...], g: Array) -> Gradients:
        return jax.vjp(_twin(passes, inputs[4]), *qkvw)[1](g)

    return jax.jvp(backward, (inputs[:4], g), (directions[:4], dg))


def _unpack(arrays: Any) -> tuple[Softmax, Inputs, Any]:
    """A primitive's arguments are flat: out, peak, mass, q, k, v, w, any times, and directions."""
    q, k, v, w, *times = arrays[3:-4]
    return Softmax(*arrays[:3]), (q, k, v, w, tuple(times) or None), tuple(arrays[-4:])


def _evaluate_tangent(*arrays: Array, passes: Passes) -> Array:
    _, inputs, directions = _unpack(arrays)
    return jax.jvp(_twin(passes, inputs[4]), inputs[:4], directions)[1]


def _differentiate_tangent(arrays: list[Array], tangents: list[Any], passes: Passes) -> Any:
    evaluate = functools.partial(_evaluate_tangent, passes=passes)
    return jax.jvp(evaluate, tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose_tangent(cotangent: Any, *arrays: Any, passes: Passes) -> list[Any]:
    known, inputs, directions = _unpack(arrays)
    wanted = [ad.is_undefined_primal(direction) for direction in directions]
    gradients = _backward(passes, wanted[3], inputs, known, ad.instantiate_zeros(cotangent))
    return [None] * (len(arrays) - 4) + [
        g if want else None for g, want in zip(gradients, wanted, strict=True)
    ]


_tangent = Primitive("mtt_attention_tangent")
_tangent.def_impl(_evaluate_tangent)
_tangent.def_abstract_eval(lambda out, *others, passes: out)
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate_tangent, multiple_results=False))
ad.primitive_jvps[_tangent] = _differentiate_tangent
ad.primitive_transposes[_tangent] = _transpose_tangent
batching.primitive_batchers[_tangent] = lambda arrays, axes, passes: (
    _tangent.bind(*batch_in_front(arrays, axes), passes=passes),
    0,
)
