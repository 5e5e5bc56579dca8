"""The passes of attention in C++, which `Fused` and the default kernel call on a CPU."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mtt._jax import varying
from mtt.kernels._derivatives import Gradients, Softmax, differentiable
from mtt.kernels._library import library
from mtt.kernels._series import series
from mtt.kernels._tiled import portable
from mtt.kernels._types import Attended, Inputs, PerHead, Queries, log_of


def runs_natively(q: Queries) -> bool:
    """Tell whether the C++ can take these queries, if they are on a CPU."""
    return q.dtype == jnp.float32 and not library().problem


def in_jax(inputs: Inputs, wants_log: bool, panels: int) -> Attended:
    """Compute in plain JAX what the C++ does: the series if `panels`, and otherwise all pairs."""
    if panels:
        return series(inputs, panels, wants_log)
    return portable(inputs, wants_log)


class Native(NamedTuple):
    """The passes in C++, whose logits are in base 2. With `panels`, they sum the series."""

    instruction_set: str
    panels: int = 0

    exp = staticmethod(jnp.exp2)

    @classmethod
    def fastest(cls, panels: int = 0) -> "Native":
        """Return the passes on this CPU's fastest instruction set."""
        return cls(library().instruction_sets[0], panels)

    def forward(self, inputs: Inputs) -> Softmax:
        rows = inputs.q.shape[:-1]
        d_head = inputs.v.shape[-1]
        shapes = [(*rows, d_head), (*rows, 1), (*rows, 1)]
        return Softmax(*self._call("mtt_forward", shapes, inputs))

    def log_sum(self, known: Softmax) -> PerHead:
        return math.log(2) * known.peak + log_of(known.mass)

    def backward(self, inputs: Inputs, known: Softmax, g: Attended, wants_dw: bool) -> Gradients:
        q, k, v, _ = inputs.qkvw
        shapes = [q.shape, k.shape, v.shape, (*k.shape[:-1], 1)]
        more = *known, *jax.tree.leaves(g)
        dq, dk, dv, dw = self._call("mtt_backward", shapes, inputs, *more, wants_dw=wants_dw)
        return Gradients(dq, dk, dv, dw.sum((-2, -1)))  # each head has its own term of dw

    def plain(self, inputs: Inputs, wants_log: bool) -> Attended:
        return in_jax(inputs, wants_log, self.panels)

    def _call(
        self,
        name: str,
        shapes: Sequence[tuple[int, ...]],
        inputs: Inputs,
        *more: Array,
        **flags: bool,
    ) -> Sequence[Array]:
        """Call a function of the library, whose float32 results have these shapes."""
        causal = inputs.times is not None
        if inputs.times is None:
            unused = jnp.zeros((*inputs.w.shape[:-1], 1), jnp.int32)
            times = unused, unused
        else:
            times = _as_int32(*inputs.times)
        arrays = *inputs.qkvw, *times, *more
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        call = jax.ffi.ffi_call(name, results, vmap_method="expand_dims")
        return varying(call(*arrays, causal=causal, **self._asdict(), **flags), like=arrays)


def natively(passes: Native, inputs: Inputs, wants_log: bool) -> Attended:
    """Attend in C++, with all derivatives."""
    if inputs.times is not None:  # here, so that both passes share one ranking
        inputs = inputs._replace(times=_as_int32(*inputs.times))
    return differentiable(passes, inputs, wants_log)


def _as_int32(query_times: Array, key_times: Array) -> tuple[Int[Array, "..."], Int[Array, "..."]]:
    """Replace times by their ranks, which hide the same keys from each query."""
    if query_times.dtype == jnp.int32:
        return query_times, key_times

    @functools.partial(jnp.vectorize, signature="(n),(m)->(m)")
    def rank(ordered: Array, times: Array) -> Array:
        return jnp.searchsorted(ordered, times, side="right").astype(jnp.int32)

    ordered = jnp.sort(key_times)
    query_ranks = jnp.where(jnp.isnan(query_times), 0, rank(ordered, query_times))
    return query_ranks, rank(ordered, key_times)
