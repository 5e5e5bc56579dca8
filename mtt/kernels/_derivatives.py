"""The rules that let JAX differentiate, to any order, a kernel that has its own backward pass.

The forward pass has a `custom_jvp` whose tangent is a linear map with its own transpose. Reverse
mode takes that transpose, which is the backward pass. Forward mode and higher orders evaluate or
differentiate the map, which goes through the same function in plain JAX.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mtt._jax import Arrays, apply_linear
from mtt.kernels._types import (
    Attended,
    Averages,
    Keys,
    PerHead,
    Queries,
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


class Arguments(Protocol):
    """The arrays that go into a pass, such as `Inputs`."""

    @property
    def variables(self) -> tuple[Array, ...]:
        """The arrays that have a derivative, beginning with q, k, v and w."""
        ...

    def at(self, variables: Sequence[Array]) -> Self:
        """Return the same arguments with other variables."""
        ...


Given = TypeVar("Given", bound=Arguments, contravariant=True)


class Passes(Protocol[Given]):
    """A hashable value with a forward pass, a backward pass, and the same in plain JAX."""

    def forward(self, inputs: Given) -> Softmax:
        """Compute attention. JAX never differentiates this method."""
        ...

    def log_sum(self, known: Softmax) -> PerHead:
        """Compute log Σⱼ wⱼ exp(sⱼ) from the peak and the mass. It is never differentiated."""
        ...

    def backward(self, inputs: Given, known: Softmax, g: Attended, wants_dw: bool) -> Arrays:
        """Pull the cotangent g back to the variables. JAX never differentiates this method."""
        ...

    def plain(self, inputs: Given, wants_log: bool) -> Attended:
        """Compute attention in a way that JAX can differentiate."""
        ...


def differentiable(passes: Passes[Given], inputs: Given, wants_log: bool) -> Attended:
    """Compute attention by these passes, with derivatives of every order in both modes."""
    passes = _AtPrecision(passes, jax.default_matmul_precision.value)
    value, _ = _forward(passes, wants_log, inputs)
    return value


class _AtPrecision(NamedTuple):
    """Passes that keep the call's matmul precision, although derivatives are traced later."""

    passes: Passes
    precision: str | None

    def forward(self, inputs: Arguments) -> Softmax:
        with jax.default_matmul_precision(self.precision):
            return self.passes.forward(inputs)

    def log_sum(self, known: Softmax) -> PerHead:
        return self.passes.log_sum(known)

    def backward(self, inputs: Arguments, known: Softmax, g: Attended, wants_dw: bool) -> Arrays:
        with jax.default_matmul_precision(self.precision):
            return self.passes.backward(inputs, known, g, wants_dw)

    def plain(self, inputs: Arguments, wants_log: bool) -> Attended:
        with jax.default_matmul_precision(self.precision):
            return self.passes.plain(inputs, wants_log)


def _plain(passes: Passes, inputs: Arguments, wants_log: bool) -> Callable[..., Attended]:
    """Return the plain pass as a function of just the variables."""
    return lambda *variables: passes.plain(inputs.at(variables), wants_log)


@dataclass(frozen=True)
class _Derivative:
    """The linear map from the variables' changes to that of the result, at a known softmax."""

    passes: Passes
    wants_log: bool

    def like_result(self, point: tuple[Softmax, Arguments]) -> Attended:
        known, _ = point
        return Attended(known.out, known.mass if self.wants_log else None)

    def apply(self, point: tuple[Softmax, Arguments], vectors: Sequence[Array]) -> Attended:
        _, inputs = point
        plain = _plain(self.passes, inputs, self.wants_log)
        _, change = jax.jvp(plain, inputs.variables, tuple(vectors))
        return change

    def transpose(
        self, point: tuple[Softmax, Arguments], cotangent: Attended, wanted: Sequence[bool]
    ) -> Arrays:
        known, inputs = point
        _, _, _, wants_dw, *_ = wanted
        return _backward(self.passes, wants_dw, inputs, known, cotangent)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _forward(passes: Passes, wants_log: bool, inputs: Arguments) -> tuple[Attended, Softmax]:
    """Run the forward pass, and return also what the backward pass needs."""
    known = passes.forward(inputs)
    log_sum = passes.log_sum(known) if wants_log else None
    return Attended(known.out, log_sum), known


@_forward.defjvp
def _forward_jvp(
    passes: Passes, wants_log: bool, primals: tuple[Arguments], tangents: tuple[Arguments]
) -> tuple[tuple[Attended, Softmax], tuple[Attended, Softmax]]:
    (inputs,) = primals
    (directions,) = tangents
    value, known = _forward(passes, wants_log, inputs)
    change = apply_linear(_Derivative(passes, wants_log), (known, inputs), directions.variables)
    # The softmax only saves work: no derivative is taken through it.
    return (value, known), (change, jax.tree.map(jnp.zeros_like, known))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _backward(
    passes: Passes, wants_dw: bool, inputs: Arguments, known: Softmax, g: Attended
) -> Arrays:
    """Run the backward pass. Its own derivative goes through the plain pass."""
    return tuple(passes.backward(inputs, known, g, wants_dw))


@_backward.defjvp
def _backward_jvp(
    passes: Passes,
    wants_dw: bool,
    primals: tuple[Arguments, Softmax, Attended],
    tangents: tuple[Arguments, Softmax, Attended],
) -> tuple[Arrays, Arrays]:
    inputs, _, g = primals
    directions, _, dg = tangents
    plain = _plain(passes, inputs, wants_log=g.log_sum is not None)

    def backward(variables: Arrays, g: Attended) -> Arrays:
        _, pullback = jax.vjp(plain, *variables)
        return pullback(g)

    return jax.jvp(backward, (inputs.variables, g), (directions.variables, dg))
