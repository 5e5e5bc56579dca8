"""Delimited text, as people and spreadsheets save it.

Python's own parser splits the rows, because it knows each one's number and its count of cells.
"""

import csv
import io
import itertools
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np
import polars as pl

from mtt.tables._cells import Cells, check_size
from mtt.tables._names import NUMBER, folded, locate

_DELIMITERS = ",;\t|"
_SEARCHED = 200  # rows in which to look for the header
_CHUNK = 2**13  # rows; more would stay alive long enough to slow the garbage collector
_BINARY = {b"PK\x03\x04": "a workbook or an archive", b"\xd0\xcf\x11\xe0": "a workbook"}
_BINARY |= {b"\x1f\x8b": "compressed"}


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


def _rows(data: bytes, encoding: str, delimiter: str, strict: bool) -> Iterator[list[str]]:
    lines = io.TextIOWrapper(io.BytesIO(data), encoding, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(data: bytes, encoding: str, wanted: Sequence[str]) -> tuple[str, int]:
    """The delimiter and the first row that give the most of the wanted names, and of cells."""
    names, best = set(map(folded, wanted)), ((-1, 0), ",", 0)
    for delimiter in _DELIMITERS:
        rows = itertools.islice(_rows(data, encoding, delimiter, strict=False), _SEARCHED)
        try:
            for index, row in enumerate(rows):
                cells = [folded(cell) for cell in row if cell.strip()]
                words = [cell for cell in cells if not re.search(r"^[-+.,\d]+$", cell)]
                score = len(names.intersection(cells)), len(words)
                if score > best[0]:
                    best = score, delimiter, index
                if score[0] == len(names):
                    break
        except csv.Error:  # with the wrong delimiter, a quote may never close
            continue
    return best[1:]


def _read(data: bytes, encoding: str, wanted: Sequence[str], table: str) -> Cells:
    delimiter, skipped = _find_header(data, encoding, wanted)
    reader, done, chunk = _rows(data, encoding, delimiter, strict=True), 0, []
    try:
        chunk.extend(itertools.islice(reader, skipped + 1))
        *above, header = chunk or [[]]
        header = _trimmed(header)
        if not header:
            raise ValueError(f"{table} is empty.")
        positions = locate(wanted, header, table)
        _warn_of_data(above, len(header), table)

        parts, numbers = [[pl.Series(dtype=pl.String)] for _ in wanted], [np.empty(0, np.int32)]
        while chunk:
            done, chunk = done + len(chunk), []
            chunk.extend(itertools.islice(reader, _CHUNK))  # an error leaves the rows before it
            check_size(table, done + len(chunk) - skipped - 1)
            rows, kept = _filled(chunk, done + 1, len(header), positions[0], table)
            numbers.append(kept)
            for part, position in zip(parts, positions, strict=True):
                part.append(pl.Series(values=[*map(itemgetter(position), rows)], dtype=pl.String))
    except csv.Error as error:
        raise ValueError(
            f"{table}, row {done + len(chunk) + 1}: a quote is out of place or never closed, or "
            f"the file is not text ({error})."
        ) from None
    columns = dict(zip(wanted, map(pl.concat, parts), strict=True))
    return Cells(table, columns, np.concatenate(numbers), delimiter)


def _trimmed(row: list[str]) -> list[str]:
    """Without the empty cells at its end."""
    return row[: max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)]


def _filled(
    chunk: list[list[str]], first: int, width: int, probe: int, table: str
) -> tuple[list[list[str]], np.ndarray]:
    """The rows that are not empty, and their numbers. Each must fit the header."""
    kept = np.ones(len(chunk), bool)
    for i, row in enumerate(chunk):
        if len(row) == width and row[probe].strip():
            continue
        used = len(_trimmed(row))
        kept[i] = used > 0
        if used and not used <= width <= len(row):
            count = max(used, min(len(row), width))
            hint = "Quote any cell that holds the delimiter, or a decimal comma." * (used > width)
            raise ValueError(
                f"{table}, row {first + i} has {count} cell{'s' * (count > 1)}, but the header has "
                f"{width}. It begins with {row[0]!r:.60}. {hint or 'Complete it, or remove it.'}"
            )
    rows = chunk if kept.all() else list(itertools.compress(chunk, kept))
    return rows, (first + np.flatnonzero(kept)).astype(np.int32)


def _warn_of_data(above: list[list[str]], width: int, table: str) -> None:
    """Titles are passed over, but what could be data is not dropped in silence."""
    for number, row in enumerate(above, 1):
        numeric = any(re.fullmatch(NUMBER, cell.strip().replace(",", ".")) for cell in row)
        if numeric and len(_trimmed(row)) == width:
            warnings.warn(
                f"{table}, row {number} looks like data, but lies above the header in row "
                f"{len(above) + 1}. All rows above the header are left out.",
                stacklevel=2,
            )
            return
