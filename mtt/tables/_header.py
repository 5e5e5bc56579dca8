"""Finds the header of a text file or a sheet, between any titles and any rows of units."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mtt._util import warn
from mtt.tables._column_names import normalize
from mtt.tables._csv_lines import Row
from mtt.tables._numbers import NUMBER

SEARCHED_ROWS = 200
MAX_UNIT_ROWS = 8

_COMMENT = "^(#|//)"  # which NumPy and laser scanners put before a header
_STARTS_AS_NUMBER = re.compile(r"(?!1/[^\W\d])[<>≤≥~+\-−$€£ ]*[.,]?\d")  # 5, <0.1 or 5%, not 1/s
_ANY_NUMBER = re.compile(r"[+\-−]?[\d.,' ]*\d\.?(e[+-]?\d+)?")  # with either decimal mark
_MISSING = re.compile(r"(?i)|[-–—?.]+|#.*|[+-]?(inf|infinity|nan)|<?n[./]?[ad]\.?>?|null|none")
_NO_VALUE = re.compile(r"|-|[(\[].*[)\]]|units?:?")


class Score(NamedTuple):
    """How much a row looks like the header. Scores compare field by field."""

    names: int  # how many of the required names the row has
    has_several_cells: bool
    earliness: int  # counts only for a row with none of the names
    cells: int


class Header(NamedTuple):
    """The row that names the columns."""

    score: Score
    cells: Row
    above: list[Row]
    unit_rows: int = 0  # how many rows below it give units, and no data

    @property
    def names(self) -> Row:
        """The cells, without the empty ones at the end."""
        return trim(self.cells)

    @property
    def row_number(self) -> int:
        """The number of the header's row, counted from 1."""
        return len(self.above) + 1

    @property
    def data_start(self) -> int:
        """The number of rows before the data."""
        return self.row_number + self.unit_rows

    def with_unit_rows(self, below: Iterable[Row]) -> "Header":
        """Extend the header over the rows in which instruments give long names and units.

        Such rows hold no number, and have words above the first numbers. So does a row of data
        with a typing error. The last of them must therefore also have no key in a column of text.
        """
        rows = [list(map(normalize, row)) for row in itertools.islice(below, MAX_UNIT_ROWS)]
        numeric = (i for i, row in enumerate(rows) if any(map(_STARTS_AS_NUMBER.match, row)))
        first = next(numeric, 0)
        names = list(map(normalize, self.names))
        for count in range(first, 0, -1):
            if _gives_units(rows[count - 1], names, rows[first]):
                return self._replace(unit_rows=count)
        return self

    def warn_of_skipped_rows(self, table: str) -> None:
        """Warn of the rows of units, and of a row above the header that could be data."""
        if self.unit_rows:
            rows = f"row {self.data_start} has"
            if self.unit_rows > 1:
                rows = f"rows {self.row_number + 1} to {self.data_start} have"
            warn(
                f"{table}: {rows} no number, as names or units below the header have none. The "
                f"data are read from row {self.data_start + 1} on."
            )
        width = len(self.names)
        for number, row in enumerate(self.above, 1):
            numeric = any(re.fullmatch(NUMBER, cell.strip().replace(",", ".")) for cell in row)
            if numeric and len(trim(row)) == width:
                warn(
                    f"{table}, row {number} looks like data, but lies above the header in row "
                    f"{self.row_number}. All rows above the header are left out."
                )
                return


_NO_HEADER = Header(Score(-1, False, 0, 0), [], [])


def trim(row: Row) -> Row:
    """Drop the empty cells at the end of a row."""
    end = max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)
    return row[:end]


def find_header(rows: Iterable[Row], required: Sequence[str]) -> Header:
    """Return the first row that has all the required names, or else the one that scores best."""
    names = set(map(normalize, required))
    best = _NO_HEADER
    above: list[Row] = []
    for row in itertools.islice(rows, SEARCHED_ROWS):
        score = _score(row, names, len(above))
        if score > best.score:
            best = Header(score, row, above.copy())
        if score.names == len(names):
            break
        above.append(row)
    return best


def find_aligned_header(rows: Iterable[Row], required: Sequence[str]) -> Header:
    """Find the header of columns that are aligned by spaces.

    Spaces also split a title into words, which may be the required names. So the header must be
    followed by a row of its own width, and by no row that has as many of the names.
    """
    names = set(map(normalize, required))
    first = list(itertools.islice(rows, SEARCHED_ROWS + 1))
    filled = [index for index, row in enumerate(first) if any(row)]
    best = _NO_HEADER
    for place, index in enumerate(filled):
        row = _without_comment_mark(first[index], names)
        score = _score(row, names, index)
        below = [first[i] for i in filled[place + 1 : place + 4]]
        is_title = any(_score(other, names, 0).names >= max(score.names, 1) for other in below)
        fits = any(len(other) - len(row) in (0, 1) for other in below)  # 1 for a row name
        if fits and not is_title and score[:3] > best.score[:3]:
            best = Header(score, row, first[:index])
    return best


def _score(row: Row, names: set[str], index: int) -> Score:
    """Score the row at `index` as a header."""
    cells = [normalize(cell) for cell in row if cell.strip()]
    found = len(names.intersection(cells))
    return Score(found, len(cells) > 1, 0 if found else -index, len(cells))


def _without_comment_mark(row: Row, names: set[str]) -> Row:
    """Drop a leading # or //, unless it belongs to a required name."""
    if normalize(row[0]) in names:
        return row
    first = re.sub(_COMMENT, "", row[0]).strip()
    if first == row[0]:
        return row
    return [first, *row[1:]] if first else row[1:]


def _gives_units(row: Row, names: Row, data: Row) -> bool:
    """Return whether a row has a word above some number of `data`, and no value above its text."""
    has_unit = False
    for cell, name, value in itertools.zip_longest(row, names, data, fillvalue=""):
        if _ANY_NUMBER.fullmatch(value):
            has_unit |= not _MISSING.fullmatch(cell)
        elif value and cell != name and not _NO_VALUE.fullmatch(cell):
            return False
    return has_unit
