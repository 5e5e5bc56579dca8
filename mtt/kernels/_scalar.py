"""Attention in linear time, for heads whose keys are single numbers."""

from dataclasses import dataclass
from typing import final

import jax.numpy as jnp

from mtt._util import check_counts
from mtt.kernels._attended import Attended, Inputs, OnePass
from mtt.kernels._fused import fastest
from mtt.kernels._skipping import needed
from mtt.kernels._softmax import ordinary


@final
@dataclass(frozen=True)
class Scalar(OnePass):
    """Attention with keys of size k = 1, in time linear in the atoms, and accurate to rounding.

    The queries fall into panels of width 4 / (the largest key − the smallest), and each occupied
    panel costs one pass over the keys. Causal attention, and queries beyond the range that
    `panels` sets, go to a quadratic kernel.

    Args:
        panels: The most panels that a head's queries may occupy. A query may also lie at most
            eight times this many panels from 0.

    >>> import numpy as np
    >>> import mtt
    >>> x = np.linspace(0, 1, 100_001).reshape(-1, 1, 1)
    >>> out = mtt.attend(x, x, x, np.ones(len(x)), kernel=mtt.kernels.Scalar())
    >>> print(f"{out[-1].item():.4f} {1 / (np.e - 1):.4f}")
    0.5820 0.5820
    """

    panels: int = 4096

    def __post_init__(self) -> None:
        check_counts(panels=self.panels)
        if self.panels > 2**16:  # farther out, a float32 query could round into the wrong panel
            raise ValueError(f"panels must be at most {2**16}, got {self.panels}.")

    def _attend(self, inputs: Inputs, wants_log: bool) -> Attended:
        q, k, v, w, times = inputs
        if q.shape[-1] != 1:
            raise ValueError(
                f"The scalar kernel needs keys of size k = 1, got k = {q.shape[-1]}. "
                "Use kernel=None, which takes it for the heads that it suits."
            )
        if times is not None:
            return fastest(inputs, wants_log)
        # A dead key would widen the range of the keys, so it stays only for its derivative in w.
        stays = (w != 0)[..., None] | (needed(w)[..., None] & ordinary(k, v))
        k = jnp.where(stays[..., None], k, jnp.nan)
        return fastest(inputs._replace(k=k), wants_log, int(self.panels))
