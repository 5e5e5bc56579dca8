"""Summaries: the vectors by which the simple methods describe a measure."""

import abc
from typing import final

from flax import nnx
from jaxtyping import Float

from mtt._util import numpy_for
from mtt.sklearn._maps._warp import BothScales, Numbers, Points, Warp

Vector = Float[Numbers, " k"]
Weights = Float[Numbers, " n"]

_TINY = 1e-12  # under a root, whose derivative at 0 is infinite


def squared_distances(x: Float[Numbers, "*n d"], y: Float[Numbers, "m d"]) -> Numbers:
    """Return |x − y|² for all pairs."""
    return (x**2).sum(-1)[..., None] + (y**2).sum(1) - 2 * x @ y.T


class Summary(nnx.Module):
    """A vector for a measure, which can be computed from a piece of the measure at a time."""

    def __call__(self, x: Points, weights: Weights) -> Vector:
        """Summarise the measure with these atoms."""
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
class Moments(Summary):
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
class Abundances(Summary):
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
class MeanEmbedding(Summary):
    """The direction of ∫ exp(−|· − x|² / width) dμ(x), in Nyström's approximation.

    The length is left out, since among few atoms it tells mostly how many there are.
    """

    def __init__(
        self,
        landmarks: Float[Numbers, "m d"],
        width: Float[Numbers, ""],
        whitening: Float[Numbers, "m k"],
        warp: Warp,
    ) -> None:
        self.landmarks = landmarks
        self.width = width
        self.whitening = whitening
        self.warp = warp

    def of_atoms(self, x: Points) -> Float[Numbers, "n m"]:
        distances = squared_distances(self.warp(x), self.landmarks)
        return numpy_for(x).exp(-distances / self.width)

    def finish(self, pooled: Vector) -> Vector:
        embedding = pooled @ self.whitening
        return embedding / numpy_for(pooled).sqrt(embedding @ embedding + _TINY)
