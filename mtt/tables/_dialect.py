"""Cuts text into rows of cells, which keep their quotes.

A cell is quoted only if its quote closes just before a delimiter or a line's end. Any other quote
is a character like the rest, so a stray one spoils no cell but its own.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import polars as pl

Row = list[str]

_BLOCK = 2**21  # characters
_THREADS = 4  # polars splits a block on one core
_NEWLINE = r"\r\n|\r|\n"
_DOUBLED = r'"[^"]*(?:""[^"]*)*"'
_ESCAPED = r'"(?:[^"\\\r\n]|\\.)*"'  # as R writes a quote in a cell
_JOINTS = "\uffff\ufffe\ufdd0"  # Unicode keeps these for a program's own use


@dataclass(frozen=True)
class Dialect:
    """A delimiter. One space stands for any run of blanks, and two for a run of two or more."""

    delimiter: str

    @property
    def is_aligned(self) -> bool:
        """Whether runs of blanks part the columns."""
        return self.delimiter.startswith(" ")

    @property
    def _gap(self) -> str:
        gaps = {" ": r"[ \t]+", "  ": r"[ \t]{2,}|\t"}
        return gaps.get(self.delimiter, f"[{self.delimiter}]")

    @functools.cached_property
    def _cell(self) -> re.Pattern[str]:
        """It captures a cell, and the line's end if that is what follows."""
        if not self.is_aligned:
            cell = rf"(?> *{_DOUBLED} *)| *{_ESCAPED} *|[^{self.delimiter}\r\n]*+"
            return re.compile(rf"({cell})(?:{self._gap}|({_NEWLINE}|\Z))")
        word = r"[^ \t\r\n]++"
        words = word if self.delimiter == " " else f"{word}(?: {word})*+"
        cell = rf"{_ESCAPED}|(?>{_DOUBLED})|{words}|"
        return re.compile(rf"[ \t]*+({cell})(?:[ \t]*+({_NEWLINE}|\Z)|{self._gap})")

    def rows(self, text: str, start: int = 0) -> Iterator[tuple[Row, int]]:
        """Each row, and where the next begins."""
        row: Row = []
        for cell in self._cell.finditer(text, start):
            if start == len(text):
                return
            row.append(cell[1])
            if cell[2] is not None:
                start = cell.end()
                yield row, start
                row = []

    def blocks(self, text: str, start: int) -> Iterator[tuple[pl.Series, bool]]:
        """The same rows, many at a time, and whether they took more than a plain split."""
        newline = re.compile(rf"{_NEWLINE}|\Z")
        ends = [start]
        while ends[-1] < len(text):
            ends.append(next(newline.finditer(text, min(ends[-1] + _BLOCK, len(text)))).end())

        with ThreadPoolExecutor(_THREADS) as pool:
            for batch in range(0, len(ends) - 1, 4 * _THREADS):
                spans = list(itertools.pairwise(ends[batch : batch + 4 * _THREADS + 1]))
                splits = pool.map(lambda span: self._split(text[slice(*span)]), spans)
                for (first, end), rows in zip(spans, splits, strict=True):
                    if first == start and rows is not None:
                        start = end
                        yield rows, False
                    elif start < end:  # or else a quoted cell has run through the whole block
                        rows, start = self._cell_by_cell(text, start, end)
                        yield rows, True

    def _cell_by_cell(self, text: str, start: int, end: int) -> tuple[pl.Series, int]:
        """The rows that begin before `end`, and where the next begins."""
        first = start
        found = []
        rows = self.rows(text, start)
        while start < end:
            row, start = next(rows)
            found.append(row)
        joint = min(_JOINTS, key=text[first:start].__contains__)
        lines = pl.Series(values=list(map(joint.join, found)), dtype=pl.String)
        return lines.str.split(joint), start

    def _has_quoted_gaps(self, block: str) -> bool:
        """Whether a quoted cell might hold a delimiter or a line's end."""
        if '"' not in block:
            return False
        gap = (r" \t" if self.is_aligned else self.delimiter) + r"\r\n"
        opened = rf'(?:^|[{gap}]) *"(?:[^"{gap}]|"")*[{gap}]'
        return pl.Series([block]).str.contains(rf'{opened}|\\"').item()

    def _split(self, block: str) -> pl.Series | None:
        """The rows of whole lines, unless quotes make that more than a split."""
        if self._has_quoted_gaps(block):
            return None
        if "\r" in block:
            block = block.replace("\r\n", "\n").replace("\r", "\n")
        lines = pl.Series([block.removesuffix("\n")]).str.split("\n")[0]
        if not self.is_aligned:
            return lines.str.split(self.delimiter)
        return lines.str.strip_chars(" \t").str.replace_all(self._gap, "\t").str.split("\t")


DELIMITED = tuple(map(Dialect, ",;\t|"))
ALIGNED = Dialect("  "), Dialect(" ")


def unquoted(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The cells without their quotes, and whether each begins with a quote that is astray."""
    opens = cells.str.contains('^ *"')
    if not opens.any():
        return cells, opens
    if cells.str.contains('^"[^"]*"$').all():  # as is usual, and much quicker
        return cells.str.strip_chars('"'), ~opens
    cell = pl.first().str.strip_chars(" ")
    inner = cell.str.strip_prefix('"').str.strip_suffix('"')
    is_doubled = cell.str.contains(f"^{_DOUBLED}$")
    is_escaped = cell.str.contains(f"^{_ESCAPED}$")
    text = pl.when(is_doubled).then(inner.str.replace_all('""', '"', literal=True))
    text = text.when(is_escaped).then(inner.str.replace_all('\\"', '"', literal=True))
    found = cells.to_frame().select(text=text.otherwise(pl.first()), whole=is_doubled | is_escaped)
    return found["text"], opens & ~found["whole"]


def as_name(cell: str) -> str:
    """A cell of a title or a header, which may use quotes as it likes."""
    return re.sub(f"^ *({_DOUBLED})", lambda quoted: quoted[1][1:-1].replace('""', '"'), cell)
