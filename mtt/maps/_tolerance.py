"""How large the error of a flow's step may be, in a way that holds in any units.

Each coordinate of each point is judged on its own. So a light atom counts as much as a heavy one,
and a large coordinate or a distant atom does not hide the error of a small or a near one.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from mtt.maps._runge_kutta import Time
from mtt.measure import positive

Slack = Float[Array, "n 1"] | float  # a factor on what is allowed

ORDER = 5  # the power of the step size with which the estimate of its error grows
# A step this short, as a share of the duration, may take an error for the field's own rounding.
_SHORT = 2**-8
_MOST_DRIFT = 0.01  # of a point's size, were the flow to end later by the tolerance
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Trial(NamedTuple):
    """A step that is being tried, from z to z + move. Its length h is a share of the duration."""

    z: Float[Array, "n d"]
    move: Float[Array, "n d"]
    error: Float[Array, "n d"]  # in absolute value
    h: Time
    ends_the_flow: Bool[Array, ""]


class Scales(NamedTuple):
    """The sizes that the errors are measured against."""

    start: Float[Array, "n d"]
    reach: Float[Array, "n d"]  # the furthest that each coordinate has been from its start
    largest: Float[Array, ""]  # the most that any coordinate's typical size has been

    def after(self, trial: Trial, weights: Float[Array, " n"]) -> "Scales":
        """Return the scales once this step has been taken."""
        reach = self.reach_after(trial.z, trial.move)
        return Scales(self.start, reach, self.largest_with(trial.z, weights))

    def largest_with(self, z: Float[Array, "n d"], weights: Float[Array, " n"]) -> Array:
        """Update the largest typical size with the points z."""
        return jnp.maximum(self.largest, _typical(jnp.abs(z), weights).max())

    def reach_after(self, z: Float[Array, "n d"], move: Float[Array, "n d"]) -> Array:
        """Update the reach with a step from z."""
        return jnp.maximum(self.reach, jnp.abs(z - self.start + move))


def _relative_tolerance(dtype: DTypeLike) -> float:
    """Return the error allowed in a step, as a share of the distance that a point has moved."""
    return 1e-8 if jnp.dtype(dtype) == jnp.float64 else 1e-6


def error_ratios(
    trial: Trial,
    is_shortest: Bool[Array, ""],
    weights: Float[Array, " n"],
    scales: Scales,
    slack: Slack = 1,
) -> Float[Array, " n"]:
    """Divide each point's error in a step by what is allowed. The result is never NaN."""
    z, move, error, h, ends_the_flow = trial
    size = _size(z, weights)
    allowed, with_rounding = _allowed(z, move, weights, scales, slack)
    ratios = jnp.minimum(error / allowed, jnp.maximum(error / with_rounding, (h / _SHORT) ** ORDER))

    # A coordinate that is just leaving zero, as under a force that is switched on, has no scale.
    ratios = jnp.where(is_shortest & (size == 0), 0, ratios)

    # The errors so far may have put off, until just after the end, a blow-up that is due by then.
    drift = _relative_tolerance(z.dtype) * jnp.abs(move) / h
    is_singular = ends_the_flow & (drift > _MOST_DRIFT * jnp.maximum(size, jnp.abs(move)))
    is_sound = jnp.isfinite(z + move) & jnp.isfinite(error) & ~is_singular
    return jnp.where(is_sound, ratios, jnp.inf).max(1)


def nudge(z: Float[Array, "n d"], weights: Float[Array, " n"], scales: Scales) -> Array:
    """Make a small move in no special direction, which a step must carry to within 1 in 256.

    Points that have merged or come to rest show no error, however long the step. Their derivatives
    still need short steps, and a nudged copy shows how short.
    """
    index = jnp.arange(z.size).reshape(z.shape)
    pattern = (-1) ** (index % 2) * (1 + index * _GOLDEN_RATIO % 1)
    _, allowed = _allowed(z, jnp.zeros_like(z), weights, scales, slack=1)
    return 256 * allowed * pattern.astype(z.dtype)


def _allowed(
    z: Float[Array, "n d"],
    move: Float[Array, "n d"],
    weights: Float[Array, " n"],
    scales: Scales,
    slack: Slack,
) -> tuple[Array, Array]:
    """Return the error that is allowed in any step, and the larger one allowed in a short step.

    The second has room for a coordinate that is zero but for the rounding of larger terms.
    """
    floats = jnp.finfo(z.dtype)
    size = jnp.maximum(_size(z, weights), jnp.abs(z + move))
    # Far from the origin, the reach is the smaller. For a point that comes from afar, its size is.
    scale = jnp.minimum(size, scales.reach_after(z, move))
    # Far from the origin this is already a large share of the reach, so it gets no slack.
    rounding = floats.eps * size / 4
    allowed = slack * _relative_tolerance(z.dtype) * scale + rounding + floats.tiny
    largest = scales.largest_with(z, weights)
    return allowed, allowed + slack * 4 * floats.eps * _SHORT * largest


def _size(z: Float[Array, "n d"], weights: Float[Array, " n"]) -> Float[Array, "n d"]:
    """Give each coordinate a size: its own, plus the typical one of its column."""
    return jnp.abs(z) + _typical(jnp.abs(z), weights)


def _typical(sizes: Float[Array, "n d"], weights: Float[Array, " n"]) -> Float[Array, " d"]:
    """Take the geometric mean of each column's positive entries, which outliers hardly move."""
    counted = (sizes > 0) & (sizes < jnp.inf)
    shares = jnp.where(counted, weights[:, None], 0)
    total = shares.sum(0)
    logarithm = (shares * jnp.log(jnp.where(counted, sizes, 1))).sum(0) / positive(total)
    return jnp.where(total > 0, jnp.exp(logarithm), 0)
