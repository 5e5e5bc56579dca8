"""The rules that let JAX differentiate, to any order, a kernel that has its own backward pass.

The forward pass has a `custom_jvp` whose tangent is a linear map with its own transpose. Reverse
mode takes that transpose, which is the backward pass. Forward mode and higher orders evaluate or
differentiate the map, which goes through the same function in plain JAX.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._jax.linear import apply_linear
from mtt.kernels._kernel import Averages, Keys, Queries, Times, Values, Weights

PerHead = Float[Array, "*batch m H 1"]  # a number for each query and head


class Inputs(NamedTuple):
    """The arguments of `Kernel.average`."""

    q: Queries
    k: Keys
    v: Values
    w: Weights
    times: Times

    @property
    def qkvw(self) -> tuple[Queries, Keys, Values, Weights]:
        """Those that have a derivative."""
        return self.q, self.k, self.v, self.w


class Gradients(NamedTuple):
    """The gradients of a number in the inputs."""

    dq: Queries
    dk: Keys
    dv: Values
    dw: Weights


class Softmax(NamedTuple):
    """The averages, each query's largest logit, and its total mass relative to that."""

    out: Averages
    peak: PerHead
    mass: PerHead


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


def _plain(passes: Passes, times: Times) -> Callable[[Queries, Keys, Values, Weights], Averages]:
    return lambda q, k, v, w: passes.plain(Inputs(q, k, v, w, times))


@dataclass(frozen=True)
class _Derivative:
    """(dq, dk, dv, dw) ↦ the change of the averages, at a point whose softmax is known."""

    passes: Passes

    def apply(self, point: tuple[Softmax, Inputs], vectors: Sequence[Array]) -> Averages:
        _, inputs = point
        _, change = jax.jvp(_plain(self.passes, inputs.times), inputs.qkvw, tuple(vectors))
        return change

    def transpose(
        self, point: tuple[Softmax, Inputs], cotangent: Averages, wanted: Sequence[bool]
    ) -> Gradients:
        known, inputs = point
        *_, wants_dw = wanted
        return _backward(self.passes, wants_dw, inputs, known, cotangent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(passes: Passes, inputs: Inputs) -> Softmax:
    return passes.forward(inputs)


@_forward.defjvp
def _forward_jvp(
    passes: Passes, primals: tuple[Inputs], tangents: tuple[Inputs]
) -> tuple[Softmax, Softmax]:
    (inputs,) = primals
    (directions,) = tangents
    known = _forward(passes, inputs)
    change = apply_linear(_Derivative(passes), (known, inputs), directions.qkvw)
    # The peak and the mass only save work: no derivative is taken through them.
    return known, Softmax(change, jnp.zeros_like(known.peak), jnp.zeros_like(known.mass))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _backward(
    passes: Passes, wants_dw: bool, inputs: Inputs, known: Softmax, g: Averages
) -> Gradients:
    return passes.backward(inputs, known, g, wants_dw)


@_backward.defjvp
def _backward_jvp(
    passes: Passes,
    wants_dw: bool,
    primals: tuple[Inputs, Softmax, Averages],
    tangents: tuple[Inputs, Softmax, Averages],
) -> tuple[Gradients, Gradients]:
    inputs, _, g = primals
    directions, _, dg = tangents

    def backward(qkvw: tuple[Array, ...], g: Averages) -> Gradients:
        _, pullback = jax.vjp(_plain(passes, inputs.times), *qkvw)
        return Gradients(*pullback(g))

    return jax.jvp(backward, (inputs.qkvw, g), (directions.qkvw, dg))
