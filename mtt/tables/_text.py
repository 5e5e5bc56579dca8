"""Delimited text, as people and spreadsheets save it.

Python's own parser splits the rows, because it knows each one's number and its count of cells.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from mtt._util.warn import warn
from mtt.tables._cells import Cells, check_size
from mtt.tables._names import NUMBER, folded, locate

_DELIMITERS = ",;\t|"
_SEARCHED = 200  # rows in which to look for the header
_CHUNK = 2**13  # rows; more would stay alive long enough to slow the garbage collector
_BINARY = {
    b"PK\x03\x04": "a workbook or an archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed",
}

Row = list[str]


class _Reader(Protocol):
    """What `csv.reader` returns."""

    @property
    def line_num(self) -> int: ...
    def __iter__(self) -> Iterator[Row]: ...


def read_text(data: bytes, wanted: Sequence[str], table: str) -> Cells:
    """The wanted columns, as strings."""
    for start, kind in _BINARY.items():
        if data.startswith(start):
            raise ValueError(f"{table} is {kind}. Unpack it, or save it as CSV or Parquet.")
    encoding = json.detect_encoding(data)  # UTF-8, 16 or 32
    try:
        return _read(data, encoding, wanted, table)
    except UnicodeDecodeError as error:
        cause = error
    # A file with any real UTF-8 in it is damaged, and would be misread as cp1252.
    if encoding == "utf-8" and data.decode("utf-8", "ignore").isascii():
        try:
            return _read(data, "cp1252", wanted, table)
        except UnicodeDecodeError as error:
            cause = error
    near = cause.object[max(cause.start - 20, 0) : cause.end + 20]
    raise ValueError(
        f"{table} is not all in one of the encodings UTF-8, UTF-16 and cp1252, near {near!r}. "
        "Save it as UTF-8."
    )


def _lines(data: bytes, encoding: str) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(data), encoding, newline="")


def _rows(lines: Iterator[str], delimiter: str, strict: bool) -> _Reader:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


class _Score(NamedTuple):
    """How much a row looks like the header. The earlier fields count first."""

    names: int
    has_several_cells: bool
    earliness: int  # counts only with no name to go by
    cells: int


def _find_header(data: bytes, encoding: str, wanted: Sequence[str]) -> tuple[str, int]:
    """The delimiter and the first row that give the most of the wanted names, and of cells."""
    names = set(map(folded, wanted))
    best_score = _Score(-1, False, 0, 0)
    best = ",", 0
    for delimiter in _DELIMITERS:
        rows = itertools.islice(_rows(_lines(data, encoding), delimiter, strict=False), _SEARCHED)
        try:
            for index, row in enumerate(rows):
                cells = [folded(cell) for cell in row if cell.strip()]
                found = len(names.intersection(cells))
                earliness = 0 if found else -index
                score = _Score(found, len(cells) > 1, earliness, len(cells))
                if score > best_score:
                    best_score = score
                    best = delimiter, index
                if found == len(names):
                    break
        except csv.Error:  # with the wrong delimiter, a quote may never close
            continue
    return best


def _read(data: bytes, encoding: str, wanted: Sequence[str], table: str) -> Cells:
    delimiter, skipped = _find_header(data, encoding, wanted)
    lines = _lines(data, encoding)
    reader = _rows(lines, delimiter, strict=True)
    done = 0  # the rows before the chunk
    chunk: list[Row] = []  # it is extended in place, so an error leaves the rows before it
    marks = ""
    try:
        # A title may use quotes as it likes.
        chunk.extend(itertools.islice(_rows(lines, delimiter, strict=False), skipped + 1))
        header = _trimmed(chunk[-1]) if chunk else []
        if not header:
            raise ValueError(f"{table} is empty.")
        positions = locate(wanted, header, table)
        _warn_of_data(chunk[:-1], len(header), table)

        parts = [[pl.Series(dtype=pl.String)] for _ in wanted]
        numbers = [np.empty(0, np.int32)]
        while chunk:
            done += len(chunk)
            lines_before = reader.line_num
            chunk = []
            chunk.extend(itertools.islice(reader, _CHUNK))
            check_size(table, done + len(chunk) - skipped - 1)
            rows, kept = _filled(chunk, done + 1, len(header), positions[0], table)
            if reader.line_num - lines_before > len(chunk):  # a cell spans several lines
                _warn_of_swallowed(chunk, done + 1, delimiter, len(header), table)
            if lines_before == 0 and delimiter != ",":
                marks = _decimal_marks(rows[:_SEARCHED])
            numbers.append(kept)
            for part, position in zip(parts, positions, strict=True):
                column = list(map(itemgetter(position), rows))
                part.append(pl.Series(values=column, dtype=pl.String))
    except csv.Error as error:
        raise ValueError(
            f"{table}, row {done + len(chunk) + 1}: a quote is out of place or never closed, or "
            f"the file is not text ({error})."
        ) from None
    columns = dict(zip(wanted, map(pl.concat, parts), strict=True))
    return Cells(table, columns, np.concatenate(numbers), delimiter, marks)


def _trimmed(row: Row) -> Row:
    """Without the empty cells at its end."""
    end = max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)
    return row[:end]


def _filled(
    chunk: list[Row], first: int, width: int, probe: int, table: str
) -> tuple[list[Row], np.ndarray]:
    """The rows that are not empty, and their numbers. Each must fit the header."""
    kept = np.ones(len(chunk), bool)
    for i, row in enumerate(chunk):
        if len(row) == width and row[probe].strip():
            continue
        used = len(_trimmed(row))
        kept[i] = used > 0
        if used and not used <= width <= len(row):
            raise _misfit(row, first + i, width, table)
    rows = chunk if kept.all() else list(itertools.compress(chunk, kept))
    return rows, (first + np.flatnonzero(kept)).astype(np.int32)


def _misfit(row: Row, number: int, width: int, table: str) -> ValueError:
    """The error for a row with too many cells, or too few."""
    used = len(_trimmed(row))
    if used > width:
        count = used
        remedy = "Quote any cell that holds the delimiter, or a decimal comma."
    else:
        count = len(row)
        remedy = "Complete it, or remove it."
    cells = "cell" if count == 1 else "cells"
    return ValueError(
        f"{table}, row {number} has {count} {cells}, but the header has {width}. "
        f"It begins with {row[0]!r:.60}. {remedy}"
    )


def _warn_of_data(above: list[Row], width: int, table: str) -> None:
    """Titles are passed over, but what could be data is not dropped in silence."""
    for number, row in enumerate(above, 1):
        numeric = any(re.fullmatch(NUMBER, cell.strip().replace(",", ".")) for cell in row)
        if numeric and len(_trimmed(row)) == width:
            warn(
                f"{table}, row {number} looks like data, but lies above the header in row "
                f"{len(above) + 1}. All rows above the header are left out."
            )
            return


def _warn_of_swallowed(
    chunk: list[Row], first: int, delimiter: str, width: int, table: str
) -> None:
    """Two stray quotes make valid CSV, in which the rows between them are part of one cell."""
    for number, row in enumerate(chunk, first):
        for cell in row:
            if re.search("[\r\n]", cell) and cell.count(delimiter) >= width - 1:
                warn(
                    f"{table}, row {number}: a quoted cell holds lines that look like rows, and "
                    f"they are not read as rows. Is a quote astray? It begins with {cell!r:.60}."
                )
                return


def _decimal_marks(rows: list[Row]) -> str:
    """The marks in cells where they cannot separate thousands."""
    cells = (cell.strip() for row in rows for cell in row)
    found = (re.fullmatch(r"-?\d+([.,])(\d\d?|\d{4,})", cell) for cell in cells)
    return "".join({match[1] for match in found if match})
