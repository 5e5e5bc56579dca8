"""Vectors whose squared distances are near W₂², after Haviv et al., "Wasserstein Wormhole"."""

import math
import numbers
from typing import Self, final

import numpy as np
from jaxtyping import Float
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state

from mtt._util import check_counts, describe
from mtt.measure import Indices
from mtt.sklearn import _isometry as isometry
from mtt.sklearn._base import OfMeasures
from mtt.sklearn._clouds import Clouds
from mtt.sklearn._data._arguments import Measures, samples_of
from mtt.sklearn._encoder import Encoder, principal_axes

_FEWEST_HELD_OUT = 3  # two have one pair, and so no correlation
_SCORED_PAIRS = 256


@final
class MeasureEmbedding(ClassNamePrefixFeaturesOutMixin, TransformerMixin, OfMeasures):
    """Turns each measure into a vector, so that squared distances approximate W₂².

    X is a list with an array (atoms, features), or a `Measure`, for each cloud. No labels are
    needed, and distances are in the units of X. A measure of mean m and radius r becomes (m, r u).
    A network learns the unit vector u from the measure's shape, so shifts and scalings are exact.

    Args:
        n_components: The length of a vector, at least 4. The mean takes up to half of it, along its
            principal axes.
        steps: The number of updates.
        pairs: How many pairs of clouds to solve exactly, to learn from.
        width: The dimension of the tokens.
        depth: The number of blocks.
        heads: The heads in each block.
        max_atoms: A cloud with more atoms is compressed to so many.
        holdout: The share of the clouds that training never sees, and that give the figures.
        random_state: Decides the held-out clouds, the pairs and the initial parameters.

    Attributes:
        correlation_: Pearson's, between squared distances and the exact W₂², on up to 256 pairs of
            held-out clouds. For that, clouds of over 1,024 atoms are compressed to so many.
        relative_error_: On those pairs, the mean absolute error over the mean of W₂².
        shape_correlation_: The correlation once each cloud has mean 0 and radius 1. Means and radii
            alone can make `correlation_` high, so this one tells what the network has learnt.

    >>> import numpy as np
    >>> import mtt
    >>> rng = np.random.default_rng(0)
    >>> clouds = [rng.normal(size=(8, 2)) * rng.uniform(1, 9, 2) for _ in range(30)]
    >>> embedding = mtt.sklearn.MeasureEmbedding(16, steps=100, pairs=500, width=16, max_atoms=8)
    >>> u, v = embedding.fit(clouds).transform([clouds[0], clouds[0] + [3, 4]])
    >>> u.shape, round(float(np.linalg.norm(u - v)), 3)
    ((16,), 5.0)
    """

    def __init__(
        self,
        n_components: int = 128,
        *,
        steps: int = 2000,
        pairs: int = 24_000,
        width: int = 48,
        depth: int = 2,
        heads: int = 4,
        max_atoms: int = 96,
        holdout: float = 0.1,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.n_components = n_components
        self.steps = steps
        self.pairs = pairs
        self.width = width
        self.depth = depth
        self.heads = heads
        self.max_atoms = max_atoms
        self.holdout = holdout
        self.random_state = random_state

    def fit(self, X: Measures, y: object = None) -> Self:
        """Learn from the distances between the clouds. y is ignored."""
        check_counts(least=4, n_components=self.n_components)
        check_counts(least=2, max_atoms=self.max_atoms)
        check_counts(steps=self.steps, pairs=self.pairs)
        samples = samples_of(X)
        clouds = Clouds(samples.ragged())
        seed = int(check_random_state(self.random_state).randint(2**31))
        rng = np.random.default_rng(seed)
        held_out, known = np.split(rng.permutation(len(clouds)), [self._held_out(len(clouds))])

        centre = clouds.means[known].mean(0)
        axes = principal_axes(clouds.means[known] - centre, self.n_components // 2)
        size = self.n_components - axes.shape[1]
        self._isometry = isometry.train(
            Encoder(samples.dim, size, self.width, self.depth, self.heads, seed),
            clouds,
            known,
            pairs=self.pairs,
            max_atoms=self.max_atoms,
            steps=self.steps,
            rng=rng,
        )
        self._axes = axes
        self._centre = centre
        self._n_features_out = self.n_components
        self._keep_features(samples)
        self.correlation_ = self.relative_error_ = self.shape_correlation_ = math.nan
        if len(held_out):
            self._score(clouds, isometry.random_pairs(held_out, _SCORED_PAIRS, rng))
        return self

    def transform(self, X: Measures) -> Float[np.ndarray, "clouds n_components"]:
        """Each cloud's vector, in float64."""
        clouds = Clouds(self._samples(X).ragged())
        which = np.arange(len(clouds))
        return self._vectors(clouds, which, self._isometry(clouds, which))

    def _vectors(self, clouds: Clouds, which: Indices, u: np.ndarray) -> np.ndarray:
        """(m, r u)."""
        places = (clouds.means[which] - self._centre) @ self._axes
        return np.hstack([places, clouds.radii[which, None] * u])

    def _held_out(self, count: int) -> int:
        if not (isinstance(self.holdout, numbers.Real) and 0 <= float(self.holdout) < 1):
            raise ValueError(f"holdout must be a share in [0, 1), got {describe(self.holdout)}.")
        held = 0
        if self.holdout:
            held = max(round(self.holdout * count), _FEWEST_HELD_OUT)
        if count - held < 2:
            raise ValueError(
                f"X has {count} clouds, and holdout={self.holdout} sets {held} aside. Training "
                "needs at least 2 more. Pass more clouds, or holdout=0."
            )
        return held

    def _score(self, clouds: Clouds, pairs: Indices) -> None:
        which, places = np.unique(pairs, return_inverse=True)
        u = self._isometry(clouds, which)
        found = _squared_distances(self._vectors(clouds, which, u), places)
        shape_costs = clouds.shape_costs(pairs, self.max_atoms)
        true = clouds.costs(pairs, shape_costs)
        self.correlation_ = _correlation(found, true)
        self.shape_correlation_ = _correlation(_squared_distances(u, places), shape_costs)
        if true.any():
            self.relative_error_ = float(np.abs(found - true).sum() / true.sum())


def _squared_distances(vectors: np.ndarray, pairs: Indices) -> Float[np.ndarray, " pairs"]:
    first, second = vectors[pairs.T]
    return ((first - second) ** 2).sum(1)


def _correlation(x: np.ndarray, y: np.ndarray) -> float:
    """NaN if either is constant."""
    if not (np.ptp(x) and np.ptp(y)):
        return math.nan
    return float(np.corrcoef(x / x.max(), y / y.max())[0, 1])
