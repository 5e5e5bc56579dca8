"""Very many columns, such as genes: from them to a few components, and from a change back."""

from typing import final

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from mtt._jax import highest_precision
from mtt._util import numpy_for
from mtt.maps import (
    Conditioned,
    Function,
    InContextMap,
    Times,
    as_context,
    condition,
    query_function,
)
from mtt.measure import Measure
from mtt.sklearn._maps._summaries import Weights, squared_distances
from mtt.sklearn._maps._warp import Numbers

PerColumn = Float[Numbers, " d"]
Shares = tuple[float, float]

COLUMN_TRANSPORT = "column transport"
NO_SHARES, ALL_SHARES = (0.0, 0.0), (1.0, 1.0)
_CUT_STEPS = 8  # each leaves less than half of the excess, and the last ones none
_UNRESOLVED = 1e-6  # of |m|²: among nearer means, rounding would choose the neighbour
_TIE = 1e-3  # of the least distance between conditions


@final
class ColumnTransport(nnx.Module):
    """Predicts the change in each column's mean, as it changed in the populations most like this.

    Example j predicts the effect eⱼ + sⱼ (m − mⱼ) for a population with the means m. The slope sⱼ
    says how much less a column changes where it starts higher. The examples of the nearest
    condition are averaged, with weights (|m − mⱼ|² + vⱼ)^(−power / 2). This is a linear form of
    Athey and Imbens, "Identification and inference in nonlinear difference-in-differences models"
    (2006).

    Args:
        means: Each example's mⱼ.
        effects: Its eⱼ.
        slopes: Its sⱼ.
        conditions: Its covariates.
        weights: How much it counts, which may be not at all.
        noise: The squared error vⱼ that the sampling of its atoms leaves in its effect.
        factors: The weight of each covariate in the distance between conditions.
        power: How quickly an example's weight falls with the distance between the means.
    """

    def __init__(
        self,
        means: Float[Numbers, "examples d"],
        effects: Float[Numbers, "examples d"],
        slopes: Float[Numbers, "examples d"],
        conditions: Float[Numbers, "examples covariates"],
        weights: Float[Numbers, " examples"],
        noise: Float[Numbers, " examples"],
        factors: Float[Numbers, " covariates"],
        power: float,
    ) -> None:
        self.means = means
        self.effects = effects
        self.slopes = slopes
        self.conditions = conditions
        self.weights = weights
        self.noise = noise
        self.factors = factors
        self.power = power

    def __call__(
        self, means: Float[Numbers, "groups d"], given: Float[Numbers, "groups covariates"]
    ) -> Float[Numbers, "groups d"]:
        """Return the effect on each group."""
        xp = numpy_for(means, given, self.means)
        gaps = xp.stack([(((c - self.conditions) * self.factors) ** 2).sum(1) for c in given])
        gaps = xp.where(self.weights > 0, gaps, xp.inf)
        is_nearest = gaps <= (1 + _TIE) * gaps.min(1, keepdims=True)

        least = _UNRESOLVED * (means**2).sum(1, keepdims=True) + 1e-30
        squares = xp.abs(squared_distances(means, self.means)) + self.noise + least
        squares = xp.where(is_nearest, squares, xp.inf)
        shares = self.weights * (squares.min(1, keepdims=True) / squares) ** (self.power / 2)
        shares = shares / shares.sum(1, keepdims=True)
        at_zero = self.effects - self.slopes * self.means
        return shares @ at_zero + means * (shares @ self.slopes)


@final
class Reduction(nnx.Module):
    """The map x ↦ (x − centre) / units · axes, with all that it takes to go back.

    Args:
        centre: The mean of each column.
        units: The unit of each.
        axes: The principal axes, in those units.
        ranges: The least and the largest value of each column in training.
        transport: The method that works on the columns themselves, in those units, if there is one.
        shares: How much it counts in the mean effect along the axes, and how much across them.
    """

    def __init__(
        self,
        centre: PerColumn,
        units: PerColumn,
        axes: Float[Numbers, "d k"],
        ranges: Float[Numbers, "2 d"],
        transport: ColumnTransport | None = None,
        shares: Shares = NO_SHARES,
    ) -> None:
        self.centre = centre
        self.units = units
        self.axes = axes
        self.ranges = ranges
        self.transport = transport
        self.shares = tuple(shares)

    def with_transport(self, transport: ColumnTransport | None, shares: Shares) -> "Reduction":
        """Return the same components, with this method beside them."""
        return Reduction(self.centre, self.units, self.axes, self.ranges, transport, shares)

    def standardised(self, x: Float[Numbers, "n d"]) -> Float[Numbers, "n d"]:
        """Centre the columns, and divide them by their units."""
        return (x - self.centre) / self.units

    def __call__(self, x: Float[Numbers, "n d"]) -> Float[Numbers, "n k"]:
        """Return the components."""
        return self.standardised(x) @ self.axes

    def in_columns(self, moves: Float[Numbers, "*n k"]) -> Float[Numbers, "*n d"]:
        """Turn changes of the components into changes of the columns."""
        return moves @ self.axes.T * self.units

    def correction(
        self, mean: PerColumn, mean_move: Float[Numbers, " k"], c: Float[Numbers, " covariates"]
    ) -> PerColumn:
        """Return the shift of a group that gives column transport its shares in the mean effect."""
        if self.transport is None or not any(self.shares):
            return 0 * mean
        (effect,) = self.transport(self.standardised(mean[None]), c[None])
        (along, across), own_move = self.shares, effect @ self.axes
        rest = self.units * effect - self.in_columns(own_move)
        return along * self.in_columns(own_move - mean_move) + across * rest


def cuts(images: Float[Numbers, "n d"], weights: Weights) -> PerColumn:
    """Find for each column the t at which max(images − t, 0) keeps the mean of the images.

    That is the least change that makes a column non-negative and keeps its mean, whereas clipping
    alone would raise the mean of every rare gene. A negative mean becomes 0. See Michelot, "A
    finite algorithm for finding the projection of a point onto the canonical simplex" (1986).
    """
    xp = numpy_for(images, weights)
    wanted = weights @ images
    cut = xp.zeros_like(wanted)
    for _ in range(_CUT_STEPS):
        is_above = (images > cut).astype(images.dtype)
        excess = weights @ (is_above * images) - wanted
        cut = xp.maximum(cut, excess / xp.maximum(weights @ is_above, 1e-30))
    return xp.where(wanted > 0, cut, xp.maximum(images.max(0), 0))


def bounded(
    images: Float[Numbers, "n d"], cut: PerColumn, has_floor: Bool[Numbers, " d"]
) -> Float[Numbers, "n d"]:
    """Apply the `cuts` to the columns that must not be negative."""
    xp = numpy_for(images, cut, has_floor)
    floor = xp.where(has_floor, 0, -xp.inf).astype(images.dtype)
    return xp.maximum(images - xp.where(has_floor, cut, 0), floor)


@final
class OnComponents(InContextMap):
    """Applies a map to the components of a measure.

    Args:
        reduction: The components.
        body: The map.
        moves: Whether the body moves the atoms. Its change is then added to each atom's own
            columns, and a column that was never negative stays so.
        c: The condition, which `given` sets.
    """

    def __init__(
        self,
        reduction: Reduction,
        body: InContextMap,
        moves: bool,
        c: Float[Array, " covariates"] | None = None,
    ) -> None:
        self.reduction = reduction
        self.body = body
        self.moves = moves
        self.c = nnx.data(c)

    def given(self, c: ArrayLike) -> "OnComponents":
        body = self.body.given(c)
        return OnComponents(self.reduction, body, self.moves, jnp.asarray(c, float).ravel())

    def takes_condition(self) -> bool:
        return self.body.takes_condition()

    @highest_precision
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        mu, reduction = as_context(mu, self, len(self.reduction.centre)), self.reduction
        z = jnp.asarray(reduction(mu.points))
        f, nu = condition(self.body, mu.with_points(z), key)
        if not self.moves:
            return query_function(_of_components, mu.dim, reduction, f), nu

        moves, c = nu.points - z, jnp.zeros(0) if self.c is None else self.c
        shift = reduction.correction(mu.mean(), mu.weights @ moves, c)
        images = mu.points + reduction.in_columns(moves) + shift
        is_live = mu.weights[:, None] > 0
        has_floor = (reduction.ranges[0] >= 0) & ~(is_live & (mu.points < 0)).any(0)
        cut = cuts(jnp.where(is_live, images, 0), mu.weights)
        f = query_function(_moved, mu.dim, reduction, f, shift, cut, has_floor)
        return f, mu.with_points(bounded(images, cut, has_floor))


@highest_precision
def _of_components(reduction: Reduction, f: Function, x: Array, times: Times) -> Array:
    return f(jnp.asarray(reduction(x)), times)


@highest_precision
def _moved(
    reduction: Reduction,
    f: Function,
    shift: Array,
    cut: Array,
    has_floor: Array,
    x: Array,
    times: Times,
) -> Array:
    z = jnp.asarray(reduction(x))
    return jnp.asarray(bounded(x + reduction.in_columns(f(z, times) - z) + shift, cut, has_floor))
