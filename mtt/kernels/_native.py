"""The passes of attention in C++, which `Fused` and the default kernel call on a CPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mtt.kernels._derivatives import Gradients, Softmax, differentiable
from mtt.kernels._exporting import Exportable
from mtt.kernels._library import Shapes, call_entry_point, library
from mtt.kernels._series import series
from mtt.kernels._tiled import portable
from mtt.kernels._types import Attended, Inputs, PerHead, Queries, integer_times, log_of


def runs_natively(q: Queries) -> bool:
    """Tell whether the C++ can take these queries, if they are on a CPU."""
    return q.dtype == jnp.float32 and not library().problem


class Native(NamedTuple):
    """The passes in C++, whose logits are in base 2.

    Attributes:
        instruction_set: The default is this CPU's fastest.
        panels: If there are any, the passes sum the series of scalar heads.
        space: How many leading coordinates of q and k are places.
    """

    instruction_set: str | None = None
    panels: int = 0
    space: int = 0

    exp = staticmethod(jnp.exp2)

    def forward(self, inputs: Inputs) -> Softmax:
        rows = inputs.q.shape[:-1]
        d_head = inputs.v.shape[-1]
        shapes = [(*rows, d_head), (*rows, 1), (*rows, 1)]
        return Softmax(*self._call("mtt_forward", shapes, inputs))

    def log_sum(self, known: Softmax) -> PerHead:
        return math.log(2) * known.peak + log_of(known.mass)

    def backward(self, inputs: Inputs, known: Softmax, g: Attended, wants_dw: bool) -> Gradients:
        q, k, v, _ = inputs.variables
        shapes = [q.shape, k.shape, v.shape, (*k.shape[:-1], 1)]
        more = *known, *jax.tree.leaves(g)
        dq, dk, dv, dw = self._call("mtt_backward", shapes, inputs, *more, wants_dw=wants_dw)
        return Gradients(dq, dk, dv, dw.sum((-2, -1)))  # each head has its own term of dw

    def plain(self, inputs: Inputs, wants_log: bool) -> Attended:
        if self.panels:
            return series(inputs, self.panels, wants_log)
        return portable(inputs, wants_log, self.space)

    def _call(
        self, name: str, shapes: Shapes, inputs: Inputs, *more: Array, **flags: bool
    ) -> Sequence[Array]:
        settings = {"panels": self.panels, "space": self.space, **flags}
        return call_library(name, self.instruction_set, shapes, inputs, *more, **settings)


def call_library(
    name: str,
    instruction_set: str | None,
    shapes: Shapes,
    inputs: Inputs,
    *more: Array,
    **settings: int,
) -> Sequence[Array]:
    """Call a function of the CPU's library, whose float32 results have these shapes."""
    causal = inputs.times is not None
    unused = jnp.zeros((*inputs.w.shape[:-1], 1), jnp.int32)
    times = integer_times(inputs.times) or (unused, unused)
    arrays = inputs.variables, times, more
    instruction_set = instruction_set or library().instruction_sets[0]
    return call_entry_point(
        name, shapes, arrays, causal=causal, instruction_set=instruction_set, **settings
    )


def natively(passes: Native, inputs: Inputs, wants_log: bool) -> Attended:
    """Attend in C++, with all derivatives."""
    # Here, so that both passes share one ranking.
    inputs = inputs._replace(times=integer_times(inputs.times))
    return differentiable(Exportable(passes), inputs, wants_log)
