"""Chooses the quickest pass for the shapes, the dtype and the platform of a call.

"The series" is the expansion of exp(qk) by which scalar heads run in linear time. It splits the
range of the keys into "panels". docs/kernels.md has the method.
"""

import functools

import jax.numpy as jnp

from mtt._util import is_symbolic
from mtt.kernels._cuda import cuda_or
from mtt.kernels._native import Native, natively, runs_natively
from mtt.kernels._skipping import needed
from mtt.kernels._softmax import ordinary
from mtt.kernels._tiled import by_platform
from mtt.kernels._types import Attended, Inputs

MOST_PANELS = 4096
_FEWEST_FOR_SERIES = 512  # atoms
_QUERIES_PER_PANEL = 12  # a panel costs at most as much as this many queries


def by_default(inputs: Inputs, wants_log: bool, space: int = 0) -> Attended:
    """Attend by the series if there are many keys of size 1, and otherwise by `fastest`."""
    m, _, key_dim = inputs.q.shape[-3:]
    n = inputs.k.shape[-3]
    if key_dim == 1 and not is_symbolic(m, n) and min(m, n) >= _FEWEST_FOR_SERIES:
        return with_scalar_keys(inputs, wants_log, min(m // _QUERIES_PER_PANEL, MOST_PANELS))
    return fastest(inputs, wants_log, Native(space=space))


def with_scalar_keys(inputs: Inputs, wants_log: bool, panels: int) -> Attended:
    """Attend to keys of size 1 by the series, which takes linear time but cannot be causal."""
    _, k, v, w, times = inputs
    if times is not None:
        return fastest(inputs, wants_log, Native())
    # A dead key would widen the range of the keys, so it stays only for its derivative in w.
    # Otherwise it becomes NaN, which the series skips.
    stays = (w != 0)[..., None] | (needed(w)[..., None] & ordinary(k, v))
    k = jnp.where(stays[..., None], k, jnp.nan)
    return fastest(inputs._replace(k=k), wants_log, Native(panels=panels))


def fastest(inputs: Inputs, wants_log: bool, native: Native) -> Attended:
    """Compute what `native` describes: in C++ or CUDA where they can run, and otherwise in JAX."""
    plain = native.plain
    on_cpu = functools.partial(natively, native) if runs_natively(inputs.q) else plain
    elsewhere = plain if native.panels else cuda_or(plain, inputs, native.space)
    return by_platform(inputs, wants_log, on_cpu, elsewhere)
