"""Plain softmax attention in bfloat16: cuDNN's, splash, and a stand-in for both."""

import functools
import math
from collections.abc import Callable
from typing import NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree

from mtt.kernels._builtin import Tiled
from mtt.kernels._folding import COLUMNS, Routine
from mtt.kernels._kernel import REMEDY
from mtt.kernels._library import has_cuda
from mtt.kernels._types import Averages, Keys, Queries, Values, widened

Tree = TypeVar("Tree")
Pullback = Callable[[Averages], tuple[Array, ...]]

# JAX's own mask for cuDNN, which errs when it subtracts two logits that are far more negative.
_MASKED = -(2.0**41)


def on_any_platform(q: Queries, k: Keys, v: Values, causal: bool) -> Averages:
    """Call the routine of the platform that the program is lowered for."""
    routines = {"tpu": splash, "default": stand_in}
    if has_cuda():  # every branch is traced, and cuDNN's asks the GPU what it can do
        routines["cuda"] = cudnn
    branches: dict[str, Callable[..., Averages]] = {
        platform: functools.partial(in_bfloat16, routine, causal=causal)
        for platform, routine in routines.items()
    }
    return jax.lax.platform_dependent(q, k, v, **branches)


def cudnn(q: Queries, k: Keys, v: Values, causal: bool) -> Averages:
    """Call cuDNN's flash attention, which needs keys and values of one size, a multiple of 8."""
    size = max(k.shape[-1], v.shape[-1])
    k, log_weights = jnp.split(k, [k.shape[-1] - COLUMNS], axis=-1)
    k = jnp.concatenate([k, jnp.maximum(log_weights, _MASKED)], axis=-1)
    wide = [widened(array, _round_up(size, 8)) for array in (q, k, v)]
    out = jax.nn.dot_product_attention(*wide, scale=1, is_causal=causal, implementation="cudnn")
    return out[..., : v.shape[-1]]


def splash(q: Queries, k: Keys, v: Values, causal: bool, interpret: bool = False) -> Averages:
    """Call splash attention, which needs the heads first, and sizes that are multiples of 128."""
    from mtt.kernels._splash import splash_kernel  # Pallas is slow to import

    attend = splash_kernel(q.shape[1], k.shape[1], causal, interpret)

    def laid_out(array: Array) -> Array:
        return widened(array, _round_up(array.shape[-1], 128)).swapaxes(1, 2)

    out = cast(Array, jax.vmap(attend)(laid_out(q), laid_out(k), laid_out(v)))
    return out.swapaxes(1, 2)[..., : v.shape[-1]]


def stand_in(q: Queries, k: Keys, v: Values, causal: bool) -> Averages:
    """Call the tiled kernel on the same rounded numbers. It sums in float32, as the others do."""
    dtype = q.dtype
    q, k, v = (array.astype(jnp.float32) for array in (q, k, v))
    places = jnp.broadcast_to(jnp.arange(k.shape[1]), k.shape[:2])
    times = (places, places) if causal else None
    q = q * math.sqrt(q.shape[-1])  # a routine does not divide by √k, and a kernel does
    w = jnp.ones(k.shape[:2], q.dtype)
    return Tiled().average(q, k, v, w, times).astype(dtype)


def in_bfloat16(routine: Routine, q: Queries, k: Keys, v: Values, causal: bool) -> Averages:
    """Call a routine on arrays rounded to bfloat16, with the same derivatives on every platform."""
    rounded = [array.astype(jnp.bfloat16) for array in (q, k, v)]
    return cast(Array, _call(routine, causal, *rounded)).astype(q.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _call(routine: Routine, causal: bool, *qkv: Array) -> Averages:
    return _run(routine, lambda q, k, v: routine(q, k, v, causal), *qkv)


def _forward(routine: Routine, causal: bool, *qkv: Array) -> tuple[Averages, Pullback]:
    with_pullback = functools.partial(jax.vjp, lambda q, k, v: routine(q, k, v, causal))
    return _run(routine, with_pullback, *qkv)


def _backward(routine: Routine, causal: bool, pullback: Pullback, g: Averages) -> tuple[Array, ...]:
    return _run(routine, lambda pullback, g: pullback(g), pullback, g)


_call.defvjp(_forward, _backward)


def _run(routine: Routine, one_pass: Callable[..., Tree], *arrays: PyTree) -> Tree:
    """Run a routine's forward or backward pass, which JAX traces at different times."""
    arrays = _underivable(arrays)
    if routine is cudnn:
        arrays = _mapped_alike(arrays)
    # The user's settings stay outside: precise products of rounded numbers gain little, and splash
    # does not lower with 64-bit indices.
    with jax.default_matmul_precision("default"), jax.enable_x64(False):
        return one_pass(*arrays)


@jax.custom_jvp
def _underivable(arrays: PyTree) -> PyTree:
    """Return the arrays. A second derivative fails here, and not deep inside the routine."""
    return arrays


@_underivable.defjvp
def _refuse(*_: object) -> NoReturn:
    raise NotImplementedError(f"The flash kernel has no higher derivatives. {REMEDY}")


@custom_vmap
def _mapped_alike(arrays: PyTree) -> PyTree:
    """Return the arrays. Under `vmap`, map all of them on their first axis, as cuDNN needs."""
    return arrays


@_mapped_alike.def_vmap
def _map_all(size: int, in_batched: list[PyTree], arrays: PyTree) -> tuple[PyTree, PyTree]:
    (was_mapped,) = in_batched

    # cuDNN's absent arguments are empty arrays, which it knows by their rank.
    def spread(array: Array, is_mapped: bool) -> Array:
        if is_mapped or not array.size:
            return array
        return jax.lax.broadcast(array, (size,))

    now_mapped = jax.tree.map(lambda x, is_mapped: is_mapped or x.size > 0, arrays, was_mapped)
    return _mapped_alike(jax.tree.map(spread, arrays, was_mapped)), now_mapped


def _round_up(size: int, multiple: int) -> int:
    """Round a size up to a multiple."""
    return size + -size % multiple
