"""`Regression`: the form in JAX that every simple method has."""

import abc
from collections.abc import Callable
from typing import final

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._jax import highest_precision
from mtt._util import numpy_for
from mtt.maps import Conditioned, InContextMap, Times, as_context, jit_with_parts, query_function
from mtt.measure import Measure
from mtt.sklearn._maps._regressors import Estimates, Features, Regressor
from mtt.sklearn._maps._summaries import Abundances, Summary, Vector, Weights, squared_distances
from mtt.sklearn._maps._warp import BothScales, Numbers, Points

LEAST_DEVIATION = 0.01  # in scaled units, so that one can divide by that of a constant column
_LEAST_MASS = 1e-7  # of a cell, so that it has a logarithm
_MOST_LOG = 30  # of a factor, which must not overflow
_OFFSET = 0.381966  # within a slice of mass; being irrational, it puts no rank on a boundary
_QUERIES_AT_ONCE = 4096
_UNRESOLVED = 1e-3  # of |x|²: among nearer atoms, rounding would choose the neighbour


class Rule(nnx.Module):
    """How one estimate for the whole group becomes an answer at each point."""

    @abc.abstractmethod
    def __call__(self, estimate: Vector, x: Points, atoms: Points, weights: Weights) -> Points:
        """Answer the queries x, in the context of the weighted atoms."""


@final
class Regression(InContextMap):
    """The map Γ(μ, x; c) = rule(regressor(summary(μ), c), x).

    Args:
        summary: What it reads of the measure, or `None` for nothing.
        regressor: The function from the summary and the condition to an estimate, or `None` to
            hand them to the rule as they are.
        rule: What it makes of the estimate, or `None` to answer with it at every point.
        c: The condition, which `given` sets.
    """

    def __init__(
        self,
        summary: Summary | None,
        regressor: Regressor | None,
        rule: Rule | None,
        c: Float[Array, " covariates"] | None = None,
    ) -> None:
        self.summary = summary
        self.regressor = regressor
        self.rule = rule
        self.c = nnx.data(c)

    def given(self, c: ArrayLike) -> "Regression":
        return Regression(self.summary, self.regressor, self.rule, jnp.asarray(c))

    def estimates(self, features: Features) -> Estimates:
        """Estimate for each group, from its summary and its condition."""
        return features if self.regressor is None else self.regressor(features)

    @jit_with_parts
    @highest_precision
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        mu = as_context(mu)
        features: list[Vector] = [jnp.zeros(0)]
        if self.summary is not None:
            features.append(self.summary(mu.points, mu.weights))
        if self.c is not None:
            features.append(self.c)
        (estimate,) = self.estimates(jnp.hstack(features)[None])
        f = query_function(answer, mu.dim, self.rule, estimate, mu)
        return f, mu.with_points(f(mu.points, None))


@highest_precision
def answer(rule: Rule | None, estimate: Vector, mu: Measure, x: Array, times: Times) -> Array:
    """Answer queries from a group's estimate."""
    if rule is None:
        return jnp.broadcast_to(estimate, (len(x), len(estimate)))
    return jnp.asarray(rule(estimate, x, mu.points, mu.weights))


@final
class EachRow(Rule):
    """Applies a regressor to `row_features`, for which the estimate describes the group."""

    def __init__(self, scales: BothScales, regressor: Regressor) -> None:
        self.scales = scales
        self.regressor = regressor

    def __call__(self, estimate: Vector, x: Points, atoms: Points, weights: Weights) -> Points:
        return _in_pieces(lambda x: self.regressor(row_features(self.scales(x), estimate)), x)


def row_features(x: Points, of_group: Float[Numbers, "*n k"]) -> Float[Numbers, "n 2*d+k"]:
    """Describe each point by itself, by its standard score within its group, and by the group.

    The group's features begin with its means and deviations.
    """
    xp, dim = numpy_for(x, of_group), x.shape[1]
    of_group = xp.broadcast_to(of_group, (len(x), of_group.shape[-1]))
    mean, deviation = of_group[:, :dim], of_group[:, dim : 2 * dim]
    return xp.hstack([x, (x - mean) / (deviation + LEAST_DEVIATION), of_group])


def _in_pieces(f: Callable[[Points], Points], x: Points) -> Points:
    """Apply a function to a few thousand points at a time, to bound its memory."""
    firsts = range(0, max(len(x), 1), _QUERIES_AT_ONCE)
    pieces = [f(x[first : first + _QUERIES_AT_ONCE]) for first in firsts]
    return numpy_for(pieces).concatenate(pieces)


@final
class Shift(Rule):
    """Moves every point by the estimate."""

    def __call__(self, estimate: Vector, x: Points, atoms: Points, weights: Weights) -> Points:
        return x + estimate


@final
class ShiftAndScale(Rule):
    """Scales each column around its mean, and shifts it. The estimate ends with the log-factors."""

    def __call__(self, estimate: Vector, x: Points, atoms: Points, weights: Weights) -> Points:
        xp, dim = numpy_for(estimate, x, atoms, weights), x.shape[1]
        mean = weights @ atoms
        return mean + estimate[:dim] + (x - mean) * xp.exp(xp.minimum(estimate[dim:], _MOST_LOG))


@final
class ShiftAndStretch(Rule):
    """Applies a matrix around the mean, and then a shift. The estimate holds the shift first."""

    def __call__(self, estimate: Vector, x: Points, atoms: Points, weights: Weights) -> Points:
        dim = x.shape[1]
        mean = weights @ atoms
        return mean + estimate[:dim] + (x - mean) @ estimate[dim:].reshape(dim, dim)


@final
class FollowNeighbours(Rule):
    """Moves each point as the atoms near it moved, with weights |x − atom|^(−power).

    So a point among known atoms follows the nearest few, and a point far from all follows many.
    The estimate holds a row for each known atom: its place, and then its displacement. See Shepard,
    "A two-dimensional interpolation function for irregularly-spaced data" (1968).
    """

    def __init__(self, metric: Float[Numbers, " d"], power: float) -> None:
        self.metric = metric
        self.power = power

    def __call__(self, estimate: Vector, x: Points, atoms: Points, weights: Weights) -> Points:
        xp = numpy_for(estimate, x, self.metric)
        places, displacements = xp.split(estimate.reshape(-1, 2 * x.shape[1]), 2, axis=1)

        def moved(x: Points) -> Points:
            z = x * self.metric
            least = _UNRESOLVED * (z**2).sum(1, keepdims=True) + 1e-12
            squares = xp.abs(squared_distances(z, places * self.metric)) + least
            shares = (squares.min(1, keepdims=True) / squares) ** (self.power / 2)
            return x + shares @ displacements / shares.sum(1, keepdims=True)

        return _in_pieces(moved, x)


@final
class Resample(Rule):
    """Sends the atoms, in their order along an axis, to the sorted sample in the estimate."""

    def __init__(self, axis: Float[Numbers, " d"]) -> None:
        self.axis = axis

    def __call__(self, estimate: Vector, x: Points, atoms: Points, weights: Weights) -> Points:
        xp = numpy_for(estimate, x, atoms, weights)
        sample = estimate.reshape(-1, x.shape[1])
        places = atoms @ self.axis
        order = xp.argsort(places)
        mass_before = xp.hstack([xp.zeros(1), weights[order].cumsum()])
        below, up_to = (
            mass_before[xp.searchsorted(places[order], x @ self.axis, side=side)]
            for side in ("left", "right")
        )
        ranks = (below + _OFFSET * (up_to - below)) * len(sample)
        return sample[xp.minimum(ranks.astype(int), len(sample) - 1)]


@final
class Tilt(Rule):
    """Returns the log of the factor that gives each cell the mass that the estimate holds."""

    def __init__(self, histogram: Abundances) -> None:
        self.histogram = histogram

    def __call__(self, estimate: Vector, x: Points, atoms: Points, weights: Weights) -> Points:
        xp = numpy_for(estimate, x, atoms, weights)
        before = xp.maximum(self.histogram(atoms, weights), _LEAST_MASS**2)
        after = xp.maximum(estimate, _LEAST_MASS)
        return xp.log(after / before)[self.histogram.cells(x), None]
