"""The finished table: its rows as numbers, sorted into a measure for each group."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, NamedTuple, final, overload

import numpy as np
import polars as pl
from jaxtyping import Int

from mtt._util import dense
from mtt.measure import Indices, Measure, Ragged
from mtt.tables._column_names import Names, as_tuple, check_distinct, in_brief, make_unique
from mtt.tables._keys import Key, canonical_keys
from mtt.tables._numbers import Column, parse_numbers
from mtt.tables._raw_table import RawTable
from mtt.tables._selection import expanded

_SLICE_ROWS = 2**19


class Columns(NamedTuple):
    """The names of the columns that hold the keys, the coordinates and the weights.

    If the points end in features, `space` counts the columns before those. If they were asked for
    as a matrix of an AnnData, `matrix` is "X", "layers/NAME" or "obsm/NAME".
    """

    group: tuple[str, ...]
    points: tuple[str, ...]
    weight: str | None
    space: int | None = None
    matrix: str | None = None

    @classmethod
    def of(
        cls, group: Names, points: Names, weight: str | None, features: Names | None = None
    ) -> "Columns":
        """Check a user's arguments, each of which may be one name or several."""
        weights = as_tuple(weight, "weight")
        columns = cls(
            as_tuple(group, "group"), as_tuple(points, "points"), next(iter(weights), None)
        )
        if not columns.points or len(weights) > 1:
            raise ValueError("A table needs at least one column of points, and at most one weight.")
        features = as_tuple(features, "features")
        check_distinct(
            group=columns.group, points=columns.points, features=features, weight=weights
        )
        if not features:
            return columns
        return columns._replace(points=(*columns.points, *features), space=len(columns.points))

    def found_in(self, table: RawTable) -> "Columns":
        """Put the table's own columns in the place of each pattern, and of a matrix's name."""
        if not table.expansions:
            return self
        places = expanded(self.points[: self.space], table.expansions)
        features = expanded(self.features, table.expansions)
        found = Columns.of(self.group, places, self.weight, features)
        return found._replace(matrix=table.annotations and table.annotations.matrix)

    def unparsed(self, table: RawTable) -> tuple[str, ...]:
        """Return the points that `parse_numbers` must read: all, unless they came as a matrix."""
        for name in table.expansions:
            if name in self.points:  # a trained run's column, which is not to be read as a pattern
                raise ValueError(f"{table.name} has no column {name!r}.")
        return self.points if table.points is None else ()

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the features."""
        return () if self.space is None else self.points[self.space :]

    def check_arcsinh(self, cofactor: float | None) -> None:
        """Refuse a cofactor for points with features, as it may be meant for either part."""
        if cofactor is not None and self.features:
            raise ValueError(
                "With features, arcsinh might be meant for the places or for the features. "
                "Transform those columns in the table, and leave arcsinh out."
            )

    @property
    def weights(self) -> tuple[str, ...]:
        """The name of the weights as a tuple, which is empty if there are none."""
        return () if self.weight is None else (self.weight,)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all the columns."""
        return *self.group, *self.points, *self.weights


@final
@dataclass(frozen=True, repr=False, eq=False)
class Groups(Ragged, Mapping[Key, Measure]):
    """A read-only mapping from a group's key to its measure, as `read_table` returns it.

    The atoms of all groups are stored in float64, one group after another. Very many columns of
    an AnnData keep their type instead, and stay sparse. A `Measure` is made only when it is looked
    up.

    Attributes:
        columns: The names of the columns that the measures came from.
        names: Each group's key, in its canonical spelling.
        order: For each atom, the index of its row in the table.
        spellings: Each group's key, as the table spells it.
    """

    columns: Columns
    names: list[Key]
    order: Int[np.ndarray, " n"]
    spellings: list[Key]

    @classmethod
    def from_table(
        cls, table: RawTable, columns: Columns, values: dict[str, Column] | None = None
    ) -> "Groups":
        """Sort a table's rows into groups, which keep the order of their first rows.

        Args:
            table: A table that has the columns.
            columns: The roles of the columns, as they are found in that table.
            values: The result of `parse_numbers` for the points and the weight, if it is known.
        """
        values = values or parse_numbers(table, columns.unparsed(table), columns.weights)
        keys, spellings, sizes, order = _group_rows(table, columns.group)
        starts = np.concatenate([[0], sizes.cumsum()])
        if table.points is None:
            points = np.stack([values[name] for name in columns.points], 1).take(order, 0)
        else:
            points = table.points[order]

        if columns.weight is None:
            shares = np.ones(len(order))
        else:
            _check_not_negative(table, columns.weight, values[columns.weight])
            shares = values[columns.weight].take(order)
        largest = np.maximum.reduceat(shares, starts[:-1])
        if not largest.all():
            group = int(largest.argmin())
            cause = f"all weights of the group {keys[group]} are zero."
            row = int(order[starts[group]])
            raise table.error(row, columns.weights[0], f"{cause} Make one positive, or remove it.")
        shares /= np.repeat(largest, sizes)  # so that no sum overflows
        shares /= np.repeat(np.add.reduceat(shares, starts[:-1]), sizes)
        return cls(starts, points, shares, columns, keys, order, spellings)

    @functools.cached_property
    def numbers(self) -> dict[Key, int]:
        """The index of each group, by either spelling of its key."""
        return {key: i for keys in (self.spellings, self.names) for i, key in enumerate(keys)}

    def take(self, groups: Indices) -> "Groups":
        """Select groups by their indices."""
        rows = self.rows(groups)
        return replace(
            self,
            starts=np.concatenate([[0], self.sizes[groups].cumsum()]),
            points=self.points[rows],
            shares=self.shares[rows],
            names=[self.names[i] for i in groups],
            order=self.order[rows],
            spellings=[self.spellings[i] for i in groups],
        )

    def arcsinh(self, cofactor: float | None) -> "Groups":
        """Map each coordinate x to arcsinh(x / cofactor). With `None`, nothing changes."""
        if cofactor is None:
            return self
        return replace(self, points=np.arcsinh(self.points / cofactor))

    def undo_arcsinh(self, cofactor: float | None) -> "Groups":
        """Map each coordinate x to cofactor · sinh(x). With `None`, nothing changes."""
        if cofactor is None:
            return self
        return replace(self, points=cofactor * np.sinh(self.points))

    def key_columns(self, groups: Indices) -> dict[str, pl.Series]:
        """Return the group columns, with a row for each of these indices of groups."""
        parts = zip(*self.spellings, strict=True)
        return {
            name: pl.Series(values=part, dtype=pl.String).gather(groups)
            for name, part in zip(self.columns.group, parts, strict=True)
        }

    def to_frame(self) -> pl.DataFrame:
        """Return a long table, with a row for each atom and weights that sum to 1 in each group."""
        taken = set(map(str.casefold, self.columns.names))
        weight = self.columns.weight or make_unique("weight", taken)
        points = dict(zip(self.columns.points, dense(self.points).T, strict=True))
        return pl.DataFrame({**self.key_columns(self.owners), **points, weight: self.shares})

    @property
    def shape(self) -> tuple[int]:
        """The number of groups. With this, scikit-learn selects groups by an array of positions."""
        return (len(self),)

    @overload
    def __getitem__(self, key: Key) -> Measure: ...
    @overload
    def __getitem__(self, key: Indices | tuple[Indices, EllipsisType]) -> "Groups": ...
    def __getitem__(self, key: Any) -> "Measure | Groups":
        positions = key[0] if isinstance(key, tuple) and key and key[-1] is ... else key
        if isinstance(positions, np.ndarray) and positions.ndim == 1:
            return self.take(np.arange(len(self))[positions])
        if key not in self.numbers:
            raise KeyError(f"No group {key!r}. Keys are tuples of text, such as {self.names[0]}.")
        rows = self.span(self.numbers[key])
        return Measure(dense(self.points[rows]), self.shares[rows])

    def __eq__(self, other: object) -> bool:
        return self is other  # as for a Measure

    def __contains__(self, key: object) -> bool:
        return key in self.numbers

    def __iter__(self) -> Iterator[Key]:
        return iter(self.names)

    def __repr__(self) -> str:
        group = ", ".join(self.columns.group)
        points = in_brief(self.columns.points)
        return f"<{len(self):,} measures on ({points}) by ({group}), from {len(self.order):,} rows>"


def _group_rows(
    table: RawTable, names: Sequence[str]
) -> tuple[list[Key], list[Key], Indices, Indices]:
    """Return each group's key in both spellings, its size, and the rows sorted by group."""
    if not names:
        return [()], [()], np.array([table.height]), np.arange(table.height)
    frame = pl.DataFrame({str(i): table.text(name) for i, name in enumerate(names)})
    # Slices fit the cache, so grouping them first takes less time and memory than one group_by.
    slices = frame.with_row_index().iter_slices(_SLICE_ROWS)
    pieces = pl.concat(map(_indices_by_key, slices))
    groups = _indices_by_key(pieces.drop("index").with_row_index())
    rows = pieces["index"].gather(groups["index"].reshape((-1,)))
    ends = groups["index"].list.len().to_numpy().astype(int).cumsum()
    sizes = np.add.reduceat(rows.list.len().to_numpy(), np.r_[0, ends[:-1]], dtype=int)
    order = rows.reshape((-1,)).to_numpy().astype(int)
    distinct = groups.drop("index")
    return canonical_keys(distinct, names, table.name), distinct.rows(), sizes, order


def _indices_by_key(frame: pl.DataFrame) -> pl.DataFrame:
    """Collect the column "index" into a list for each distinct key, in the order of first rows."""
    return frame.group_by(pl.exclude("index"), maintain_order=True).agg("index")


def _check_not_negative(table: RawTable, name: str, weights: Column) -> None:
    """Raise a `ValueError` that names the first negative weight."""
    if weights.min() < 0:
        index = int((weights < 0).argmax())
        cause = f"the weight {weights[index]:g} is negative. To leave a row out, give it weight 0."
        raise table.error(index, name, cause)
