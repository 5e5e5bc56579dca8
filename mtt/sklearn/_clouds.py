"""A measure as its mean m, its radius r and its shape μ̂, which has mean 0 and radius 1.

    W₂²(μ, ν) = |m − m′|² + (r − r′)² + r r′ W₂²(μ̂, ν̂)

So only distances between shapes need to be learnt, whatever the offsets and the scales are.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtt.measure import Indices, Measure, Ragged
from mtt.transport import compress, wasserstein

_EXACT_ATOMS = 1024  # the most in a solve that stands for the truth


class Shape(NamedTuple):
    """μ̂ on few atoms, and the W₂² that it cost to bring it there."""

    measure: Measure
    lost: float


class Clouds:
    """Some measures, each taken apart in float64."""

    def __init__(self, groups: Ragged) -> None:
        self._weights = groups.split(groups.shares)
        self._points: list[Float[np.ndarray, "n d"]] = []
        self.means = np.empty((len(groups), groups.dim))
        self.radii = np.empty(len(groups))
        for i, (x, w) in enumerate(zip(groups.split(groups.points), self._weights, strict=True)):
            self.means[i] = w @ x
            centred = x - self.means[i]
            self.radii[i] = np.sqrt(w @ (centred**2).sum(1))
            self._points.append(centred / (self.radii[i] or 1))

    def __len__(self) -> int:
        return len(self.radii)

    def shape(self, i: int, max_atoms: int) -> Shape:
        """That of measure i, compressed if it has more live atoms."""
        live = self._weights[i] > 0
        whole = Measure(self._points[i][live], self._weights[i][live])
        if whole.size <= max_atoms:
            return Shape(whole, 0.0)
        small, cost = compress(whole, max_atoms)
        return Shape(small, float(cost) ** 2)

    def shape_costs(self, pairs: Indices, max_atoms: int) -> Float[np.ndarray, " pairs"]:
        """W₂²(μ̂, ν̂) for each row (i, j), on no fewer atoms than the network's `max_atoms`."""
        atoms = max(_EXACT_ATOMS, max_atoms)
        shapes = {i: self.shape(i, atoms).measure for i in np.unique(pairs)}
        return np.array([cost_between(shapes[i], shapes[j]) for i, j in pairs])

    def costs(
        self, pairs: Indices, shape_costs: Float[np.ndarray, " pairs"]
    ) -> Float[np.ndarray, " pairs"]:
        """W₂²(μ, ν), from W₂²(μ̂, ν̂)."""
        i, j = pairs.T
        shifts = ((self.means[i] - self.means[j]) ** 2).sum(1)
        r, s = self.radii[i], self.radii[j]
        return shifts + (r - s) ** 2 + r * s * shape_costs


def cost_between(mu: Measure, nu: Measure) -> float:
    """The exact W₂²."""
    return float(wasserstein(mu, nu, exact=True)) ** 2
