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
from jaxtyping import Array, PyTree

from mtt._jax import call_on_gpu
from mtt._util import ceil_div, is_symbolic
from mtt.kernels._derivatives import Gradients, Softmax, differentiable
from mtt.kernels._library import Shapes, call_entry_point, cuda_problem
from mtt.kernels._softmax import clean, shift_of, weight_size
from mtt.kernels._tiled import Pass, accelerator_tiles, cut, merged, portable, quotient_rule, uncut
from mtt.kernels._types import (
    Attended,
    Inputs,
    Keys,
    PerHead,
    Queries,
    integer_times,
    log_of,
    widened,
)

Tree = TypeVar("Tree")

# The sizes of a key and of a value that the kernel is compiled for. Others are padded to these.
_HEAD_SIZES = ((8, 8), (16, 16), (16, 24), (32, 32), (48, 48), (64, 64))
_SPATIAL_SIZES = ((8, 16), (8, 24), (16, 48), (32, 80))  # the same for a key without its place
# The settings of `jax.default_matmul_precision` under which XLA too rounds products on a GPU.
_ROUNDING = (None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32")
_SHORTEST_PART = 512  # rows


def cuda_or(plain: Pass, inputs: Inputs, space: int = 0) -> Pass:
    """Return the pass for an accelerator: in CUDA if that can run, and otherwise `plain`."""
    return functools.partial(in_cuda, space=space) if runs_in_cuda(inputs, space) else plain


def runs_in_cuda(inputs: Inputs, space: int) -> bool:
    """Tell whether this process has the CUDA kernel, and whether that can take these arrays."""
    return not cuda_problem() and suits_cuda(inputs, space)


def suits_cuda(inputs: Inputs, space: int) -> bool:
    """Tell whether the kernel is compiled for such heads, and the numbers of atoms are known."""
    if inputs.q.dtype != jnp.float32 or is_symbolic(*inputs.q.shape, *inputs.k.shape):
        return False
    return _Head.of(inputs, space).padded_sizes is not None


def in_cuda(inputs: Inputs, wants_log: bool, space: int) -> Attended:
    """Attend in CUDA, with all derivatives."""
    # Here, so that both passes share one ranking.
    inputs = inputs._replace(times=integer_times(inputs.times))
    return differentiable(OnGpu(space), inputs, wants_log)


class OnGpu(NamedTuple):
    """The passes in CUDA. The tiled ones stand in where a program may not call those."""

    space: int  # how many leading coordinates of q and k are places

    exp = staticmethod(jnp.exp)

    def forward(self, inputs: Inputs) -> Softmax:
        return call_on_gpu(self._forward, accelerator_tiles(space=self.space).forward, inputs)

    def log_sum(self, known: Softmax) -> PerHead:
        return known.peak + log_of(known.mass)

    def backward(self, inputs: Inputs, known: Softmax, g: Attended, wants_dw: bool) -> Gradients:
        passes = self._backward, accelerator_tiles(space=self.space).backward
        cuda, tiled = (functools.partial(one, wants_dw=wants_dw) for one in passes)
        return call_on_gpu(cuda, tiled, inputs, known, g)

    def plain(self, inputs: Inputs, wants_log: bool) -> Attended:
        return portable(inputs, wants_log, self.space)

    def _forward(self, inputs: Inputs) -> Softmax:
        head, parts = _Head.of(inputs, self.space), _Parts.of(inputs)
        q, k, v, w, times = parts.cut(head.packed(inputs))
        rows = parts.number, *q.shape[1:-1]
        shapes = [(*rows, v.shape[-1]), (*rows, 1), (*rows, 1)]
        found = Softmax(*head.call("mtt_cuda_forward", shapes, q, k, v, jnp.log(w), times))
        out, peak, mass = merged(found) if parts.n > parts.most else parts.whole(found, parts.m)
        return Softmax(out[..., : head.value_dim], peak, mass)

    def _backward(self, inputs: Inputs, known: Softmax, g: Attended, wants_dw: bool) -> Gradients:
        head, parts = _Head.of(inputs, self.space), _Parts.of(inputs)
        q, k, v, w, times = parts.cut(head.packed(inputs))
        g_numerator, g_mass = quotient_rule(known, g)
        g_numerator = head.factor(g_numerator, v.shape[-1])
        per_query = parts.cut((shift_of(known.peak), g_numerator, g_mass))
        # As in `tilt`, just a weight's size joins the exponent, so that dw is right at w = 0.
        # The kernel skips keys whose size is zero.
        log_size = jnp.log(jnp.where(wants_dw | (w != 0), weight_size(w), 0))

        like = q.shape, k.shape, v.shape, (*k.shape[:-1], 1)
        shapes = [(parts.number, *shape[1:]) for shape in like]
        arrays = q, k, v, jnp.log(w), log_size, per_query, times
        dq, *per_key = head.call("mtt_cuda_backward", shapes, *arrays)
        dk, dv, dw = parts.whole(per_key, parts.n)

        size = weight_size(inputs.w)
        share = (inputs.w / size)[..., None, None]
        dk, dv = head.unpacked(dk), dv[..., : head.value_dim]
        return Gradients(
            head.unpacked(parts.whole(dq, parts.m), head.scale),
            jnp.where(share == 0, 0, share * dk),  # a dead key's sums may have overflowed
            jnp.where(share == 0, 0, share * dv),
            dw.sum((-2, -1)) / size,  # each head has its own term
        )


class _Head(NamedTuple):
    """The sizes of a head, and how its rows are laid out for the kernel.

    A query or a key is padded with zeros, and any place follows it. A query is divided by √k.
    """

    space: int
    key_dim: int  # without the place
    value_dim: int

    @classmethod
    def of(cls, inputs: Inputs, space: int) -> "_Head":
        return cls(space, inputs.k.shape[-1] - space, inputs.v.shape[-1])

    @property
    def padded_sizes(self) -> tuple[int, int] | None:
        """The smallest compiled sizes that hold a key and a value, if there are any."""
        sizes = _SPATIAL_SIZES if self.space else _HEAD_SIZES
        widest = max(self.value_dim, self.space)  # a kernel has as much room for a place
        return next(((K, D) for K, D in sizes if self.key_dim <= K and widest <= D), None)

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.key_dim)

    @property
    def is_precise(self) -> bool:
        """Whether the products keep the digits of float32."""
        return bool(self.space) or jax.default_matmul_precision.value not in _ROUNDING

    def packed(self, inputs: Inputs) -> Inputs:
        """Clean the keys and the values, and lay out the rows."""
        q, k, v, w, times = inputs
        k, v = clean(k, v, w, times)
        assert self.padded_sizes is not None
        key_dim, value_dim = self.padded_sizes

        def laid_out(rows: Queries | Keys, scale: float = 1) -> Array:
            place, rest = jnp.split(rows, [self.space], axis=-1)
            place = widened(place, 4 * ceil_div(self.space, 4))  # rows are copied by 16 bytes
            return jnp.concatenate([self.factor(scale * rest, key_dim), place], axis=-1)

        q, k, v = laid_out(q, self.scale), laid_out(k), self.factor(v, value_dim)
        return Inputs(q, k, v, w, integer_times(times))

    def unpacked(self, gradient: Array, scale: float = 1) -> Queries | Keys:
        """Return the gradient of the queries or of the keys, given that of their packed rows."""
        assert self.padded_sizes is not None
        rest, place = jnp.split(gradient, self.padded_sizes[:1], axis=-1)
        parts = place[..., : self.space], scale * rest[..., : self.key_dim]
        return jnp.concatenate(parts, axis=-1)

    def factor(self, rows: Array, size: int) -> Array:
        """Pad the rows, and round them if the tensor cores would otherwise cut off their bits."""
        if not self.is_precise:
            rows = jax.lax.reduce_precision(rows, exponent_bits=8, mantissa_bits=10)
        return widened(rows, size)

    def call(self, name: str, shapes: Shapes, *arrays: PyTree) -> Sequence[Array]:
        """Call a function of the CUDA library, whose float32 results have these shapes."""
        return call_entry_point(name, shapes, arrays, space=self.space, precise=self.is_precise)


class _Parts(NamedTuple):
    """How a call is cut into parts, which become the first axis of its batch.

    The GPU's warps share out the rows of one side, and each walks through all those of the other.
    If one side is far longer, a few warps would make that walk while the rest stood idle. So the
    long side is cut, and each of its parts meets the whole of the short side.
    """

    axis: int  # that of the atoms
    m: int
    n: int

    @classmethod
    def of(cls, inputs: Inputs) -> "_Parts":
        return cls(inputs.w.ndim - 1, inputs.q.shape[-3], inputs.k.shape[-3])

    @property
    def most(self) -> int:
        """The most rows in a part. It exceeds the short side, so memory stays linear."""
        return max(2 * min(self.m, self.n), _SHORTEST_PART)

    @property
    def number(self) -> int:
        return ceil_div(max(self.m, self.n), self.most)

    def cut(self, arrays: Tree) -> Tree:
        return cut(arrays, self.axis, self.most)

    def whole(self, parts: Tree, rows: int) -> Tree:
        """Join the parts of the long side, or add up the terms that the short side got."""
        if rows > self.most:
            return uncut(parts, self.axis, rows)
        return jax.tree.map(lambda terms: terms.sum(0), parts)
