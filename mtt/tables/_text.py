"""Delimited text, as people, spreadsheets and R save it."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Bool, Int

from mtt._util import warn
from mtt.tables._cells import Cells, check_size, chosen
from mtt.tables._dialect import Dialect, as_name, unquoted
from mtt.tables._header import SEARCHED, Header, readings, trimmed
from mtt.tables._names import Others, locate
from mtt.tables._numbers import shown_marks
from mtt.tables._totals import may_hold_totals, totals_in, warn_of_total_rows
from mtt.tables._units import with_units

_EMPTY = r'^[\s"]*$'


class _Body(NamedTuple):
    """The rows below a header that are not empty."""

    dialect: Dialect
    header: Header
    has_quoted_header: bool
    start: int  # where they begin in the text
    numbers: Int[np.ndarray, " n"]  # as a spreadsheet counts
    widths: Int[np.ndarray, " n"]
    overflows: Bool[np.ndarray, " n"]  # whether a cell past the header's last name is filled
    columns: dict[int, pl.Series]  # some of them, by position, still quoted
    swallowed: list[tuple[int, str]]  # the quoted cells that hold lines like rows
    totals: dict[int, list[Int[np.ndarray, " k"]]]  # by position, the rows that it calls totals

    @property
    def misfits(self) -> Bool[np.ndarray, " n"]:
        return self.overflows | (self.widths < len(self.header.names))

    @property
    def may_have_row_names(self) -> bool:
        """R's `write.table` gives them no cell in the header."""
        width = len(self.header.names)
        one_wider = len(self.header.cells) == width and (self.widths == width + 1).all()
        return bool(one_wider and self.overflows.any() and self.columns[0].is_unique().all())


def read_text(text: str, wanted: Sequence[str], table: str, others: Others) -> Cells:
    """The wanted columns as strings, and if asked the others."""
    body = _best_body(text, wanted, table, others)
    names = body.header.names
    if _has_row_names(body, table):
        names = ["", *names]
    elif body.misfits.any():
        raise _misfit(text, body, table)
    else:
        _warn_of_spare_cells(body, table)
    body.header.warn_of_rows_left_out(table)
    for position, rows in sorted(body.totals.items()):
        if position < len(names) and position not in locate(wanted, names, table):
            warn_of_total_rows(table, names[position], np.concatenate(rows), len(body.numbers))
    for number, cell in body.swallowed[:1]:
        warn(
            f"{table}, row {number}: a quoted cell holds lines that look like rows, and they are "
            f"not read as rows. Is a quote astray? It begins with {as_name(cell)!r:.60}."
        )

    has_quotes = '"' in text

    def read(positions: list[int]) -> Iterator[pl.Series]:
        for place, position in enumerate(positions):
            if not has_quotes:
                yield body.columns[position]
                continue
            cells, astray = unquoted(body.columns[position])
            if place < len(wanted) and astray.any():
                index = astray.arg_true()[0]
                raise ValueError(
                    f"{table}, row {body.numbers[index]}: a quote is out of place or never "
                    f"closed, in {cells[index]!r:.60}."
                )
            yield cells

    return replace(
        chosen(names, wanted, table, others, read),
        rows=body.numbers,
        delimiter=body.dialect.delimiter,
        marks=_decimal_marks(text, body),
    )


def _best_body(text: str, wanted: Sequence[str], table: str, others: Others) -> _Body:
    """Aligned names may hold single spaces, or else those part cells. The rows must tell."""
    bodies = []
    for dialect, header in readings(text, wanted):
        if not header.names:
            raise ValueError(f"{table} is empty.")
        positions = locate(wanted, header.names, table)
        needed = range(len(header.names)) if others else positions
        body = _read_body(text, dialect, header, needed, table)
        if body.may_have_row_names or not body.misfits.any():
            for wide in bodies:
                _warn_of_split_words(text, wide, table)
            return body
        bodies.append(body)
    return min(bodies, key=lambda body: body.misfits.sum())


def _warn_of_split_words(text: str, wide: _Body, table: str) -> None:
    """A cell of two words, beside an empty cell, also makes up a row's count."""
    rows = wide.dialect.rows(text, wide.start)
    for number, (row, _) in enumerate(rows, wide.header.last + 1):
        spaced = (cell for cell in row if " " in cell and not cell.startswith('"'))
        phrase = next((cell for cell in spaced if re.search(r"[^\W\d_]{2}", cell)), None)
        if phrase is not None:
            warn(
                f"{table}, row {number}: {phrase!r:.60} is read as several cells, which makes the "
                "rows fit the header. But it could be one cell, beside another that is empty. To "
                "settle it, put two spaces between the columns."
            )
            return


def _read_body(
    text: str, dialect: Dialect, header: Header, needed: Sequence[int], table: str
) -> _Body:
    as_written, start = next(itertools.islice(dialect.rows(text), len(header.above), None))
    header = with_units(header, (list(map(as_name, row)) for row, _ in dialect.rows(text, start)))
    _, start = next(itertools.islice(dialect.rows(text), header.last - 1, None))
    width = len(header.names)
    parts: dict[int, list[pl.Series]] = {}
    numbers, widths, overflows, swallowed = [], [], [], []
    totals = collections.defaultdict(list)
    seeks_totals = may_hold_totals(text, start)
    done = header.last
    for rows, has_quoted_gaps in dialect.blocks(text, start):
        check_size(table, done + len(rows) - header.last)
        filled = ~_are_empty(rows, needed[0])
        numbers.append((done + 1 + np.flatnonzero(filled)).astype(np.int32))
        done += len(rows)
        if not filled.all():
            rows = rows.filter(filled)
        widths.append(rows.list.len().to_numpy().astype(np.int32))
        overflows.append(widths[-1] > width)
        if overflows[-1].any():
            overflows[-1] = ~_are_empty(rows.list.slice(width), 0)
        if len(rows) and not parts:
            shifted = [0, *(i + 1 for i in needed)] if widths[-1][0] == width + 1 else []
            parts = {position: [] for position in [*needed, *shifted]}
        for position, part in parts.items():
            part.append(rows.list.get(position, null_on_oob=True))
        if has_quoted_gaps:
            swallowed += _swallowed(rows, numbers[-1], dialect, width)
        if seeks_totals:
            for position, indices in _totals(rows, widths[-1]):
                totals[position].append(numbers[-1][indices])
    if not parts:
        raise ValueError(f"{table} has a header, but no rows.")
    columns = {position: pl.concat(part) for position, part in parts.items()}
    return _Body(
        dialect,
        header,
        has_quoted_header=all(cell.startswith('"') for cell in as_written),
        start=start,
        numbers=np.concatenate(numbers),
        widths=np.concatenate(widths),
        overflows=np.concatenate(overflows),
        columns=columns,
        swallowed=swallowed,
        totals=totals,
    )


def _totals(
    rows: pl.Series, widths: Int[np.ndarray, " n"]
) -> Iterator[tuple[int, Int[np.ndarray, " k"]]]:
    """The positions at which some rows are called totals, with the indices of those rows."""
    if not len(rows):
        return
    found = totals_in(rows.reshape((-1,)))
    starts = widths.cumsum() - widths
    indices = starts.searchsorted(found, "right") - 1
    positions = found - starts[indices]
    for position in np.unique(positions).tolist():
        yield position, indices[positions == position]


def _are_empty(rows: pl.Series, probe: int) -> Bool[np.ndarray, " n"]:
    """One cell, at `probe`, settles it for most rows."""
    cells = rows.list.get(probe, null_on_oob=True).fill_null("")
    empty = cells.str.contains(_EMPTY).to_numpy().copy()
    if empty.any():
        empty[empty] = rows.filter(empty).list.join("").str.contains(_EMPTY).to_numpy()
    return empty


def _swallowed(
    rows: pl.Series, numbers: Int[np.ndarray, " n"], dialect: Dialect, width: int
) -> list[tuple[int, str]]:
    """Two stray quotes make valid CSV, in which the rows between them are part of one cell."""
    spanning = rows.list.join("").str.contains("[\r\n]").to_numpy()
    for number, row in zip(numbers[spanning], rows.filter(spanning).to_list(), strict=True):
        for cell in row:
            if re.search("[\r\n]", cell) and cell.count(dialect.delimiter) >= width - 1:
                return [(int(number), cell)]
    return []


def _has_row_names(body: _Body, table: str) -> bool:
    """Whether to take each row's first cell for its name. Unless that is plain, say so."""
    if not body.may_have_row_names:
        return False
    first = body.columns[0]
    if first.str.starts_with('"').all() and body.has_quoted_header:  # as R writes by default
        return True
    if body.dialect.delimiter == ",":  # where a decimal comma is the likelier cause
        return False
    counts = first.str.strip_chars().cast(pl.Int64, strict=False)
    if counts[0] not in (0, 1) or not (counts.diff()[1:] == 1).all(ignore_nulls=False):
        warn(
            f"{table}: each row has one more cell than the header. The first, such as "
            f"{first[0]!r:.60}, is read as a row name, as R writes them. But it could be that the "
            "last column lacks its name, or that a cell holds the delimiter. To settle it, give "
            "every column a name."
        )
    return True


def _warn_of_spare_cells(body: _Body, table: str) -> None:
    """An empty cell past the header's end could also show that the others have shifted."""
    spare = body.widths > len(body.header.cells)
    if spare.any():
        index = int(spare.argmax())
        warn(
            f"{table}, row {body.numbers[index]} has {body.widths[index]} cells, but the header "
            f"has {len(body.header.cells)}, and the last is empty. This is read as a trailing "
            "delimiter. But it could be that the last column is empty and the cells have shifted: "
            "by row names, as R writes them, or by a delimiter or decimal comma in a cell. To "
            "settle it, give the header as many cells as the rows."
        )


def _misfit(text: str, body: _Body, table: str) -> ValueError:
    """The error for the first row with too many cells, or too few."""
    number = int(body.numbers[body.misfits.argmax()])
    rows = body.dialect.rows(text, body.start)
    row, _ = next(itertools.islice(rows, number - body.header.last - 1, None))
    width = len(body.header.names)
    count = len(row)
    remedy = "Complete it, or remove it."
    if count > width:
        count = len(trimmed(row))
        remedy = "Quote any cell that holds the delimiter, or a decimal comma."
    if body.may_have_row_names:
        remedy += " Or, if each row begins with a row name, give that column a name."
    if unquoted(pl.Series(row))[1].any():
        remedy = "A quote is out of place or never closed."
    cells = "cell" if count == 1 else "cells"
    return ValueError(
        f"{table}, row {number} has {count} {cells}, but the header has {width}. "
        f"It begins with {as_name(row[0])!r:.60}. {remedy}"
    )


def _decimal_marks(text: str, body: _Body) -> str:
    """Those of the first rows."""
    if body.dialect.delimiter == ",":
        return ""
    rows = itertools.islice(body.dialect.rows(text, body.start), SEARCHED)
    return shown_marks(cell.strip().strip('"') for row, _ in rows for cell in row)
