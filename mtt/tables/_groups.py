"""Many measures of any sizes, as flat arrays on the host."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import numpy as np
from jaxtyping import Float, Int

from mtt.measure import Measure
from mtt.tables._names import Names, check_distinct, names_of

Key = tuple[str, ...]


class Columns(NamedTuple):
    """The names of the columns that make the measures."""

    group: tuple[str, ...]
    points: tuple[str, ...]
    weight: str | None

    @classmethod
    def of(cls, group: Names, points: Names, weight: str | None) -> "Columns":
        """From a user's arguments."""
        weights = names_of(weight, "weight")
        columns = cls(names_of(group, "group"), names_of(points, "points"), *weights[:1] or [None])
        if not columns.points or len(weights) > 1:
            raise ValueError("A table needs at least one column of points, and at most one weight.")
        check_distinct(group=columns.group, points=columns.points, weight=weights)
        return columns

    @property
    def weights(self) -> tuple[str, ...]:
        """The weight's column, if there is one."""
        return () if self.weight is None else (self.weight,)

    @property
    def names(self) -> tuple[str, ...]:
        """All the columns."""
        return *self.group, *self.points, *self.weights

    def weighted(self) -> "Columns":
        """With a free name for the weight, if it has none."""
        name = "weight"
        while name in map(str.casefold, self.names):
            name += "_"
        return self._replace(weight=self.weight or name)


@final
@dataclass(frozen=True, repr=False, eq=False)
class Groups(Mapping[Key, Measure]):
    """A mapping from group key to measure. It holds float64, and makes each measure on demand."""

    columns: Columns
    names: list[Key]
    starts: Int[np.ndarray, " groups+1"]
    points: Float[np.ndarray, "n d"]
    shares: Float[np.ndarray, " n"]  # the weights, summing to 1 in each group
    order: Int[np.ndarray, " n"]  # each row's index in the table

    @functools.cached_property
    def numbers(self) -> dict[Key, int]:
        """Each key's place."""
        return {key: i for i, key in enumerate(self.names)}

    @functools.cached_property
    def sizes(self) -> Int[np.ndarray, " groups"]:
        """Each group's number of rows."""
        return np.diff(self.starts)

    @functools.cached_property
    def owners(self) -> Int[np.ndarray, " n"]:
        """Each row's group."""
        return np.repeat(np.arange(len(self)), self.sizes)

    @functools.cached_property
    def _mass_before(self) -> Float[np.ndarray, " n+1"]:
        return np.concatenate([[0], self.shares.cumsum()])

    def sample(
        self, groups: Int[np.ndarray, " count"], size: int, rng: np.random.Generator
    ) -> tuple[Int[np.ndarray, "count size"], Float[np.ndarray, "count size"]]:
        """Rows and weights of one size for each group, whose measure they give in expectation.

        A group that fits is whole, and padded with weight zero. A larger one gets a draw from each
        of `size` equal slices of its mass, which varies less than independent draws do.
        """
        first, end, slots = (
            self.starts[groups, None],
            self.starts[groups + 1, None],
            np.arange(size),
        )
        rows = np.minimum(first + slots, end - 1)
        weights = self.shares[rows] * (first + slots < end)
        if (large := self.sizes[groups] > size).any():
            first, end, mass = first[large], end[large], self._mass_before
            levels = (slots + rng.random((large.sum(), size))) / size
            found = np.searchsorted(mass, mass[first] + levels * (mass[end] - mass[first]), "right")
            rows[large], weights[large] = np.clip(found - 1, first, end - 1), 1 / size
        return rows, weights

    def span(self, group: Any) -> slice:
        """A group's rows."""
        return slice(self.starts[group], self.starts[group + 1])

    def rows(self, groups: Int[np.ndarray, " count"]) -> Int[np.ndarray, " rows"]:
        """The rows of some groups, one group after another."""
        sizes = self.sizes[groups]
        return np.arange(sizes.sum()) + np.repeat(
            self.starts[groups] - sizes.cumsum() + sizes, sizes
        )

    def take(self, groups: Int[np.ndarray, " count"]) -> "Groups":
        """Some of the groups."""
        rows, starts = self.rows(groups), np.concatenate([[0], self.sizes[groups].cumsum()])
        names = [self.names[i] for i in groups]
        atoms = self.points[rows], self.shares[rows], self.order[rows]
        return Groups(self.columns, names, starts, *atoms)

    def mean(self, values: Float[np.ndarray, "n k"]) -> Float[np.ndarray, "groups k"]:
        """The weighted mean of some values in each group."""
        return np.add.reduceat(self.shares[:, None] * values, self.starts[:-1])

    def __getitem__(self, key: Key) -> Measure:
        if key not in self.numbers:
            raise KeyError(f"No group {key!r}. Keys are tuples of text, such as {self.names[0]}.")
        rows = self.span(self.numbers[key])
        return Measure(self.points[rows], self.shares[rows])

    def __eq__(self, other: object) -> bool:
        return self is other  # as for a Measure

    def __contains__(self, key: object) -> bool:
        return key in self.numbers

    def __iter__(self) -> Iterator[Key]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        group, points = (", ".join(names) for names in self.columns[:2])
        return (
            f"<{len(self):,} measures on ({points}) by ({group}), from {len(self.points):,} rows>"
        )
