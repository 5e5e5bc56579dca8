"""The kernel that calls the flash attention of GPUs and TPUs."""

from dataclasses import dataclass
from typing import final

import jax.numpy as jnp

from mtt.kernels._builtin import Default, Tiled
from mtt.kernels._folding import COLUMNS, folded
from mtt.kernels._kernel import REMEDY, Kernel
from mtt.kernels._routines import on_any_platform
from mtt.kernels._types import Averages, Keys, Queries, Times, Values, Weights

_WIDEST = 256  # cuDNN's largest head
_LOPSIDED = 16  # times cost (m + n)²/2 logits, which at this ratio of sizes is 9 m n


@final
@dataclass(frozen=True)
class Flash(Kernel):
    """Attention in bfloat16: cuDNN's flash attention on an NVIDIA GPU, and splash on a TPU.

    Elsewhere the tiled kernel takes the same rounded numbers, so that a model can be tried. This
    kernel is never the default, and has not been run on a TPU.

    Memory is linear in the atoms. Expect errors of about 1%, and more if the logits are large.
    Only first derivatives in reverse mode exist, and the one in a zero weight is given as zero.
    Keys may have size at most 254 and values 256, or 126 and 128 on a GPU older than Hopper.
    With times, if queries and keys differ in number over 16-fold, the tiled kernel takes the call.
    The log-mass comes from a second pass, in float32 and at the default kernel's speed.
    Geometric and inducing heads need it, and so run on the default kernel alone.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> zeros, values = jnp.zeros((2, 1, 1)), jnp.array([[[0.0]], [[4.0]]])
    >>> mtt.attend(zeros[:1], zeros, values, [1, 3], kernel=mtt.kernels.Flash()).item()
    3.0
    """

    def average(self, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
        if q.dtype != jnp.float32:
            raise ValueError(f"The flash kernel computes in bfloat16, got {q.dtype}. {REMEDY}")
        if max(k.shape[-1] + COLUMNS, v.shape[-1]) > _WIDEST:
            raise ValueError(
                f"The flash kernel takes keys of size at most {_WIDEST - COLUMNS} and values of "
                f"size at most {_WIDEST}, got {k.shape[-1]} and {v.shape[-1]}. {REMEDY}"
            )
        fewer, more = sorted((q.shape[-3], k.shape[-3]))
        if times is not None and more > _LOPSIDED * fewer:
            return Tiled().average(q, k, v, w, times)
        return folded(on_any_platform, q, k, v, w, times)

    def _with_places(self, space: int) -> Kernel:
        return Default()._with_places(space)  # bfloat16 would blur the distances
