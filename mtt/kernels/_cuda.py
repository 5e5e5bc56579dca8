"""The passes of attention in CUDA, which `Fused` calls on an NVIDIA GPU.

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
from jaxtyping import Array, PyTree

from mtt._jax import call_on_gpu
from mtt.kernels._derivatives import Gradients, Softmax, differentiable
from mtt.kernels._library import Shapes, call_entry_point, cuda_problem
from mtt.kernels._places import expanded
from mtt.kernels._softmax import clean, shift_of, weight_size
from mtt.kernels._tiled import accelerator_tiles, cut, merged, portable, quotient_rule, uncut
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
_SPATIAL_SIZES = ((8, 16), (8, 24), (16, 40))  # the same for a key without its place
_MOST_DIRECT = 3  # coordinates of a place; with more, the tensor cores expand the square
_PLACE = 8  # the coordinates that a place takes up
# The settings of `jax.default_matmul_precision` under which XLA too rounds products on a GPU.
_ROUNDING = (None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32")
_SHORTEST_PART = 512  # rows


def runs_in_cuda(inputs: Inputs, space: int) -> bool:
    """Tell whether this process has the CUDA kernel, and whether that can take these arrays."""
    return not cuda_problem() and suits_cuda(inputs, space)


def suits_cuda(inputs: Inputs, space: int) -> bool:
    """Tell whether the kernel is compiled for such heads, at least with their places expanded."""
    shapes = jax.eval_shape(functools.partial(expanded, space=space), inputs)
    return inputs.q.dtype == jnp.float32 and _Head.of(shapes, 0).padded_sizes is not None


def in_cuda(inputs: Inputs, wants_log: bool, space: int) -> Attended:
    """Attend in CUDA, with all derivatives."""
    if _Head.of(inputs, space).padded_sizes is None:
        inputs, space = expanded(inputs, space), 0
    # Here, so that both passes share one ranking.
    inputs = inputs._replace(times=integer_times(inputs.times))
    return differentiable(OnGpu(space), inputs, wants_log)


class OnGpu(NamedTuple):
    """The passes in CUDA. The tiled ones stand in where a program may not call those."""

    space: int  # how many leading coordinates of q and k are places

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
        found = Softmax(*_call("mtt_cuda_forward", head, shapes, q, k, v, jnp.log(w), times))
        out, peak, mass = merged(found) if parts.n > parts.most else parts.whole(found, parts.m)
        return Softmax(out[..., : head.value_dim], peak, mass)

    def _backward(self, inputs: Inputs, known: Softmax, g: Attended, wants_dw: bool) -> Gradients:
        head, parts = _Head.of(inputs, self.space), _Parts.of(inputs)
        q, k, v, w, times = parts.cut(head.packed(inputs))
        g_numerator, g_mass = quotient_rule(known, g)
        per_query = parts.cut((shift_of(known.peak), widened(g_numerator, v.shape[-1]), g_mass))
        # As in `tilt`, just a weight's size joins the exponent, so that dw is right at w = 0.
        # The kernel skips keys whose size is zero.
        log_size = jnp.log(jnp.where(wants_dw | (w != 0), weight_size(w), 0))

        like = q.shape, k.shape, v.shape, (*k.shape[:-1], 1)
        shapes = [(parts.number, *shape[1:]) for shape in like]
        arrays = q, k, v, jnp.log(w), log_size, per_query, times
        dq, *per_key = _call("mtt_cuda_backward", head, shapes, *arrays)
        dk, dv, dw = parts.whole(per_key, parts.n)

        size = weight_size(inputs.w)
        share = (inputs.w / size)[..., None, None]
        dk, dv = head.gradient(inputs.k, dk), dv[..., : head.value_dim]
        return Gradients(
            head.gradient(inputs.q, parts.whole(dq, parts.m)),
            jnp.where(share == 0, 0, share * dk),  # a dead key's sums may have overflowed
            jnp.where(share == 0, 0, share * dv),
            dw.sum((-2, -1)) / size,  # each head has its own term
        )


class _Head(NamedTuple):
    """The sizes of a head, and how its rows are laid out for the kernel.

    A query or a key is padded with zeros. Any place follows it, as (x₁, x₂, x₃, 1, 0, 0, 0, 0).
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
        if self.space > _MOST_DIRECT:
            return None
        sizes = _SPATIAL_SIZES if self.space else _HEAD_SIZES
        return next(((K, D) for K, D in sizes if self.key_dim <= K and self.value_dim <= D), None)

    def packed(self, inputs: Inputs) -> Inputs:
        """Clean the keys and the values, and lay out the rows."""
        q, k, v, w, times = inputs
        k, v = clean(k, v, w, times)
        assert self.padded_sizes is not None
        key_dim, value_dim = self.padded_sizes

        def laid_out(rows: Queries | Keys) -> Array:
            if not self.space:
                return widened(rows, key_dim)
            x, rest = jnp.split(rows, [self.space], axis=-1)
            parts = widened(rest, key_dim), widened(x, _MOST_DIRECT), jnp.ones_like(x[..., :1])
            return widened(jnp.concatenate(parts, axis=-1), key_dim + _PLACE)

        return Inputs(laid_out(q), laid_out(k), widened(v, value_dim), w, times)

    def gradient(self, rows: Queries | Keys, sums: Array) -> Queries | Keys:
        """Find the gradient of one side's rows, from Σ ds × the packed rows of the other side."""
        by_product = sums[..., : self.key_dim] / math.sqrt(self.key_dim)
        if not self.space:
            return by_product
        places = sums[..., -_PLACE:]
        y, total = places[..., : self.space], places[..., _MOST_DIRECT, None]
        by_distance = 2 * (y - total * rows[..., : self.space])  # Σ ds × 2 (y − x)
        return jnp.concatenate([by_distance, by_product], axis=-1)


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
        return -(-max(self.m, self.n) // self.most)

    def cut(self, arrays: Tree) -> Tree:
        return cut(arrays, self.axis, self.most)

    def whole(self, parts: Tree, rows: int) -> Tree:
        """Join the parts of the long side, or add up the terms that the short side got."""
        if rows > self.most:
            return uncut(parts, self.axis, rows)
        return jax.tree.map(lambda terms: terms.sum(0), parts)


def _call(name: str, head: _Head, shapes: Shapes, *arrays: PyTree) -> Sequence[Array]:
    """Call a function of the CUDA library, whose float32 results have these shapes."""
    scale = np.float32(1 / math.sqrt(head.key_dim))
    precise = jax.default_matmul_precision.value not in _ROUNDING
    return call_entry_point(name, shapes, arrays, scale=scale, space=head.space, precise=precise)
