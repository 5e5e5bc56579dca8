"""The figures of the transformer, of each other method, and of their blend."""

from dataclasses import dataclass, field
from typing import final

from mtt._util import markup
from mtt.sklearn._scores._verdict import BLEND, Verdict

_FLOOR = "two true samples"


@final
@dataclass(frozen=True, repr=False)
class Comparison:
    """The figures of each method on held-out groups, in the user's units. It prints as a table.

    Attributes:
        figures: For "transformer" alone, for each other method, and for the "blend" that predicts,
            its figures by name. It is empty if nothing could be held out.
        groups: The number of groups.
        notes: The verdict in words, and what to know when reading the figures.
        verdict: "win" if a paired interval puts the transformer alone ahead of every other method,
            "loss" if one puts it behind, and otherwise "no clear difference". The blend takes no
            part. It is `None` without figures, and in the results of a run of format 1.
        floor: For measures that are samples, the figures of one half of each against the other.
        shares: How much each method counts in the blend. They sum to 1.
        by_group: For measures, each predicted group's own figures, as `figures` has their means.
        intervals: For measures, the ends of a 95% interval for each of those means.

    >>> import mtt
    >>> mtt.Comparison({"transformer": {"MAE": 1}, "mean target": {"MAE": 2}}, 30, [])
    On 30 groups   MAE
    transformer      1
    mean target      2
    """

    figures: dict[str, dict[str, float]]
    groups: int
    notes: list[str]
    verdict: Verdict | None = None
    floor: dict[str, float] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    by_group: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    intervals: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def __repr__(self) -> str:
        if not self.figures:
            return "\n".join(self.notes)
        rows = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [
            name.ljust(first) + "".join(x.rjust(w + 3) for x, w in zip(cells, widths, strict=True))
            for name, *cells in rows
        ]
        return "\n".join([*map(str.rstrip, lines), *self.notes])

    def _repr_html_(self) -> str:
        notes = markup.elements("p", self.notes)
        if not self.figures:
            return notes
        header, *rows = self._cells()
        return markup.table(header, rows) + notes

    def _cells(self) -> list[list[str]]:
        title = "On 1 group" if self.groups == 1 else f"On {self.groups:,} groups"
        shown = self.figures | ({_FLOOR: self.floor} if self.floor else {})
        header = [title, *next(iter(self.figures.values()))]
        rows = [
            [name, *(f"{row[x]:.4g}" if x in row else "" for x in header[1:])]
            for name, row in shown.items()
        ]
        if BLEND not in self.figures:
            return [header, *rows]
        shares = {name: f"{share:.0%}" for name, share in self.shares.items()}
        return [[*header, "share"], *([*row, shares.get(row[0], "")] for row in rows)]
