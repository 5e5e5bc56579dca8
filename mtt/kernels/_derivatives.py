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
from jaxtyping import Array

from mtt._jax import apply_linear
from mtt.kernels._types import (
    Attended,
    Averages,
    Inputs,
    Keys,
    PerHead,
    Queries,
    Times,
    Values,
    Weights,
)


class Gradients(NamedTuple):
    """The gradients of a scalar with respect to the inputs of attention."""

    dq: Queries
    dk: Keys
    dv: Values
    dw: Weights


class Softmax(NamedTuple):
    """What a forward pass keeps: the averages, each query's peak, and its mass over exp(peak)."""

    out: Averages
    peak: PerHead
    mass: PerHead


class Passes(Protocol):
    """A hashable value with a forward pass, a backward pass, and the same in plain JAX."""

    def forward(self, inputs: Inputs) -> Softmax:
        """Compute attention. JAX never differentiates this method."""
        ...

    def log_sum(self, known: Softmax) -> PerHead:
        """Compute log Σⱼ wⱼ exp(sⱼ) from the peak and the mass. It is never differentiated."""
        ...

    def backward(self, inputs: Inputs, known: Softmax, g: Attended, wants_dw: bool) -> Gradients:
        """Pull the cotangent g back to the inputs. JAX never differentiates this method."""
        ...

    def plain(self, inputs: Inputs, wants_log: bool) -> Attended:
        """Compute attention in a way that JAX can differentiate."""
        ...


def differentiable(passes: Passes, inputs: Inputs, wants_log: bool) -> Attended:
    """Compute attention by these passes, with derivatives of every order in both modes."""
    passes = _AtPrecision(passes, jax.default_matmul_precision.value)
    value, _ = _forward(passes, wants_log, inputs)
    return value


class _AtPrecision(NamedTuple):
    """Passes that keep the call's matmul precision, although derivatives are traced later."""

    passes: Passes
    precision: str | None

    def forward(self, inputs: Inputs) -> Softmax:
        with jax.default_matmul_precision(self.precision):
            return self.passes.forward(inputs)

    def log_sum(self, known: Softmax) -> PerHead:
        return self.passes.log_sum(known)

    def backward(self, inputs: Inputs, known: Softmax, g: Attended, wants_dw: bool) -> Gradients:
        with jax.default_matmul_precision(self.precision):
            return self.passes.backward(inputs, known, g, wants_dw)

    def plain(self, inputs: Inputs, wants_log: bool) -> Attended:
        with jax.default_matmul_precision(self.precision):
            return self.passes.plain(inputs, wants_log)


def _plain(
    passes: Passes, times: Times, wants_log: bool
) -> Callable[[Queries, Keys, Values, Weights], Attended]:
    """Return the plain pass as a function of just the inputs that have a derivative."""
    return lambda q, k, v, w: passes.plain(Inputs(q, k, v, w, times), wants_log)


@dataclass(frozen=True)
class _Derivative:
    """The linear map from (dq, dk, dv, dw) to the change of the result, at a known softmax."""

    passes: Passes
    wants_log: bool

    def like_result(self, point: tuple[Softmax, Inputs]) -> Attended:
        known, _ = point
        return Attended(known.out, known.mass if self.wants_log else None)

    def apply(self, point: tuple[Softmax, Inputs], vectors: Sequence[Array]) -> Attended:
        _, inputs = point
        plain = _plain(self.passes, inputs.times, self.wants_log)
        _, change = jax.jvp(plain, inputs.qkvw, tuple(vectors))
        return change

    def transpose(
        self, point: tuple[Softmax, Inputs], cotangent: Attended, wanted: Sequence[bool]
    ) -> Gradients:
        known, inputs = point
        *_, wants_dw = wanted
        return _backward(self.passes, wants_dw, inputs, known, cotangent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _forward(passes: Passes, wants_log: bool, inputs: Inputs) -> tuple[Attended, Softmax]:
    """Run the forward pass, and return also what the backward pass needs."""
    known = passes.forward(inputs)
    log_sum = passes.log_sum(known) if wants_log else None
    return Attended(known.out, log_sum), known


@_forward.defjvp
def _forward_jvp(
    passes: Passes, wants_log: bool, primals: tuple[Inputs], tangents: tuple[Inputs]
) -> tuple[tuple[Attended, Softmax], tuple[Attended, Softmax]]:
    (inputs,) = primals
    (directions,) = tangents
    value, known = _forward(passes, wants_log, inputs)
    change = apply_linear(_Derivative(passes, wants_log), (known, inputs), directions.qkvw)
    # The softmax only saves work: no derivative is taken through it.
    return (value, known), (change, jax.tree.map(jnp.zeros_like, known))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _backward(
    passes: Passes, wants_dw: bool, inputs: Inputs, known: Softmax, g: Attended
) -> Gradients:
    """Run the backward pass. Its own derivative goes through the plain pass."""
    return passes.backward(inputs, known, g, wants_dw)


@_backward.defjvp
def _backward_jvp(
    passes: Passes,
    wants_dw: bool,
    primals: tuple[Inputs, Softmax, Attended],
    tangents: tuple[Inputs, Softmax, Attended],
) -> tuple[Gradients, Gradients]:
    inputs, _, g = primals
    directions, _, dg = tangents
    plain = _plain(passes, inputs.times, wants_log=g.log_sum is not None)

    def backward(qkvw: tuple[Array, ...], g: Attended) -> Gradients:
        _, pullback = jax.vjp(plain, *qkvw)
        return Gradients(*pullback(g))

    return jax.jvp(backward, (inputs.qkvw, g), (directions.qkvw, dg))
