"""Summaries: the vectors by which the simple methods describe a measure."""

import abc
import itertools
from typing import final

from flax import nnx
from jaxtyping import Float

from mtt._util import numpy_for
from mtt.sklearn._maps._warp import BothScales, Numbers, Points, Warp

Vector = Float[Numbers, " k"]
Weights = Float[Numbers, " n"]

_TINY = 1e-12  # under a root, whose derivative at 0 is infinite
_SHARPNESS = 50  # β, in scaled units
_SLICES = 0, 0.1, 0.35, 0.65, 0.9, 1  # the levels that part a column's mass


def squared_distances(x: Float[Numbers, "*n d"], y: Float[Numbers, "m d"]) -> Numbers:
    """Return |x − y|² for all pairs."""
    return (x**2).sum(-1)[..., None] + (y**2).sum(1) - 2 * x @ y.T


class Summary(nnx.Module):
    """A vector that describes a measure."""

    @abc.abstractmethod
    def __call__(self, x: Points, weights: Weights) -> Vector:
        """Summarise the measure with these atoms."""


class PiecewiseSummary(Summary):
    """A summary that can be computed from a piece of the measure at a time."""

    def __call__(self, x: Points, weights: Weights) -> Vector:
        return self.finish(self.pool(self.of_atoms(x), weights))

    @abc.abstractmethod
    def of_atoms(self, x: Points) -> Float[Numbers, "n k"]:
        """Return the value of each atom on its own."""

    def pool(self, values: Float[Numbers, "n k"], weights: Weights) -> Vector:
        """Combine the values of atoms, or those of pieces, whose weights sum to 1."""
        return weights @ values

    def finish(self, pooled: Vector) -> Vector:
        """Turn the value of the whole measure into its summary."""
        return pooled


@final
class Moments(PiecewiseSummary):
    """The mean of each column, and then the standard deviation of each."""

    def __init__(self, features: BothScales | None) -> None:
        self.features = features

    def of_atoms(self, x: Points) -> Float[Numbers, "n k"]:
        xp = numpy_for(x)
        means = x if self.features is None else self.features(x)
        return xp.hstack([means, xp.zeros_like(means)])

    def pool(self, values: Float[Numbers, "n k"], weights: Weights) -> Vector:
        xp = numpy_for(values, weights)
        means, variances = xp.split(values, 2, axis=1)
        mean = weights @ means
        return xp.hstack([mean, weights @ (variances + (means - mean) ** 2)])

    def finish(self, pooled: Vector) -> Vector:
        xp = numpy_for(pooled)
        mean, variance = xp.split(pooled, 2)
        return xp.hstack([mean, xp.sqrt(variance + _TINY)])


@final
class Quantiles(Summary):
    """Each column's mean within five slices of its mass, its two ends, and its moments.

    The mean of a slice varies less than a single quantile, and is continuous in the weights.
    """

    def __init__(self, warp: Warp) -> None:
        self.warp = warp

    def __call__(self, x: Points, weights: Weights) -> Vector:
        xp, z = numpy_for(x, weights), self.warp(x)
        ordered, masses = xp.sort(z, axis=0), weights[xp.argsort(z, axis=0)]
        levels = xp.vstack([xp.zeros_like(masses[0]), masses.cumsum(0)])

        def mean_between(low: float, high: float) -> Vector:
            inside = xp.diff(xp.clip(levels, low, high), axis=0)
            return (inside * ordered).sum(0) / (high - low)

        slices = [mean_between(*ends) for ends in itertools.pairwise(_SLICES)]
        ends = -_soft_maximum(-z, weights), _soft_maximum(z, weights)
        return xp.hstack([*slices, *ends, Moments(None)(z, weights)])


def _soft_maximum(z: Points, weights: Weights) -> Vector:
    """Return log ∫ exp(βz) dμ / β. Unlike the maximum, it has a slope in the weights."""
    xp = numpy_for(z, weights)
    top = xp.where(weights[:, None] > 0, z, -xp.inf).max(0)
    return top + xp.log(weights @ xp.exp(_SHARPNESS * xp.minimum(z - top, 0))) / _SHARPNESS


@final
class Abundances(PiecewiseSummary):
    """The mass that lies nearest to each centre. If the centres are a grid, it is a histogram."""

    def __init__(self, centres: Float[Numbers, "k d"], warp: Warp | None) -> None:
        self.centres = centres
        self.warp = warp

    def cells(self, x: Points) -> Numbers:
        """Return the index of the centre that is nearest to each point."""
        z = x if self.warp is None else self.warp(x)
        return (z @ self.centres.T - (self.centres**2).sum(1) / 2).argmax(1)

    def of_atoms(self, x: Points) -> Float[Numbers, "n k"]:
        return self.cells(x)[:, None] == numpy_for(x).arange(len(self.centres))


@final
class KernelMeans(PiecewiseSummary):
    """The kernel mean embedding ∫ exp(−|· − x|² / width) dμ(x), at each landmark."""

    def __init__(
        self, landmarks: Float[Numbers, "m d"], width: Float[Numbers, ""], warp: Warp
    ) -> None:
        self.landmarks = landmarks
        self.width = width
        self.warp = warp

    def of_atoms(self, x: Points) -> Float[Numbers, "n m"]:
        distances = squared_distances(self.warp(x), self.landmarks)
        return numpy_for(x).exp(-distances / self.width)
