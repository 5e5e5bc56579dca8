"""Fitted functions from a vector of features to a vector of estimates."""

from typing import final

from flax import nnx
from jaxtyping import Float

from mtt._util import numpy_for
from mtt.sklearn._maps._summaries import squared_distances
from mtt.sklearn._maps._warp import Numbers

Features = Float[Numbers, "groups features"]
Estimates = Float[Numbers, "groups k"]


@final
class Affine(nnx.Module):
    """The map f ↦ (f − centre) · matrix + level."""

    def __init__(
        self,
        centre: Float[Numbers, " features"],
        matrix: Float[Numbers, "features k"],
        level: Float[Numbers, " k"],
    ) -> None:
        self.centre = centre
        self.matrix = matrix
        self.level = level

    def __call__(self, features: Features) -> Estimates:
        """Estimate for each row."""
        return (features - self.centre) @ self.matrix + self.level


@final
class KernelExpansion(nnx.Module):
    """The map f ↦ Σⱼ exp(−|(f − centre) · factors − supportⱼ|²) dualⱼ + level."""

    def __init__(
        self,
        centre: Float[Numbers, " features"],
        factors: Float[Numbers, " features"],
        supports: Float[Numbers, "n features"],
        duals: Float[Numbers, "n k"],
        level: Float[Numbers, " k"],
    ) -> None:
        self.centre = centre
        self.factors = factors
        self.supports = supports
        self.duals = duals
        self.level = level

    def __call__(self, features: Features) -> Estimates:
        """Estimate for each row."""
        distances = squared_distances((features - self.centre) * self.factors, self.supports)
        return numpy_for(features).exp(-distances) @ self.duals + self.level


@final
class Nearest(nnx.Module):
    """Looks up the value of the key that is nearest to f · factors."""

    def __init__(
        self,
        factors: Float[Numbers, " features"],
        keys: Float[Numbers, "n features"],
        values: Float[Numbers, "n k"],
    ) -> None:
        self.factors = factors
        self.keys = keys
        self.values = values

    def __call__(self, features: Features) -> Estimates:
        """Estimate for each row. Differences are direct, as the factors may differ a lot."""
        xp = numpy_for(features)
        nearest = [((row * self.factors - self.keys) ** 2).sum(1).argmin() for row in features]
        return xp.asarray(self.values)[xp.stack(nearest)]


Regressor = Affine | KernelExpansion | Nearest
