"""Reads delimited text, as people, spreadsheets and R save it."""

import functools
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import charset_normalizer
import numpy as np
import polars as pl
from jaxtyping import Bool, Int

from mtt._util import warn
from mtt.tables._column_names import normalize
from mtt.tables._csv_lines import ALIGNED, DELIMITERS, STRAY_QUOTE, Lines, unmask
from mtt.tables._header import (
    MAX_UNIT_ROWS,
    SEARCHED_ROWS,
    Header,
    Score,
    find_aligned_header,
    find_header,
    trim,
)
from mtt.tables._numbers import decimal_marks_in
from mtt.tables._raw_table import RawTable, check_size
from mtt.tables._selection import Selection
from mtt.tables._totals import TOTAL, warn_of_total_rows

_FIRST_LINES = re.compile(rf"(?:[^\r\n]*+(?:\r\n?|\n|\Z)){{0,{SEARCHED_ROWS + 1}}}")


@dataclass(frozen=True)
class _Body:
    """The rows below the header that are not empty, for one choice of delimiter."""

    delimiter: str
    header: Header
    has_quoted_header: bool
    lines: Lines
    row_numbers: Int[np.ndarray, " n"]

    @functools.cached_property
    def widths(self) -> Int[np.ndarray, " n"]:
        """The number of cells in each row."""
        return self.lines.widths()

    @functools.cached_property
    def misfits(self) -> Bool[np.ndarray, " n"]:
        """Which rows have too few cells, or a filled cell past the header's last name."""
        width = len(self.header.names)
        misfits = self.widths < width
        wider = np.flatnonzero(self.widths > width)
        misfits[wider] = self.lines[wider].without_trailing_cells().widths() > width
        return misfits

    @functools.cached_property
    def may_have_row_names(self) -> bool:
        """Whether each row begins with a distinct extra cell, as R's `write.table` writes it."""
        width = len(self.header.names)
        one_wider = len(self.header.cells) == width and (self.widths == width + 1).all()
        return bool(one_wider and self.misfits.any() and self.lines.parse([0])[0].is_unique().all())


def decode(data: bytes, table: str) -> str:
    """Decode a file as Unicode if it is valid as such, and otherwise as cp1252."""
    # A guess from the letters suits prose, but takes some valid tables in UTF-8 for cp1252 or
    # UTF-16. So the library gets one Unicode encoding to try, and a sample too small to judge.
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
    match = charset_normalizer.from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=encodings,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise ValueError(
            f"{table} is not text in one of the encodings UTF-8, UTF-16, UTF-32 and cp1252. "
            "Save it as UTF-8."
        )
    return str(match)


def read_csv(text: str, selection: Selection, name: str) -> RawTable:
    """Read the selected columns of delimited text as strings."""
    body = _find_body(text, selection, name)
    header = body.header.names
    if _has_row_names(body, name):
        header = ["", *header]
    elif body.misfits.any():
        raise _misfit_error(body, name)
    else:
        _warn_of_trailing_delimiter(body, name)
    body.header.warn_of_skipped_rows(name)

    positions = selection.locate(header, name)
    columns = body.lines.parse(positions.all)
    if body.lines.is_masked():
        _warn_of_swallowed_rows(body, name)
        for column in columns[: len(positions.named)]:
            _check_quotes(column, body, name)
        columns = map(unmask, columns)
    table = replace(
        positions.table(name, columns),
        row_numbers=body.row_numbers,
        delimiter=body.delimiter,
        decimal_marks=_decimal_marks(body),
    )

    # The unused columns are parsed only in the rows that might be totals.
    unused = sorted(set(range(len(header))) - set(positions.named.values()))
    suspects = np.flatnonzero(body.lines.matches(TOTAL)) if unused else np.arange(0)
    if len(suspects):
        for position, column in zip(unused, body.lines[suspects].parse(unused), strict=True):
            warn_of_total_rows(table, header[position], column, suspects)
    return table


def _find_body(text: str, selection: Selection, name: str) -> _Body:
    """Split the text by the first likely delimiter with which the rows fit the header."""
    misfitting = []
    for delimiter in _sniff_delimiters(text, selection.literal):
        body = _split(text, delimiter, selection, name)
        if body.may_have_row_names or not body.misfits.any():
            for other in misfitting:
                _warn_of_split_words(other, name)
            return body
        misfitting.append(body)
    return min(misfitting, key=lambda body: body.misfits.sum())


def _sniff_delimiters(text: str, required: Sequence[str]) -> list[str]:
    """Return the delimiter with which the first lines show the most required names.

    In aligned columns a single space may or may not separate cells. If both readings show as many
    names, both are returned.
    """
    head = next(_FIRST_LINES.finditer(text))[0]

    def scores(delimiters: Iterable[str]) -> dict[str, Score]:
        return {x: _header(Lines.of(head, x), x, required).score for x in delimiters}

    delimited = scores(x for x in DELIMITERS if x == "," or x in head)
    best = max(delimited, key=delimited.__getitem__)
    if delimited[best].names == len(set(map(normalize, required))):
        return [best]
    aligned = scores(ALIGNED)
    most = max(score[:2] for score in aligned.values())
    if most <= delimited[best][:2]:
        return [best]
    return [delimiter for delimiter, score in aligned.items() if score[:2] == most]


def _header(lines: Lines, delimiter: str, required: Sequence[str]) -> Header:
    """Find the header among the first lines."""
    find = find_aligned_header if delimiter in ALIGNED else find_header
    return find(lines[: SEARCHED_ROWS + 1].rows(), required)


def _split(text: str, delimiter: str, selection: Selection, name: str) -> _Body:
    """Split the text into lines, and keep those that hold data."""
    lines = Lines.of(text, delimiter)
    header = _header(lines, delimiter, selection.literal)
    if not header.names:
        raise ValueError(f"{name} is empty.")
    selection.locate(header.names, name)  # a missing column is the first thing to report
    below = header.row_number
    header = header.with_unit_rows(lines[below : below + MAX_UNIT_ROWS].rows())
    check_size(name, len(lines) - header.data_start)
    rows = lines[header.data_start :]
    is_filled = ~rows.is_empty()
    if not is_filled.any():
        raise ValueError(f"{name} has a header, but no rows.")
    has_quoted_header = lines[below - 1 : below].matches('^".*"$').item()
    row_numbers = header.data_start + np.flatnonzero(is_filled) + 1
    return _Body(delimiter, header, has_quoted_header, rows.where(is_filled), row_numbers)


def _has_row_names(body: _Body, name: str) -> bool:
    """Decide whether each row's first cell is its name, and warn unless that is certain."""
    if not body.may_have_row_names:
        return False
    if body.has_quoted_header and body.lines.matches('^"').all():  # as R writes by default
        return True
    if body.delimiter == ",":  # where a decimal comma is the likelier cause
        return False
    (first,) = body.lines.parse([0])
    counts = first.str.strip_chars().cast(pl.Int64, strict=False)
    if counts[0] not in (0, 1) or not (counts.diff()[1:] == 1).all(ignore_nulls=False):
        warn(
            f"{name}: each row has one more cell than the header. The first, such as "
            f"{first[0]!r:.60}, is read as a row name, as R writes them. But it could be that the "
            "last column lacks its name, or that a cell holds the delimiter. To settle it, give "
            "every column a name."
        )
    return True


def _misfit_error(body: _Body, name: str) -> ValueError:
    """Return the error for the first row that has too many cells, or too few."""
    index = int(body.misfits.argmax())
    (row,) = body.lines[index : index + 1].rows()
    width = len(body.header.names)
    count = len(row)
    remedy = "Complete it, or remove it."
    if count > width:
        count = len(trim(row))
        remedy = "Quote any cell that holds the delimiter, or a decimal comma."
    if body.may_have_row_names:
        remedy += " Or, if each row begins with a row name, give that column a name."
    if re.search(f"(^|[{body.lines.separator}]) *{STRAY_QUOTE}", body.lines.text[index]):
        remedy = "A quote is out of place or never closed."
    cells = "cell" if count == 1 else "cells"
    return ValueError(
        f"{name}, row {body.row_numbers[index]} has {count} {cells}, but the header has {width}. "
        f"It begins with {row[0]!r:.60}. {remedy}"
    )


def _check_quotes(column: pl.Series, body: _Body, name: str) -> None:
    """Raise a `ValueError` if a cell of the column begins with a stray quote."""
    strays = column.str.contains(f"^ *{STRAY_QUOTE}").arg_true()
    if len(strays):
        raise ValueError(
            f"{name}, row {body.row_numbers[strays[0]]}: a quote is out of place or never "
            f"closed, in {unmask(column)[strays[0]]!r:.60}."
        )


def _warn_of_trailing_delimiter(body: _Body, name: str) -> None:
    """Warn of an empty cell past the header's end, which could show that the cells have shifted."""
    wider = body.widths > len(body.header.cells)
    if wider.any():
        index = int(wider.argmax())
        warn(
            f"{name}, row {body.row_numbers[index]} has {body.widths[index]} cells, but the header "
            f"has {len(body.header.cells)}, and the last is empty. This is read as a trailing "
            "delimiter. But it could be that the last column is empty and the cells have shifted: "
            "by row names, as R writes them, or by a delimiter or decimal comma in a cell. To "
            "settle it, give the header as many cells as the rows."
        )


def _warn_of_split_words(two_spaces: _Body, name: str) -> None:
    """Warn of words that are read as several cells, but could be one cell beside an empty one."""
    rows = two_spaces.lines.without_quoted_cells().rows()
    for number, row in zip(two_spaces.row_numbers, rows, strict=True):
        for cell in row:
            if " " in cell and not cell.startswith('"') and re.search(r"[^\W\d_]{2}", cell):
                warn(
                    f"{name}, row {number}: {cell!r:.60} is read as several cells, which makes the "
                    "rows fit the header. But it could be one cell, beside another that is empty. "
                    "To settle it, put two spaces between the columns."
                )
                return


def _warn_of_swallowed_rows(body: _Body, name: str) -> None:
    """Warn if two stray quotes may have made the rows between them part of one cell."""
    gaps = len(body.header.names) - 1
    spanning = np.flatnonzero(body.lines.has_line_break())
    for number, row in zip(body.row_numbers[spanning], body.lines[spanning].rows(), strict=True):
        for cell in row:
            if re.search("[\r\n]", cell) and cell.count(body.delimiter) >= gaps:
                warn(
                    f"{name}, row {number}: a quoted cell holds lines that look like rows, and "
                    f"they are not read as rows. Is a quote astray? It begins with {cell!r:.60}."
                )
                return


def _decimal_marks(body: _Body) -> str:
    """Return the decimal marks that the first rows use. Beside commas they are no evidence."""
    if body.delimiter == ",":
        return ""
    return decimal_marks_in(cell for row in body.lines[:SEARCHED_ROWS].rows() for cell in row)
