"""A model's figures beside those of the baselines."""

from dataclasses import dataclass, field
from typing import final

from mtt._util import markup
from mtt.runs._verdict import MODEL, Verdict

_FLOOR = "two true samples"


@final
@dataclass(frozen=True, repr=False)
class Comparison:
    """The figures of a run on some groups, in the table's units. It prints as a table.

    Attributes:
        figures: For "transformer" and for each baseline, its figures by name. A mean gives all
            groups the same weight. It is empty if nothing was held out.
        groups: The number of groups.
        notes: The verdict in words, and what to know when reading the figures.
        verdict: "win" if a paired interval puts the model ahead of every baseline, "loss" if one
            puts it behind, and otherwise "no clear difference". It is `None` without figures, and
            in the results of a run of format 1.
        floor: For measures that are samples, the figures of one half of each against the other.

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

    def __repr__(self) -> str:
        if not self.figures:
            return "\n".join(self.notes)
        rows = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [
            name.ljust(first) + "".join(x.rjust(w + 3) for x, w in zip(cells, widths, strict=True))
            for name, *cells in rows
        ]
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str:
        notes = markup.elements("p", self.notes)
        if not self.figures:
            return notes
        header, *rows = self._cells()
        return markup.table(header, rows) + notes

    def _cells(self) -> list[list[str]]:
        title = "On 1 group" if self.groups == 1 else f"On {self.groups:,} groups"
        shown = self.figures | ({_FLOOR: self.floor} if self.floor else {})
        rows = [[name, *(f"{x:.4g}" for x in row.values())] for name, row in shown.items()]
        return [[title, *self.figures[MODEL]], *rows]
