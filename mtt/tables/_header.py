"""Finds a table's header, below any titles, by the names of the wanted columns."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mtt._util import warn
from mtt.tables._dialect import ALIGNED, DELIMITED, Dialect, Row, as_name
from mtt.tables._names import NUMBER, folded

SEARCHED = 200  # rows
_COMMENT = "^(#|//)"  # which NumPy and laser scanners put before a header


class Score(NamedTuple):
    """How much a row looks like the header. The earlier fields count first."""

    names: int
    has_several_cells: bool
    earliness: int  # counts only with no name to go by
    cells: int


NO_HEADER = Score(-1, False, 0, 0)


class Header(NamedTuple):
    """The row that names the columns."""

    score: Score
    cells: Row
    above: list[Row]
    units: int = 0  # how many rows below it give units, and no data

    @property
    def names(self) -> Row:
        """Without the empty cells at the end."""
        return trimmed(self.cells)

    @property
    def number(self) -> int:
        """Its row, as a spreadsheet counts."""
        return len(self.above) + 1

    @property
    def last(self) -> int:
        """The last row before the data."""
        return self.number + self.units

    def warn_of_rows_left_out(self, table: str) -> None:
        """Titles are passed over, but what could be data is not dropped in silence."""
        if self.units:
            rows = f"row {self.last} has"
            if self.units > 1:
                rows = f"rows {self.number + 1} to {self.last} have"
            warn(
                f"{table}: {rows} no number, as names or units below the header have none. The "
                f"data are read from row {self.last + 1} on."
            )
        width = len(self.names)
        for number, row in enumerate(self.above, 1):
            numeric = any(re.fullmatch(NUMBER, cell.strip().replace(",", ".")) for cell in row)
            if numeric and len(trimmed(row)) == width:
                warn(
                    f"{table}, row {number} looks like data, but lies above the header in row "
                    f"{self.number}. All rows above the header are left out."
                )
                return


def trimmed(row: Row) -> Row:
    """Without the empty cells at its end."""
    end = max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)
    return row[:end]


def best_header(rows: Iterable[Row], wanted: Sequence[str]) -> Header:
    """The first row that has the most of the wanted names, and of cells."""
    names = set(map(folded, wanted))
    best = Header(NO_HEADER, [], [])
    above: list[Row] = []
    for row in itertools.islice(rows, SEARCHED):
        score = _score(row, names, len(above))
        if score > best.score:
            best = Header(score, row, above.copy())
        if score.names == len(names):
            break
        above.append(row)
    return best


def _score(row: Row, names: set[str], index: int) -> Score:
    cells = [folded(cell) for cell in row if cell.strip()]
    found = len(names.intersection(cells))
    return Score(found, len(cells) > 1, 0 if found else -index, len(cells))


def readings(text: str, wanted: Sequence[str]) -> list[tuple[Dialect, Header]]:
    """The dialect that shows the most of the wanted names, or both aligned ones if they tie."""

    def rows(dialect: Dialect) -> Iterable[Row]:
        return (list(map(as_name, row)) for row, _ in dialect.rows(text))

    delimited = [(dialect, best_header(rows(dialect), wanted)) for dialect in DELIMITED]
    best = max(delimited, key=lambda reading: reading[1].score)
    score = best[1].score
    if score.names == len(set(map(folded, wanted))):
        return [best]
    aligned = [(dialect, _aligned_header(rows(dialect), wanted)) for dialect in ALIGNED]
    most = max(header.score[:2] for _, header in aligned)
    if most <= score[:2]:
        return [best]
    return [(dialect, header) for dialect, header in aligned if header.score[:2] == most]


def _aligned_header(rows: Iterable[Row], wanted: Sequence[str]) -> Header:
    """Spaces part a title's words too, and those may be names. A header has data below it."""
    names = set(map(folded, wanted))
    first = list(itertools.islice(rows, SEARCHED + 1))
    filled = [index for index, row in enumerate(first) if any(row)]
    best = Header(NO_HEADER, [], [])
    for place, index in enumerate(filled):
        row = _without_comment_mark(first[index], names)
        score = _score(row, names, index)
        below = [first[i] for i in filled[place + 1 : place + 4]]
        is_title = any(_score(other, names, 0).names >= max(score.names, 1) for other in below)
        fits = any(len(other) - len(row) in (0, 1) for other in below)
        if fits and not is_title and score[:3] > best.score[:3]:
            best = Header(score, row, first[:index])
    return best


def _without_comment_mark(row: Row, names: set[str]) -> Row:
    if folded(row[0]) in names:
        return row
    first = re.sub(_COMMENT, "", row[0]).strip()
    if first == row[0]:
        return row
    return [first, *row[1:]] if first else row[1:]
