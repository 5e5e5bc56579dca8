"""The passes of attention in CUDA, which `Fused` and the default kernel call on an NVIDIA GPU.

The CUDA code does the quadratic work alone. What is linear in the atoms happens here, where XLA
fuses it with its neighbours: cleaning, padding, the logs of the weights and the quotient rule.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from mtt._jax import call_on_gpu, varying
from mtt.kernels._derivatives import Gradients, Softmax, differentiable
from mtt.kernels._library import cuda_problem
from mtt.kernels._softmax import clean, shift_of, weight_size
from mtt.kernels._tiled import ON_ACCELERATORS, cut, merged, on_accelerators, quotient_rule, uncut
from mtt.kernels._types import Attended, Inputs, PerHead, integer_times, log_of

Tree = TypeVar("Tree")

# The sizes of a key and of a value that the kernel is compiled for. Others are padded to these.
_HEAD_SIZES = ((8, 8), (8, 16), (16, 16), (16, 24), (32, 32), (48, 48), (64, 64))
# The settings of `jax.default_matmul_precision` under which XLA too rounds products on a GPU.
_ROUNDING = (None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32")
_SHORTEST_PART = 512  # rows


def runs_in_cuda(inputs: Inputs) -> bool:
    """Tell whether this process has the CUDA kernel, and whether that can take these arrays."""
    fits = inputs.q.dtype == jnp.float32 and _padded_sizes(inputs) is not None
    return fits and not cuda_problem()


def accelerated(inputs: Inputs, wants_log: bool) -> Attended:
    """Attend on an accelerator: in CUDA wherever that can run, and otherwise in plain JAX."""
    if not runs_in_cuda(inputs):
        return on_accelerators(inputs, wants_log)
    # Here, so that both passes share one ranking.
    return differentiable(OnGpu(), inputs._replace(times=integer_times(inputs.times)), wants_log)


class OnGpu(NamedTuple):
    """The passes in CUDA. The tiled ones stand in where a program may not call those."""

    exp = staticmethod(jnp.exp)

    def forward(self, inputs: Inputs) -> Softmax:
        return call_on_gpu(forward_in_cuda, ON_ACCELERATORS.forward, inputs)

    def log_sum(self, known: Softmax) -> PerHead:
        return known.peak + log_of(known.mass)

    def backward(self, inputs: Inputs, known: Softmax, g: Attended, wants_dw: bool) -> Gradients:
        cuda = functools.partial(backward_in_cuda, wants_dw=wants_dw)
        tiled = functools.partial(ON_ACCELERATORS.backward, wants_dw=wants_dw)
        return call_on_gpu(cuda, tiled, inputs, known, g)

    def plain(self, inputs: Inputs, wants_log: bool) -> Attended:
        return on_accelerators(inputs, wants_log)


def forward_in_cuda(inputs: Inputs) -> Softmax:
    """Compute attention by a call to the library."""
    parts = _Parts.of(inputs)
    q, k, v, w, times = parts.cut(_prepared(inputs))
    rows = q.shape[1:-1]
    shapes = [(*rows, v.shape[-1]), (*rows, 1), (*rows, 1)]
    found = Softmax(*_call("mtt_cuda_forward", parts, shapes, q, k, v, jnp.log(w), times))
    if parts.n > parts.most:
        out, peak, mass = merged(found)
    else:
        out, peak, mass = (parts.whole(array, parts.m) for array in found)
    return Softmax(out[..., : inputs.v.shape[-1]], peak, mass)


def backward_in_cuda(inputs: Inputs, known: Softmax, g: Attended, wants_dw: bool) -> Gradients:
    """Compute the gradients by a call to the library. Unless `wants_dw`, it skips dead keys."""
    parts = _Parts.of(inputs)
    q, k, v, w, times = parts.cut(_prepared(inputs))
    g_numerator, g_mass = quotient_rule(known, g)
    per_query = parts.cut((shift_of(known.peak), _widened(g_numerator, v.shape[-1]), g_mass))
    # As in `tilt`, just a weight's size joins the exponent, so that dw is right at w = 0.
    log_size = jnp.log(jnp.where(wants_dw | (w != 0), weight_size(w), 0))

    shapes = [q.shape[1:], k.shape[1:], v.shape[1:], (*k.shape[1:-1], 1)]
    arrays = q, k, v, jnp.log(w), log_size, per_query, times
    dq, *per_key = _call("mtt_cuda_backward", parts, shapes, *arrays)
    dq = parts.whole(dq, parts.m)
    dk, dv, dw = (parts.whole(array, parts.n) for array in per_key)

    size = weight_size(inputs.w)
    share = (inputs.w / size)[..., None, None]
    dk, dv = (jnp.where(share == 0, 0, share * sums) for sums in (dk, dv))  # they may overflow
    return Gradients(
        dq[..., : parts.key_dim] / math.sqrt(parts.key_dim),
        dk[..., : parts.key_dim] / math.sqrt(parts.key_dim),
        dv[..., : inputs.v.shape[-1]],
        dw.sum((-2, -1)) / size,  # each head has its own term
    )


class _Parts(NamedTuple):
    """How a call is cut into parts, which become the first axis of its batch.

    The GPU's warps share out the rows of one side, and each walks through all those of the other.
    If one side is far longer, a few warps would make that walk while the rest stood idle. So the
    long side is cut, and each of its parts meets the whole of the short side.
    """

    axis: int  # that of the atoms
    m: int
    n: int
    key_dim: int

    @classmethod
    def of(cls, inputs: Inputs) -> "_Parts":
        m, _, key_dim = inputs.q.shape[-3:]
        return cls(inputs.w.ndim - 1, m, inputs.k.shape[-3], key_dim)

    @property
    def most(self) -> int:
        """The most rows in a part. It exceeds the short side, so memory stays linear."""
        return max(2 * min(self.m, self.n), _SHORTEST_PART)

    @property
    def count(self) -> int:
        return -(-max(self.m, self.n) // self.most)

    def cut(self, arrays: Tree) -> Tree:
        return cut(arrays, self.axis, self.most)

    def whole(self, parts: Array, rows: int) -> Array:
        """Join the parts of the long side, or add up the terms that the short side got."""
        return uncut(parts, self.axis, rows) if rows > self.most else parts.sum(0)


def _padded_sizes(inputs: Inputs) -> tuple[int, int] | None:
    """Find the smallest compiled sizes that hold a key and a value, if there are any."""
    key_dim, value_dim = inputs.k.shape[-1], inputs.v.shape[-1]
    return next(((K, D) for K, D in _HEAD_SIZES if key_dim <= K and value_dim <= D), None)


def _prepared(inputs: Inputs) -> Inputs:
    """Clean the keys and the values, pad the heads, and make the times integers."""
    q, k, v, w, times = inputs
    k, v = clean(k, v, w, times)
    sizes = _padded_sizes(inputs)
    assert sizes is not None
    key_dim, value_dim = sizes
    padded = _widened(q, key_dim), _widened(k, key_dim), _widened(v, value_dim)
    return Inputs(*padded, w, integer_times(times))


def _widened(array: Float[Array, "*rows _"], size: int) -> Float[Array, "*rows size"]:
    """Pad the last axis with zeros to this size."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, size - array.shape[-1])])


def _call(
    name: str, parts: _Parts, shapes: Sequence[tuple[int, ...]], *trees: PyTree
) -> Sequence[Array]:
    """Call a function of the library, whose float32 results have these shapes in each part."""
    arrays = jax.tree.leaves(trees)
    results = [jax.ShapeDtypeStruct((parts.count, *shape), jnp.float32) for shape in shapes]
    call = jax.ffi.ffi_call(name, results, vmap_method="expand_dims")
    scale = np.float32(1 / math.sqrt(parts.key_dim))
    precise = jax.default_matmul_precision.value not in _ROUNDING
    return varying(call(*arrays, scale=scale, precise=precise), like=arrays)
