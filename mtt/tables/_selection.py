"""Which columns to read, first by their names and then by their positions in a header."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import polars as pl

from mtt.tables._column_names import find, make_unique, normalize, unescape
from mtt.tables._raw_table import RawTable


class Positions(NamedTuple):
    """Where the selected columns are in a header."""

    named: dict[str, int]
    others: dict[str, int]

    @property
    def all(self) -> list[int]:
        """The positions of all the columns to read."""
        return [*self.named.values(), *self.others.values()]

    def table(self, name: str, columns: Iterable[pl.Series]) -> RawTable:
        """Build a table from the columns that were read, which come in the order of `all`."""
        by_position = dict(zip(self.all, columns, strict=True))
        named = {key: by_position[position] for key, position in self.named.items()}
        others = {key: by_position[position] for key, position in self.others.items()}
        return RawTable(name, named, others)


class Selection(NamedTuple):
    """The columns that a table must have, those that it may have, and whether to read the rest."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    others: bool = False

    def locate(self, header: Sequence[str], table: str) -> Positions:
        """Find the columns in the header of `table`. A required one that is absent is an error."""
        named = dict(zip(self.required, find(self.required, header, table), strict=True))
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
        return Positions(named, others)
