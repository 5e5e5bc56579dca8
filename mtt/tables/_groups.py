"""A table's measures, by their group keys."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, final

import numpy as np
from jaxtyping import Int

from mtt.measure import Indices, Measure, Ragged
from mtt.tables._names import Names, check_distinct, free_name, names_of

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
        columns = cls(
            names_of(group, "group"), names_of(points, "points"), next(iter(weights), None)
        )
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
        name = free_name("weight", set(map(str.casefold, self.names)))
        return self._replace(weight=self.weight or name)


@final
@dataclass(frozen=True, repr=False, eq=False)
class Groups(Ragged, Mapping[Key, Measure]):
    """A mapping from group key to measure. It holds float64, and makes each measure on demand."""

    columns: Columns
    names: list[Key]
    order: Int[np.ndarray, " n"]  # each row's index in the table
    spellings: list[Key]  # the keys as the table has them

    @functools.cached_property
    def numbers(self) -> dict[Key, int]:
        """Each key's place, in either spelling."""
        return {key: i for keys in (self.spellings, self.names) for i, key in enumerate(keys)}

    def take(self, groups: Indices) -> "Groups":
        """Some of the groups."""
        rows = self.rows(groups)
        starts = np.concatenate([[0], self.sizes[groups].cumsum()])
        return replace(
            self,
            starts=starts,
            points=self.points[rows],
            shares=self.shares[rows],
            names=[self.names[i] for i in groups],
            order=self.order[rows],
            spellings=[self.spellings[i] for i in groups],
        )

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

    def __repr__(self) -> str:
        group = ", ".join(self.columns.group)
        points = ", ".join(self.columns.points)
        return (
            f"<{len(self):,} measures on ({points}) by ({group}), from {len(self.points):,} rows>"
        )
