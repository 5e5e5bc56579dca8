"""Which columns to read, first by their names and then by their positions in a header."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import polars as pl

from mtt.tables._column_names import (
    find,
    is_pattern,
    make_unique,
    matching,
    normalize,
    unescape,
    what_there_is,
)
from mtt.tables._raw_table import Expansions, RawTable


class Positions(NamedTuple):
    """Where the selected columns are in a header."""

    named: dict[str, int]
    others: dict[str, int]
    expansions: Expansions

    @property
    def all(self) -> list[int]:
        """The positions of all the columns to read."""
        return [*self.named.values(), *self.others.values()]

    def table(self, name: str, columns: Iterable[pl.Series]) -> RawTable:
        """Build a table from the columns that were read, which come in the order of `all`."""
        by_position = dict(zip(self.all, columns, strict=True))
        named = {key: by_position[position] for key, position in self.named.items()}
        others = {key: by_position[position] for key, position in self.others.items()}
        return RawTable(name, named, others, self.expansions)


class Selection(NamedTuple):
    """The columns to read.

    Attributes:
        required: The columns that the table must have.
        optional: Those to read if it has them.
        others: Whether to read the rest too.
        points: Those of the required ones that are coordinates. They may be patterns.
        matrix: The matrix of an AnnData that holds the points, such as "layers/counts".
    """

    required: Sequence[str]
    optional: Sequence[str] = ()
    others: bool = False
    points: Sequence[str] = ()
    matrix: str | None = None

    @property
    def literal(self) -> list[str]:
        """The required names that are no patterns, by which a header can be recognised."""
        patterns = set(filter(is_pattern, self.points))
        return [name for name in self.required if name not in patterns]

    def expansions(self, header: Sequence[str], table: str) -> Expansions:
        """Return the columns that each pattern stands for. It takes none that has another role."""
        taken = set(map(normalize, [*self.literal, *self.optional]))
        present, expansions = set(map(normalize, header)), {}
        for pattern in filter(is_pattern, self.points):
            if normalize(pattern) not in present:  # or else it is a column's own name
                names = matching(pattern, [cell for cell in header if normalize(cell) not in taken])
                if not names:
                    raise ValueError(
                        f"{table} has no column that fits {pattern!r}. {what_there_is(header)}"
                    )
                expansions[pattern] = tuple(names)
                taken.update(map(normalize, names))
        return expansions

    def locate(self, header: Sequence[str], table: str) -> Positions:
        """Find the columns in the header of `table`. A required one that is absent is an error."""
        expansions = self.expansions(header, table)
        required = expanded(self.required, expansions)
        named = dict(zip(required, find(required, header, table), strict=True))
        unused = dict(enumerate(header))
        for position in named.values():
            del unused[position]

        for name in self.optional:
            if name not in named and normalize(name) in map(normalize, unused.values()):
                (index,) = find([name], [unused.get(i, "") for i in range(len(header))], table)
                named[name] = index
                del unused[index]

        others: dict[str, int] = {}
        if self.others:
            for position, cell in unused.items():
                name = unescape(cell) or f"column {position + 1}"
                others[make_unique(name, others)] = position
        return Positions(named, others, expansions)


def expanded(names: Sequence[str], expansions: Expansions) -> tuple[str, ...]:
    """Replace each name that stands for several columns by those."""
    return tuple(column for name in names for column in expansions.get(name, [name]))
