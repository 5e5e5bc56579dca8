"""Replaces the passes in C++ by plain JAX in an exported program, which may run without mtt."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from mtt._jax import Arrays, unless_exported
from mtt.kernels._derivatives import Arguments, Passes, Softmax
from mtt.kernels._types import Attended, PerHead


@dataclass(frozen=True)
class Exportable:
    """The same passes, whose logits are in base 2, with their plain version for `jax.export`."""

    passes: Passes

    def forward(self, inputs: Arguments) -> Softmax:
        native, plain = _Forward(self.passes, True), _Forward(self.passes, False)
        return Softmax(*unless_exported(native, plain, inputs))

    def log_sum(self, known: Softmax) -> PerHead:
        return self.passes.log_sum(known)

    def backward(self, inputs: Arguments, known: Softmax, g: Attended, wants_dw: bool) -> Arrays:
        native = _Backward(self.passes, wants_dw, True)
        plain = _Backward(self.passes, wants_dw, False)
        return unless_exported(native, plain, inputs, known, g)

    def plain(self, inputs: Arguments, wants_log: bool) -> Attended:
        return self.passes.plain(inputs, wants_log)


# These are values, and no closures, so that equal programs can be recognised.
@dataclass(frozen=True)
class _Forward:
    passes: Passes
    is_native: bool

    def __call__(self, inputs: Arguments) -> Softmax:
        if self.is_native:
            return self.passes.forward(inputs)
        out, log_sum = self.passes.plain(inputs, wants_log=True)
        mass = jnp.ones_like(out, shape=(*out.shape[:-1], 1))
        return Softmax(out, mass if log_sum is None else log_sum / math.log(2), mass)


@dataclass(frozen=True)
class _Backward:
    passes: Passes
    wants_dw: bool
    is_native: bool

    def __call__(self, inputs: Arguments, known: Softmax, g: Attended) -> Arrays:
        if self.is_native:
            return self.passes.backward(inputs, known, g, self.wants_dw)

        def plain(*variables: jax.Array) -> Attended:
            return self.passes.plain(inputs.at(variables), wants_log=g.log_sum is not None)

        _, pullback = jax.vjp(plain, *inputs.variables)
        return pullback(g)
