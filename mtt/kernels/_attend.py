"""`attend`, which checks the arrays of attention and hands them to a kernel."""

import functools
import math
from collections.abc import Callable
from typing import Literal, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mtt._jax import highest_precision, on_automatic_axes, varying
from mtt._util import Numbers, check_counts, check_weights, float_array, real_array, warn_if_slow
from mtt.kernels._builtin import Default, Scalar
from mtt.kernels._kernel import Kernel, check_kernel
from mtt.kernels._recording import attention_matrix, is_recording, record, recording
from mtt.kernels._ring import Ring
from mtt.kernels._types import Averages, Inputs, Keys, LogMasses, Queries, Times, Values, Weights
from mtt.measure import comparable, finite_gradient, time_array, warn_if_the_past_underflows

Tree = TypeVar("Tree")

_SOFTMAX = 24  # the operations that it is worth, for each query and key


@overload
def attend(
    q: Numbers,
    k: Numbers,
    v: Numbers,
    weights: Numbers,
    query_times: Numbers | None = None,
    key_times: Numbers | None = None,
    kernel: Kernel | None = None,
    *,
    space: int = 0,
    return_log_mass: Literal[False] = False,
) -> Averages: ...


@overload
def attend(
    q: Numbers,
    k: Numbers,
    v: Numbers,
    weights: Numbers,
    query_times: Numbers | None = None,
    key_times: Numbers | None = None,
    kernel: Kernel | None = None,
    *,
    space: int = 0,
    return_log_mass: Literal[True],
) -> tuple[Averages, LogMasses]: ...


def attend(
    q: Numbers,
    k: Numbers,
    v: Numbers,
    weights: Numbers,
    query_times: Numbers | None = None,
    key_times: Numbers | None = None,
    kernel: Kernel | None = None,
    *,
    space: int = 0,
    return_log_mass: bool = False,
) -> Averages | tuple[Averages, LogMasses]:
    """Compute softmax attention in which each key also has a weight.

    For each query q and each head, with keys of size k, the result is

        Σⱼ wⱼ exp(⟨q, kⱼ⟩/√k) vⱼ / Σⱼ wⱼ exp(⟨q, kⱼ⟩/√k)

    Equal weights give the usual dot-product attention. Use this function to write a layer of your
    own. A key of weight zero affects no value, whatever it holds, and a query that sees no mass
    gets zero. Batch axes broadcast, and half precision is computed in float32.

    Args:
        q: The queries, (*batch, m, H, k), where H is the number of heads.
        k: The keys, (*batch, n, H, k).
        v: The values, (*batch, n, H, d_head).
        weights: The keys' weights, (*batch, n). They need not sum to 1.
        query_times: For causal attention, (*batch, m). A query sees the keys whose time is at most
            its own.
        key_times: The keys' times, (*batch, n). Give both kinds of time, or neither.
        kernel: One of `mtt.kernels`. The default is the scalar kernel for many keys of size 1,
            and otherwise the fused kernel, or the tiled one where that cannot run.
        space: How many leading coordinates of q and k are places x and y. The logit is then
            ⟨q, k⟩/√k − |x − y|², where q and k are the remaining coordinates. All products are in
            full precision.
        return_log_mass: Whether to return log ∫ exp(⟨q, k⟩/√k) dμ too, where μ is the visible
            keys with their weights scaled to sum to 1. It is −∞ if a query sees no mass.

    Returns:
        The averages, (*batch, m, H, d_head), and if asked for, the log-masses, (*batch, m, H).

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> zeros, values = jnp.zeros((2, 1, 1)), jnp.array([[[0.0]], [[4.0]]])
    >>> print(f"{mtt.attend(zeros[:1], zeros, values, [1, 3]).item():.3f}")
    3.000
    >>> _, log_mass = mtt.attend(zeros[:1] + 1, zeros + 2, values, [1, 3], return_log_mass=True)
    >>> print(f"{log_mass.item():.3f}")
    2.000
    """
    check_kernel(kernel)
    q = float_array(q, "q")
    k = float_array(k, "k")
    v = float_array(v, "v")
    w = _in_range(weights)
    times = _both_times(query_times, key_times)
    batch = _batch_shape(q, k, v, w, times)
    _check_space(space, q.shape[-1])
    if times is not None and not isinstance(weights, jax.Array):
        warn_if_the_past_underflows(weights, times[1], jnp.result_type(w, jnp.float32))
    _warn_if_slow(q, k, v, batch, times is not None, kernel)
    inputs = q, k, v, w, times
    if kernel is not None:
        inputs = kernel._receive(inputs)
    settings = batch, kernel or Default(), int(space), bool(return_log_mass)
    if not is_recording():
        return _attend(*inputs, *settings)
    record(attention_matrix(prepared(Inputs(*inputs), batch, jnp.result_type(q, k, v)), space))
    with recording(None), jax.disable_jit(False):  # or the kernel's loops would be unrolled
        return _attend(*inputs, *settings)


def _check_space(space: int, size: int) -> None:
    check_counts(least=0, space=space)
    if space >= size:
        raise ValueError(
            f"space={space} leaves none of the {size} coordinates of q and k for their inner "
            "product. For a distance alone, append a coordinate of zeros to both."
        )


def _warn_if_slow(
    q: Queries, k: Keys, v: Values, batch: tuple[int, ...], causal: bool, kernel: Kernel | None
) -> None:
    """Warn if the call takes quadratic time, and so very long."""
    m, heads, key_dim = q.shape[-3:]
    if key_dim == 1 and not causal and isinstance(kernel, Scalar | None):
        return  # the series is linear
    devices = kernel.mesh.size if isinstance(kernel, Ring) else 1
    size = key_dim + v.shape[-1]
    warn_if_attention_is_slow(m, k.shape[-3], math.prod(batch) * heads, size, devices)


def warn_if_attention_is_slow(m: int, n: int, heads: int, size: int, devices: int = 1) -> None:
    """Warn if m queries and n atoms take very long. `size` is that of a key plus a value."""
    if not all(isinstance(count, int) for count in (m, n, heads)):
        return  # the shapes are symbolic
    warn_if_slow(
        f"Each layer of attention on {m:,} queries and {n:,} atoms",
        heads * m * n * (2 * size + _SOFTMAX),
        "For linear time, call mtt.push_by_coreset(model, mu) with a trained model, or build one "
        "with GeometricTransformer(inducing=32) or mtt.mixers.Inducing.",
        devices,
    )


def _both_times(query_times: Numbers | None, key_times: Numbers | None) -> Times:
    """Convert the times of the queries and of the keys, which must come together."""
    if query_times is None and key_times is None:
        return None
    if query_times is None or key_times is None:
        alone = "key_times" if query_times is None else "query_times"
        raise ValueError(f"Got {alone} alone. Pass both query_times and key_times, or neither.")
    return time_array(query_times, "query_times"), time_array(key_times, "key_times")


def _in_range(given: Numbers) -> Weights:
    """Check the weights, and rescale those from the host, as they may not fit a float32."""
    weights = real_array(given, "weights")
    check_weights(weights)
    if isinstance(weights, np.ndarray) and weights.ndim:
        top = weights.max(-1, keepdims=True, initial=0)
        weights = weights / np.where(top == 0, 1, top)
    return float_array(weights, "weights")


def _batch_shape(q: Array, k: Array, v: Array, w: Array, times: Times) -> tuple[int, ...]:
    """Check that the shapes agree, and return the batch shape that they broadcast to."""
    arrays = {"q": (q, "m H k"), "k": (k, "n H k"), "v": (v, "n H d_head"), "weights": (w, "n")}
    if times is not None:
        query_times, key_times = times
        arrays |= {"query_times": (query_times, "m"), "key_times": (key_times, "n")}

    def mismatch(cause: str) -> ValueError:
        lines = [
            f"  {name}: got {array.shape}, needs (*batch, {', '.join(axes.split())})"
            for name, (array, axes) in arrays.items()
        ]
        return ValueError("\n".join([f"The shapes do not fit: {cause}.", *lines]))

    sizes: dict[str, int] = {}
    batches = []
    for name, (array, axes) in arrays.items():
        rank = len(axes.split())
        if array.ndim < rank:
            raise mismatch(f"{name} has too few axes")
        batches.append(array.shape[:-rank])
        for axis, size in zip(axes.split(), array.shape[-rank:], strict=True):
            if sizes.setdefault(axis, size) != size:
                raise mismatch(f"{axis} is {sizes[axis]}, but {size} in {name}")
    if sizes["n"] == 0:
        raise mismatch("there are no atoms")
    if sizes["k"] == 0:
        raise mismatch("the keys have size 0")
    try:
        return np.broadcast_shapes(*batches)
    except ValueError:
        raise mismatch("the batch axes do not broadcast") from None


@functools.partial(jax.jit, static_argnames=("batch", "kernel", "space", "wants_log"))
def _attend(
    q: Queries,
    k: Keys,
    v: Values,
    w: Weights,
    times: Times,
    batch: tuple[int, ...],
    kernel: Kernel,
    space: int,
    wants_log: bool,
) -> Averages | tuple[Averages, LogMasses]:
    """Give the arrays one batch shape and one dtype, and call the kernel."""
    dtype = jnp.result_type(q, k, v)
    shape = (*batch, *q.shape[-3:-1], v.shape[-1])
    if not wants_log and math.prod(shape) == 0:
        return jnp.zeros(shape, dtype)
    if math.prod(shape[:-1]) == 0:
        return jnp.zeros(shape, dtype), jnp.zeros(shape[:-1], dtype)
    if v.shape[-1] == 0:  # only the log-mass is wanted, and a kernel needs values
        v = jnp.zeros((*v.shape[:-1], 1), v.dtype)

    inputs = prepared(Inputs(q, k, v, w, times), batch, dtype)

    def run(method: Callable[..., Tree]) -> Tree:
        method = highest_precision(method) if space else method
        return on_automatic_axes(method, *inputs, kept=q.ndim - 1)

    if space:
        kernel = kernel._with_places(space)
    if not wants_log:
        return run(kernel.average).astype(dtype)
    out, log_mass = run(kernel.average_and_log_mass)
    return out[..., : shape[-1]].astype(dtype), log_mass.astype(dtype)


def prepared(inputs: Inputs, batch: tuple[int, ...], dtype: jnp.dtype) -> Inputs:
    """Give the arrays this batch shape, and this dtype or float32, as a kernel expects."""

    def spread(array: Array, rank: int, dtype: jnp.dtype) -> Array:
        return jnp.broadcast_to(array.astype(dtype), batch + array.shape[-rank:])

    q, k, v, w, times = inputs
    precise = jnp.promote_types(dtype, jnp.float32)
    q, k, v = (spread(array, 3, precise) for array in (q, k, v))
    w = spread(finite_gradient(w, w == 0), 1, precise)
    if times is not None:
        query_times, key_times = comparable(*jax.lax.stop_gradient(times))
        query_times = spread(query_times, 1, query_times.dtype)
        key_times = spread(key_times, 1, key_times.dtype)
        times = query_times, key_times
    return varying(Inputs(q, k, v, w, times))
