"""Geometric heads on bare arrays.

`_by_attend` defines them. On a CPU the C++ computes the same in one call, which saves the passes
over memory that join the places to each head and scale the result.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._jax import Arrays, on_automatic_axes, varying
from mtt.kernels._attend import attend, prepared
from mtt.kernels._builtin import Fused
from mtt.kernels._derivatives import Softmax, differentiable
from mtt.kernels._exporting import Exportable
from mtt.kernels._kernel import Kernel, OnePass, log_visible_weight
from mtt.kernels._library import Shapes
from mtt.kernels._native import Native, call_library, runs_natively
from mtt.kernels._recording import is_recording
from mtt.kernels._tiled import portable
from mtt.kernels._types import (
    Attended,
    Averages,
    Inputs,
    Keys,
    LogMasses,
    PerHead,
    Queries,
    Times,
    Values,
    Weights,
    integer_times,
)

Heads = Float[Array, "*batch m H d_head+space+1"]


class _Inputs(NamedTuple):
    """The inputs of attention, the places of the queries and of the keys, and the heads' log γ."""

    attention: Inputs
    x: Float[Array, "*batch m space"]
    y: Float[Array, "*batch n space"]
    log_gamma: Float[Array, "*batch H"]

    @property
    def variables(self) -> tuple[Array, ...]:
        return *self.attention.variables, self.x, self.y, self.log_gamma

    @property
    def dtype(self) -> jnp.dtype:
        """The type of the result. As in `attend`, the weights do not affect it."""
        q, k, v, _, *geometry = self.variables
        return jnp.result_type(q, k, v, *geometry)

    def at(self, variables: Sequence[Array]) -> "_Inputs":
        *qkvw, x, y, log_gamma = variables
        return _Inputs(self.attention.at(qkvw), x, y, log_gamma)


def geometric_heads(
    q: Queries,
    k: Keys,
    v: Values,
    w: Weights,
    times: Times,
    kernel: Kernel | None,
    *,
    x: Float[Array, "m space"],
    y: Float[Array, "n space"],
    log_gamma: Float[Array, " H"],
) -> Heads:
    """Attend from the places x to the places y, with the logits s = ⟨q, k⟩/√k − γ|x − y|².

    The arrays have no batch axes. For a batch, use `jax.vmap`.

    Returns:
        For each query and head, share × (the average of v, that of √γ (y − x), 1). The share is
        Z / (Z + 1), where Z = ∫ exp(s) dμ over the visible keys.
    """
    inputs = _Inputs(Inputs(q, k, v, w, times), x, y, log_gamma)
    precise = x.astype(jnp.promote_types(inputs.dtype, jnp.float32))
    may_fuse = isinstance(kernel, Fused | None) and not is_recording()
    if may_fuse and 0 not in x.shape and runs_natively(precise):
        return _fused_on_a_cpu(inputs, kernel)
    return _by_attend(inputs, kernel)


def head_outputs(
    values: Averages, offsets: Float[Array, "*batch m H space"], log_mass: LogMasses
) -> Heads:
    """Return share × (the average value, the average offset, 1), given log Z."""
    share = jax.nn.sigmoid(log_mass)[..., None]  # Z / (Z + 1)
    return share * jnp.concatenate([values, offsets, jnp.ones_like(share)], axis=-1)


def _by_attend(inputs: _Inputs, kernel: Kernel | None) -> Heads:
    """Compute the heads on any kernel, with each head's places in units of its bandwidth."""
    q, k, v, w, times = inputs.attention
    root_gamma = _root_gamma(inputs)
    x = root_gamma * inputs.x[..., None, :]
    y = root_gamma * inputs.y[..., None, :]
    queries, keys, values = (jnp.concatenate(pair, axis=-1) for pair in [(x, q), (y, k), (v, y)])
    query_times, key_times = times or (None, None)
    averages, log_mass = attend(
        queries,
        keys,
        values,
        w,
        query_times,
        key_times,
        kernel,
        space=x.shape[-1],
        return_log_mass=True,
    )
    mean_value, mean_place = jnp.split(averages, [v.shape[-1]], axis=-1)
    return head_outputs(mean_value, mean_place - x, log_mass)


def _root_gamma(inputs: _Inputs) -> Float[Array, "*batch 1 H 1"]:
    return jnp.exp(inputs.log_gamma / 2)[..., None, :, None]


@functools.partial(jax.jit, static_argnames="kernel")
def _fused_on_a_cpu(inputs: _Inputs, kernel: Fused | None) -> Heads:
    """Call the C++ if the program is lowered for a CPU, and otherwise `attend`."""
    dtype = inputs.dtype
    passes = Exportable(_Passes(None if kernel is None else kernel.instruction_set))

    def on_cpu(inputs: _Inputs) -> Heads:
        attention, *geometry = inputs
        attention = prepared(attention, (), dtype)
        attention = attention._replace(times=integer_times(attention.times))
        inputs = _Inputs(attention, *(array.astype(jnp.float32) for array in geometry))
        return differentiable(passes, varying(inputs), wants_log=False).out.astype(dtype)

    def choose(inputs: _Inputs) -> Heads:
        elsewhere = functools.partial(_by_attend, kernel=kernel)
        return jax.lax.platform_dependent(inputs, cpu=on_cpu, default=elsewhere)

    return on_automatic_axes(choose, inputs, kept=2)


class _Passes(NamedTuple):
    """The passes in C++. Their mass is that of the keys together with the 1 of Z + 1."""

    instruction_set: str | None

    def forward(self, inputs: _Inputs) -> Softmax:
        q, _, v, _ = inputs.attention.variables
        rows = q.shape[:-1]
        shapes = [(*rows, v.shape[-1] + inputs.x.shape[-1] + 1), (*rows, 1), (*rows, 1)]
        return Softmax(*self._call("mtt_geometric_forward", shapes, inputs))

    def log_sum(self, known: Softmax) -> PerHead:
        return Native().log_sum(known)

    def backward(self, inputs: _Inputs, known: Softmax, g: Attended, wants_dw: bool) -> Arrays:
        q, k, v, w = inputs.attention.variables
        space = inputs.x.shape[-1]
        # Each head has its own terms of dw, dx and dy.
        terms = [(*k.shape[:-1], 1), (*q.shape[:-1], space), (*k.shape[:-1], space)]
        shapes = [q.shape, k.shape, v.shape, *terms, inputs.log_gamma.shape]
        dq, dk, dv, dw, dx, dy, dlog_gamma = self._call(
            "mtt_geometric_backward", shapes, inputs, *known, g.out, wants_dw=wants_dw
        )

        # Two terms are added here, where XLA drops them unless they are used.
        share = known.out[..., -1:]
        dx -= _root_gamma(inputs) * share * g.out[..., v.shape[-1] : -1]  # by the x in y − x
        dlog_mass = ((1 - share) * g.out * known.out).sum((-2, -1))
        _, pullback = jax.vjp(lambda w: _log_totals(inputs.attention._replace(w=w)), w)
        (by_total,) = pullback(-dlog_mass)  # as μ is w over its total
        return dq, dk, dv, dw.sum((-2, -1)) + by_total, dx.sum(-2), dy.sum(-2), dlog_gamma

    def plain(self, inputs: _Inputs, wants_log: bool) -> Attended:
        return Attended(_by_attend(inputs, _Portable()), None)

    def _call(
        self, name: str, shapes: Shapes, inputs: _Inputs, *more: Array, **flags: bool
    ) -> Sequence[Array]:
        attention, *geometry = inputs
        arrays = *geometry, _log_totals(attention), *more
        return call_library(name, self.instruction_set, shapes, attention, *arrays, **flags)


def _log_totals(inputs: Inputs) -> Float[Array, "*batch m"]:
    """Return the log of the weight that each query sees, which scales the 1 of Z + 1."""
    log_totals = log_visible_weight(inputs)[..., 0, 0]
    return jnp.broadcast_to(log_totals, inputs.q.shape[:-2])


@dataclass(frozen=True)
class _Portable(OnePass):
    """Attention in plain JAX, for the derivatives that the C++ lacks."""

    def _attend(self, inputs: Inputs, wants_log: bool, space: int = 0) -> Attended:
        return portable(inputs, wants_log, space)
