"""Fitted functions from a vector of features to a vector of estimates."""

from typing import final

from flax import nnx
from jaxtyping import Float, Int

from mtt._util import numpy_for
from mtt.sklearn._maps._summaries import squared_distances
from mtt.sklearn._maps._warp import Numbers

Features = Float[Numbers, "groups features"]
Estimates = Float[Numbers, "groups k"]

_TINY = 1e-12  # so that a group far from all landmarks has the direction 0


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
class OnDirections(nnx.Module):
    """Applies a regressor to the `directions` of kernel mean embeddings."""

    def __init__(self, whitening: Float[Numbers, "m rank"], regressor: KernelExpansion) -> None:
        self.whitening = whitening
        self.regressor = regressor

    def __call__(self, features: Features) -> Estimates:
        """Estimate for each row."""
        return self.regressor(directions(features, self.whitening))


def directions(features: Features, whitening: Float[Numbers, "m rank"]) -> Features:
    """Turn the first m features, an embedding's values at the landmarks, into a unit vector.

    The coordinates are those of Nyström's approximation. The length is left out, since among few
    atoms it tells mostly how many there are.
    """
    xp, count = numpy_for(features, whitening), len(whitening)
    embeddings = features[:, :count] @ whitening
    lengths = xp.sqrt((embeddings**2).sum(1, keepdims=True) + _TINY)
    return xp.hstack([embeddings / lengths, features[:, count:]])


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


@final
class Forest(nnx.Module):
    """The mean of some decision trees, whose nodes are numbered through all the trees.

    Args:
        roots: The first node of each tree.
        columns: The feature that each node tests.
        thresholds: The value that the feature must exceed to reach the second child.
        children: Those of each node. A leaf is its own two children.
        values: The estimate at each node.
        depth: The length of the longest path from a root.
    """

    def __init__(
        self,
        roots: Int[Numbers, " trees"],
        columns: Int[Numbers, " nodes"],
        thresholds: Float[Numbers, " nodes"],
        children: Int[Numbers, "nodes 2"],
        values: Float[Numbers, "nodes k"],
        depth: int,
    ) -> None:
        self.roots = roots
        self.columns = columns
        self.thresholds = thresholds
        self.children = children
        self.values = values
        self.depth = depth

    def __call__(self, features: Features) -> Estimates:
        """Estimate for each row, which walks down all the trees at once."""
        xp = numpy_for(features, self.values)
        columns, thresholds, children, values = map(
            xp.asarray, (self.columns, self.thresholds, self.children, self.values)
        )
        nodes = xp.broadcast_to(self.roots, (len(features), len(self.roots)))
        for _ in range(self.depth):
            tested = xp.take_along_axis(features, columns[nodes], axis=1)
            nodes = children.ravel()[2 * nodes + (tested > thresholds[nodes])]
        return values[nodes].mean(1)


Regressor = Affine | KernelExpansion | OnDirections | Nearest | Forest
