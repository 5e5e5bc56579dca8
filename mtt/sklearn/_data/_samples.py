"""`Samples`: many measures that stay in the user's own arrays, however large those are."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float, Int

from mtt._util import Matrix, dense, is_sparse
from mtt.measure import Indices, Ragged
from mtt.sklearn._data._scale import Rows, Scale

T = TypeVar("T")
Weights = Float[np.ndarray, " n"]


class Atoms(NamedTuple):
    """The points and the weights of one measure, or of a part of it."""

    points: Matrix  # only very many columns may be sparse
    weights: Weights

    @property
    def dim(self) -> int:
        """The number of columns."""
        return self.points.shape[1]

    def mean(self) -> Float[np.ndarray, " d"]:
        """Return the mean of each column, in float64."""
        points, weights = self.live()
        return weights @ points

    def variances(self) -> Float[np.ndarray, " d"]:
        """Return the variance of each column, in float64."""
        (points, weights), mean = self.live(), self.mean()
        if is_sparse(points):
            return np.maximum(weights @ points.astype(float) ** 2 - mean**2, 0)
        return weights @ (points - mean) ** 2

    def take(self, rows: Indices | slice) -> "Atoms":
        """Select atoms. They keep their weights."""
        return Atoms(self.points[rows], self.weights[rows])

    def live(self) -> "Atoms":
        """Leave out the atoms of weight 0."""
        return self if self.weights.all() else self.take(np.flatnonzero(self.weights))

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Indices, Weights]:
        """Draw at most `count` distinct rows, with weights that equal the measure on average."""
        if len(self.weights) <= count:
            return np.arange(len(self.weights)), self.weights
        whole = Ragged(np.array([0, len(self.weights)]), self.points, self.weights)
        (rows,), (weights,) = whole.sample(np.array([0]), count, rng)
        distinct, places = np.unique(rows, return_inverse=True)
        return distinct, np.bincount(places, weights)

    def some(self, count: int, rng: np.random.Generator) -> tuple[Indices, Weights]:
        """Draw as `draw` does, but let equal weights stay equal, as those of a sample."""
        if len(self.weights) > count and np.ptp(self.weights) == 0:
            return rng.choice(len(self.weights), count, False), np.full(count, 1 / count)
        return self.draw(count, rng)

    def evenly(self, count: int) -> Indices:
        """Return the row in the middle of each of `count` equal slices of the mass."""
        mass = self.weights.cumsum()
        return np.searchsorted(mass, (np.arange(count) + 0.5) / count * mass[-1])


@dataclass(frozen=True, eq=False)
class Samples:
    """A measure for each group. A scale is applied only to the rows that are being read.

    Attributes:
        groups: Each group's atoms, in the user's units. Their weights sum to 1.
        keys: What a message calls each group.
        columns: The names of the columns, if they have any.
        scale: The units in which the atoms are read, or `None` for the user's.
        space: The number of columns before the features, if they came from a table with features.
    """

    groups: Sequence[Atoms]
    keys: Sequence[object]
    columns: tuple[str, ...] | None = None
    scale: Scale | None = None
    space: int | None = None

    @classmethod
    def of(
        cls,
        measures: Ragged,
        keys: Sequence[object] | None = None,
        columns: tuple[str, ...] | None = None,
    ) -> "Samples":
        """View the measures of a `Ragged`, without a copy."""
        groups = list(map(Atoms, measures.split(measures.points), measures.split(measures.shares)))
        return cls(groups, range(len(groups)) if keys is None else keys, columns)

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[Atoms]:
        return map(self.scaled, self.groups)

    @property
    def dim(self) -> int:
        """The number of columns."""
        return self.groups[0].points.shape[1]

    @functools.cached_property
    def sizes(self) -> Int[np.ndarray, " groups"]:
        """The number of atoms in each group."""
        return np.array([len(group.weights) for group in self.groups])

    @property
    def are_samples(self) -> bool:
        """Whether the live atoms of each group weigh the same. They then count as random draws."""
        return all(np.ptp(atoms.live().weights) == 0 for atoms in self.groups)

    @property
    def titles(self) -> list[str]:
        """Each group's key as text."""
        return [", ".join(map(str, key if isinstance(key, tuple) else [key])) for key in self.keys]

    def names_of(self, columns: Indices) -> list[str]:
        """Return the names of these columns, or else their numbers."""
        return [str(j) if self.columns is None else self.columns[j] for j in columns]

    def name_of(self, column: int) -> str:
        """Return what a message calls a column."""
        return str(column) if self.columns is None else repr(self.columns[column])

    def scaled(self, atoms: Atoms) -> Atoms:
        """Convert atoms of these groups to float64, in the units of `scale`."""
        points = np.asarray(atoms.points, float) if self.scale is None else self.scale(atoms.points)
        return Atoms(points, atoms.weights)

    def take(self, indices: Indices) -> "Samples":
        """Select groups."""
        groups = [self.groups[i] for i in indices]
        return replace(self, groups=groups, keys=[self.keys[i] for i in indices])

    def of_each(self, function: Callable[[Atoms], T]) -> list[T]:
        """Apply a function to each group. One that recurs for several targets is computed once."""
        distinct = {id(atoms): atoms for atoms in self.groups}
        results = {key: function(atoms) for key, atoms in distinct.items()}
        return [results[id(atoms)] for atoms in self.groups]

    def dense(self) -> "Samples":
        """Return the same groups, with no sparse one among them."""
        if not any(is_sparse(atoms.points) for atoms in self.groups):
            return self
        return replace(self, groups=self.of_each(lambda x: Atoms(dense(x.points), x.weights)))

    def ragged(self) -> Ragged:
        """Copy all the atoms into one array."""
        return concatenated(list(self))

    def pieces(self, group: int, size: int) -> Iterator[Atoms]:
        """Yield the live atoms of a group, scaled, in runs of at most `size`."""
        atoms = self.groups[group].live()
        for first in range(0, len(atoms.weights), size):
            yield self.scaled(atoms.take(slice(first, first + size)))

    def some_rows(self, count: int, rng: np.random.Generator) -> Rows:
        """Draw at most `count` points by weight, and equally many from each group."""
        return np.concatenate(list(self.rows_by_group(count, rng).values()))

    def rows_by_group(self, count: int, rng: np.random.Generator) -> dict[int, Rows]:
        """Return `some_rows`, by the index of their group."""
        chosen = rng.permutation(len(self))[:count]

        def drawn(atoms: Atoms) -> Rows:
            rows, _ = atoms.draw(count // len(chosen), rng)
            return self.scaled(atoms.take(rows)).points

        return {group: drawn(self.groups[group].live()) for group in chosen}


def concatenated(groups: Sequence[Atoms]) -> Ragged:
    """Join measures whose weights each sum to 1."""
    starts = np.cumsum([0, *(len(atoms.weights) for atoms in groups)])
    points, weights = map(np.concatenate, zip(*groups, strict=True))
    return Ragged(starts, points, weights)


def in_float32(measures: Ragged) -> Ragged:
    """Round measures to the precision of the networks."""
    with np.errstate(over="ignore"):  # a dead row may lie anywhere
        points = measures.points.astype(np.float32)
    return replace(measures, points=points, shares=measures.shares.astype(np.float32))
