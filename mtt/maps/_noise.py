"""The noise of a `Flow`: a fixed level, or one that is learnt."""

from collections.abc import Sequence
from typing import Literal, final

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from mtt._util import check_counts, describe, is_traced
from mtt.maps._base import parts_of
from mtt.maps._units import Constant

_FIRST_LEVEL = 0.2  # in units. From far less, the gradient would be too faint to raise it.
_PACE = 3  # an optimiser's step changes the level by this many times its size, as a share


@final
class LearntNoise(nnx.Module):
    """A level σ of noise that `fit` trains. `mtt.Flow(field, noise="learn")` makes one.

    It is held as a logarithm, so it stays positive. The first `fit` gives it the units of the data.

    Args:
        dim: The dimension of the places, to learn a level for each coordinate. By default they
            share one.

    >>> import mtt
    >>> mtt.Flow(mtt.Pointwise(abs), noise=mtt.LearntNoise(3)).noise_level().shape
    (3,)
    """

    def __init__(self, dim: int | None = None) -> None:
        if dim is not None:
            check_counts(dim=dim)
        self.dim = dim
        zeros = np.zeros(() if dim is None else dim, np.float32)
        self.log_level = nnx.Param(jnp.asarray(zeros))
        self.unit = Constant(jnp.asarray(zeros))  # 0 until `fit` has set it

    def __call__(self) -> Float[Array, " *space"]:
        """Return σ."""
        unit = jax.lax.stop_gradient(self.unit[...])
        return jnp.where(unit > 0, unit, 1) * _FIRST_LEVEL * jnp.exp(_PACE * self.log_level[...])

    @property
    def is_new(self) -> bool:
        """Whether it has neither been given units, nor been trained without them."""
        return not (np.any(self.unit[...]) or np.any(self.log_level[...]))

    def set_unit(self, levels: Float[np.ndarray, " space"]) -> None:
        """Take as the unit the levels at which noise alone would give the data their spread."""
        unit = np.sqrt(np.mean(levels**2)) if self.dim is None else levels
        self.unit = Constant(jnp.asarray(np.asarray(unit, np.float32)))


Noise = float | tuple[float, ...] | LearntNoise | None
NoiseArgument = float | Sequence[float] | Literal["learn"] | LearntNoise | None


def as_noise(noise: NoiseArgument) -> Noise:
    """Check the argument of a flow. A level of 0 is no noise."""
    if noise is None or isinstance(noise, LearntNoise):
        return noise
    if isinstance(noise, str) and noise == "learn":
        return LearntNoise()
    levels = np.asarray(None if is_traced(noise) else noise)
    is_numbers = levels.dtype.kind in "iuf" and levels.ndim <= 1 and levels.size > 0
    if not (is_numbers and np.isfinite(levels).all() and levels.min() >= 0):
        raise ValueError(
            'noise must be "learn", or a finite number from 0 up, or one for each coordinate, '
            f"known outside jit. Got {describe(noise)}."
        )
    if not levels.any():
        return None
    return tuple(map(float, levels)) if levels.ndim else float(levels)


def has_noise(model: object) -> bool:
    """Tell whether a model holds a flow with noise, and so needs a random key."""
    flows = [part for part in parts_of(model) if hasattr(part, "noise_level")]
    return any(getattr(flow, "noise", None) is not None for flow in flows)
