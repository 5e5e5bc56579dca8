"""Holds many measures of different sizes without padding, as flat arrays on the host."""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float, Int, Real, Shaped

from mtt._util import dense, is_sparse
from mtt.measure._batches import alike
from mtt.measure._measure import Measure, unchecked

Indices = Int[np.ndarray, " count"]


class Draw(NamedTuple):
    """The atoms that were drawn for a batch: their rows in a `Ragged`, and their weights."""

    rows: Int[np.ndarray, "count size"]
    weights: Float[np.ndarray, "count size"]


@dataclass(frozen=True, repr=False, eq=False)
class Ragged:
    """Many measures, with the atoms of each after those of the last.

    Measure i has the rows from `starts[i]` up to `starts[i + 1]`. The points of a table with very
    many columns may be a sparse array, which `dense` converts.
    """

    starts: Int[np.ndarray, " measures+1"]
    points: Float[np.ndarray, "n d"]
    shares: Float[np.ndarray, " n"]  # the weights, summing to 1 in each measure
    _: KW_ONLY
    times: Real[np.ndarray, " n"] | None = None

    @staticmethod
    def of(measures: "Iterable[Measure] | Ragged") -> "Ragged":
        """Concatenate measures on one space, which come as a sequence or as a batch."""
        if isinstance(measures, Ragged):
            return measures.dense() if is_sparse(measures.points) else measures
        if (
            isinstance(measures, Measure)
            and len(measures.batch_shape) == 1
            and measures.points.size
        ):
            sizes = np.full(measures.batch_shape, measures.size)
            flat = jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[2:]), measures)
        else:
            listed = alike(measures)
            sizes = np.array([mu.size for mu in listed])
            flat = jax.tree.map(lambda *arrays: np.concatenate(arrays), *listed)
        return Ragged(_starts(sizes), flat.points, flat.weights, times=flat.times)

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def dim(self) -> int:
        """The dimension of the space."""
        return self.points.shape[1]

    @functools.cached_property
    def sizes(self) -> Int[np.ndarray, " measures"]:
        """The number of atoms in each measure."""
        return np.diff(self.starts)

    @functools.cached_property
    def live_sizes(self) -> Int[np.ndarray, " measures"]:
        """The number of live atoms in each measure."""
        return np.add.reduceat(self.shares != 0, self.starts[:-1], dtype=int)

    @functools.cached_property
    def are_samples(self) -> bool:
        """Whether each measure's live atoms have equal weights. They then count as random draws."""
        largest = np.repeat(self.shares[self._heaviest], self.sizes)
        return bool(((self.shares == largest) | (self.shares == 0)).all())

    @functools.cached_property
    def owners(self) -> Int[np.ndarray, " n"]:
        """The index of the measure that each row belongs to."""
        return np.repeat(np.arange(len(self)), self.sizes)

    @functools.cached_property
    def _heaviest(self) -> Int[np.ndarray, " measures"]:
        """The row of each measure's first heaviest atom."""
        largest = np.maximum.reduceat(self.shares, self.starts[:-1])
        rows = np.flatnonzero(~(self.shares < np.repeat(largest, self.sizes)))
        return rows[np.searchsorted(rows, self.starts[:-1])]

    @functools.cached_property
    def _mass_before(self) -> Float[np.ndarray, " n+1"]:
        """The sum of the weights before each row, over all measures."""
        return np.concatenate([[0], self.shares.cumsum(dtype=float)])

    def span(self, index: int | np.integer) -> slice:
        """Return the slice of the rows of one measure."""
        return slice(self.starts[index], self.starts[index + 1])

    def rows(self, indices: Indices) -> Int[np.ndarray, " rows"]:
        """Return the rows of these measures, one measure after another."""
        sizes = self.sizes[indices]
        offsets = self.starts[indices] - _starts(sizes)[:-1]
        return np.arange(sizes.sum()) + np.repeat(offsets, sizes)

    def split(self, values: Shaped[np.ndarray, "n *shape"]) -> list[np.ndarray]:
        """Split an array with a value for each row into an array for each measure."""
        return [values[start:end] for start, end in itertools.pairwise(self.starts)]

    def dense(self) -> Self:
        """Return the same measures, with their points as a NumPy array in float64."""
        return replace(self, points=dense(self.points).astype(float, copy=False))

    def mean(self, values: Float[np.ndarray, "n k"]) -> Float[np.ndarray, "measures k"]:
        """Average values by weight within each measure."""
        return np.add.reduceat(self.shares[:, None] * values, self.starts[:-1])

    def centred(self, values: Float[np.ndarray, "n k"]) -> Float[np.ndarray, "n k"]:
        """Subtract from each row's values their mean in its measure."""
        return values - self.mean(values)[self.owners]

    def deviations(self) -> Float[np.ndarray, "measures d"]:
        """Return the standard deviation of each coordinate in each measure."""
        return np.sqrt(self.mean(self.centred(self.points) ** 2))

    def sample(self, indices: Indices, size: int, rng: np.random.Generator) -> Draw:
        """Draw `size` atoms for each of these measures, which equal the measure in expectation.

        A measure whose live atoms fit is whole, and padded with dead copies of its heaviest atom.
        A larger one gets a draw from each of `size` equal slices of its mass, which varies less
        than independent draws do.
        """
        first = self.starts[indices, None]
        end = self.starts[indices + 1, None]
        slots = np.arange(size)
        is_atom = first + slots < end
        rows = np.where(is_atom, first + slots, self._heaviest[indices, None])
        weights = self.shares[rows] * is_atom

        too_large = self.live_sizes[indices] > size
        for i in np.flatnonzero((self.sizes[indices] > size) & ~too_large):
            live = first[i] + np.flatnonzero(self.shares[self.span(indices[i])])
            rows[i] = np.pad(live, (0, size - len(live)), "edge")
            weights[i] = self.shares[rows[i]] * (slots < len(live))
        if too_large.any():
            first, end = first[too_large], end[too_large]
            mass = self._mass_before
            levels = (slots + rng.random((len(first), size))) / size
            found = np.searchsorted(mass, mass[first] + levels * (mass[end] - mass[first]), "right")
            rows[too_large] = np.clip(found - 1, first, end - 1)
            weights[too_large] = 1 / size
        return Draw(rows, weights)

    def batch(self, draw: Draw) -> Measure:
        """Gather the atoms of a draw into a batch of measures, which stays on the host."""
        times = None if self.times is None else self.times[draw.rows]
        return unchecked(self.points[draw.rows], draw.weights, times)


def _starts(sizes: Int[np.ndarray, " count"]) -> Int[np.ndarray, " count+1"]:
    """Return the first row of each measure, followed by the number of rows."""
    return np.concatenate([[0], sizes.cumsum()])
