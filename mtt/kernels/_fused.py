"""The C++ kernel, and the rules that let JAX differentiate it to any order.

The forward pass has a `custom_jvp` whose tangent is a linear primitive. Reverse mode transposes
that primitive, which calls the native backward pass. Forward mode and higher orders evaluate or
differentiate it, which goes through the same kernel in plain JAX.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Int

from mtt._dead import batch_in_front
from mtt.kernels._kernel import Averages, Kernel, Keys, Queries, Times, Values, Weights
from mtt.kernels._library import library
from mtt.kernels._series import series
from mtt.kernels._sharding import varying
from mtt.kernels._tiled import portable


@final
@dataclass(frozen=True)
class Fused(Kernel):
    """Attention in C++, on the CPU's vector instructions and XLA's thread pool.

    It computes in float32, in memory linear in the atoms, and skips dead and future keys.

    Args:
        instruction_set: "avx512", "avx2" or "neon". The default is the CPU's fastest.
    """

    instruction_set: str | None = None

    def __post_init__(self) -> None:
        supported, problem = library()
        if problem:
            raise ValueError(f"The fused kernel is not available: {problem}.")
        if self.instruction_set not in (None, *supported):
            raise ValueError(
                f"instruction_set must be one that this CPU has, {' or '.join(supported)}, "
                f"got {self.instruction_set!r}."
            )

    def _average(self, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
        if q.dtype != jnp.float32:
            raise ValueError(
                f"The fused kernel computes in float32, got {q.dtype}. "
                "Use kernel=None or mtt.kernels.Tiled()."
            )
        return _fused(q, k, v, w, times, instruction_set=self.instruction_set)


def fastest(q: Queries, k: Keys, v: Values, w: Weights, times: Times, panels: int = 0) -> Averages:
    """Attend in C++ wherever it can run, and otherwise in JAX. With `panels`, by the series."""
    in_jax = functools.partial(_in_jax, panels=panels)
    if q.dtype != jnp.float32 or library().problem:
        return in_jax(q, k, v, w, times)
    # The platform is known only when the program is lowered, which may be for export.
    native = functools.partial(_fused, panels=panels)
    return jax.lax.platform_dependent(q, k, v, w, times, cpu=native, default=in_jax)


def _in_jax(q: Queries, k: Keys, v: Values, w: Weights, times: Times, panels: int) -> Averages:
    return series(q, k, v, w, panels) if panels else portable(q, k, v, w, times)


class _Call(NamedTuple):
    instruction_set: str
    causal: bool
    panels: int


def _fused(*inputs: Any, instruction_set: str | None = None, panels: int = 0) -> Averages:
    q, k, v, w, times = inputs
    call = _Call(instruction_set or library().instruction_sets[0], times is not None, panels)
    unused = jnp.zeros((*w.shape[:-1], 1), jnp.int32)
    return _forward(call, q, k, v, w, *(_as_int32(*times) if times else (unused, unused)))[0]


def _as_int32(query_times: Array, key_times: Array) -> tuple[Int[Array, "..."], Int[Array, "..."]]:
    """Integer times that hide the same keys from each query."""
    if query_times.dtype == jnp.int32:
        return query_times, key_times

    @functools.partial(jnp.vectorize, signature="(n),(m)->(m)")
    def rank(ordered: Array, times: Array) -> Array:
        return jnp.searchsorted(ordered, times, side="right").astype(jnp.int32)

    ordered = jnp.sort(key_times)
    query_ranks = jnp.where(jnp.isnan(query_times), 0, rank(ordered, query_times))
    return query_ranks, rank(ordered, key_times)


def _native(name: str, shapes: list[tuple[int, ...]], *arrays: Array, **attributes: Any) -> Any:
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    call = jax.ffi.ffi_call(name, results, vmap_method="expand_dims")
    return varying(call(*arrays, **attributes), like=arrays)


def _twin(call: _Call, inputs: tuple[Array, ...]) -> Any:
    """The same function of (q, k, v, w), in JAX."""
    times = inputs[4:6] if call.causal else None
    return functools.partial(_in_jax, times=times, panels=call.panels)  # pyright: ignore[reportArgumentType]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(call: _Call, *inputs: Array) -> tuple[Array, ...]:
    """(q, k, v, w, query times, key times) ↦ (out, peak, mass)."""
    rows, d_head = inputs[0].shape[:-1], inputs[2].shape[-1]
    shapes = [(*rows, d_head), (*rows, 1), (*rows, 1)]
    return tuple(_native("mtt_forward", shapes, *inputs, **call._asdict()))


@_forward.defjvp
def _forward_jvp(call: _Call, inputs: tuple[Array, ...], tangents: tuple[Array, ...]) -> Any:
    out, peak, mass = _forward(call, *inputs)
    tangent = _tangent.bind(*inputs, out, peak, mass, *tangents[:4], call=call)
    # The peak and the mass only save work: no derivative is taken through them.
    return (out, peak, mass), (tangent, jnp.zeros_like(peak), jnp.zeros_like(mass))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _backward(call: _Call, wants_dw: bool, *arrays: Array) -> tuple[Array, ...]:
    """(*inputs, out, peak, mass, cotangent) ↦ (dq, dk, dv, dw)."""
    q, k, v = arrays[:3]
    shapes = [q.shape, k.shape, v.shape, (*k.shape[:-1], 1)]
    dq, dk, dv, dw = _native("mtt_backward", shapes, *arrays, wants_dw=wants_dw, **call._asdict())
    return dq, dk, dv, dw.sum((-2, -1))


@_backward.defjvp
def _backward_jvp(call: _Call, _: bool, arrays: tuple[Array, ...], tangents: Any) -> Any:
    def backward(qkvw: tuple[Array, ...], cotangent: Array) -> tuple[Array, ...]:
        return jax.vjp(_twin(call, arrays), *qkvw)[1](cotangent)

    return jax.jvp(backward, (arrays[:4], arrays[-1]), (tangents[:4], tangents[-1]))


def _evaluate_tangent(*arrays: Array, call: _Call) -> Array:
    """(*inputs, out, peak, mass, dq, dk, dv, dw) ↦ the tangent of out."""
    return jax.jvp(_twin(call, arrays), arrays[:4], arrays[-4:])[1]


def _differentiate_tangent(arrays: list[Array], tangents: list[Any], call: _Call) -> Any:
    evaluate = functools.partial(_evaluate_tangent, call=call)
    return jax.jvp(evaluate, tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose_tangent(cotangent: Any, *arrays: Any, call: _Call) -> list[Any]:
    known, wanted = arrays[:-4], [ad.is_undefined_primal(array) for array in arrays[-4:]]
    gradients = _backward(call, wanted[3], *known, ad.instantiate_zeros(cotangent))
    return [None] * len(known) + [
        g if want else None for g, want in zip(gradients, wanted, strict=True)
    ]


_tangent = Primitive("mtt_attention_tangent")
_tangent.def_impl(_evaluate_tangent)
_tangent.def_abstract_eval(lambda *arrays, call: arrays[6])
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate_tangent, multiple_results=False))
ad.primitive_jvps[_tangent] = _differentiate_tangent
ad.primitive_transposes[_tangent] = _transpose_tangent
batching.primitive_batchers[_tangent] = lambda arrays, axes, call: (
    _tangent.bind(*batch_in_front(arrays, axes), call=call),
    0,
)
