"""Rewrites delimited text as standard CSV with one row on each line, and parses it with polars.

polars needs standard quoting, and it fills a short row with nulls. With a row on each line, a
row's cells can be counted before it is parsed, and its index gives its number in messages.
"""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from jaxtyping import Bool, Int

Row = list[str]

DELIMITERS = ",", ";", "\t", "|"
# For columns that are aligned by blanks: what a cell may hold, if it is not in quotes.
ALIGNED = {"  ": r"[^ \t]+(?: [^ \t]+)*", " ": r"[^ \t]+"}

# Stray quotes, and line breaks inside a cell, are hidden from polars behind these code points.
# Unicode reserves them for a program's own use.
STRAY_QUOTE = "\ufdd0"
_MASKS = {'"': STRAY_QUOTE, "\n": "\ufdd1", "\r": "\ufdd2"}
_ANY_MASK = "[\ufdd0-\ufdd2]"


@dataclass(frozen=True)
class Lines:
    """Rows of standard CSV that are not yet split into cells."""

    text: pl.Series
    separator: str

    @classmethod
    def of(cls, text: str, delimiter: str) -> "Lines":
        """Standardise a text whose delimiter is one of `DELIMITERS` or of `ALIGNED`."""
        if '"' in text:
            text = _repair_quotes(text, delimiter)
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        # No \r is left, so this reads whole lines. Below a header, polars keeps the empty ones.
        data = b"line\n" + text.encode()
        frame = pl.read_csv(data, separator="\r", quote_char=None, infer_schema=False)
        lines = frame["line"].fill_null("")
        if delimiter not in ALIGNED:
            return cls(lines, delimiter)
        cells = lines.str.extract_all(f'(?:"[^"]*")+|{ALIGNED[delimiter]}')
        return cls(cells.list.join("\t"), "\t")

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, rows: slice | Int[np.ndarray, " k"]) -> "Lines":
        return replace(self, text=self.text[rows])

    def where(self, is_kept: Bool[np.ndarray, " n"]) -> "Lines":
        """Return the rows that are marked. If all are, nothing is copied."""
        return replace(self, text=self.text.filter(is_kept))

    def matches(self, pattern: str) -> Bool[np.ndarray, " n"]:
        """Return which lines contain a regular expression."""
        return self.text.str.contains(pattern).to_numpy()

    def is_empty(self) -> Bool[np.ndarray, " n"]:
        """Return which rows have only empty cells."""
        return self.matches(rf'^[\s"{self.separator}]*$')

    def has_line_break(self) -> Bool[np.ndarray, " n"]:
        """Return which rows have a cell that spans several lines of the file."""
        return self.matches(_MASKS["\n"] + "|" + _MASKS["\r"])

    def without_quoted_cells(self) -> "Lines":
        """Return the rows with each quoted cell emptied."""
        return replace(self, text=self.text.str.replace_all('"[^"]*"', ""))

    def without_trailing_cells(self) -> "Lines":
        """Return the rows without the empty cells at their ends."""
        return replace(self, text=self.text.str.replace(rf'(?:[\s{self.separator}]|"")+$', ""))

    def widths(self) -> Int[np.ndarray, " n"]:
        """Count the cells of each row."""
        quoted_separator = rf'^[^"]*(?:"[^"]*"[^"]*)*"[^"]*[{self.separator}]'
        # Emptying the quoted cells copies all the text, and is seldom needed.
        lines = self.without_quoted_cells() if self.matches(quoted_separator).any() else self
        return lines.text.str.count_matches(self.separator, literal=True).to_numpy() + 1

    def parse(self, positions: Sequence[int]) -> list[pl.Series]:
        """Parse the columns at these positions as text. `unmask` must be applied to them."""
        names = [str(position) for position in range(max(positions) + 1)]
        file = io.BytesIO()
        lines = pl.DataFrame({self.separator.join(names): self.text})
        lines.write_csv(file, quote_style="never")
        frame = pl.read_csv(
            file.getvalue(),
            separator=self.separator,
            columns=sorted(positions),
            infer_schema=False,
            truncate_ragged_lines=True,
        )
        columns = frame.to_dict()
        return [columns[names[position]] for position in positions]

    def is_masked(self) -> bool:
        """Return whether any cell needs `unmask`."""
        return bool(self.matches(_ANY_MASK).any())

    def rows(self) -> Iterator[Row]:
        """Parse all the cells, and yield each row as a list of its own length."""
        widths = self.widths()
        columns = self.parse(range(widths.max(initial=1)))
        if self.is_masked():
            columns = list(map(unmask, columns))
        for row, width in zip(pl.DataFrame(columns).iter_rows(), widths, strict=True):
            yield [cell or "" for cell in row[:width]]


def unmask(column: pl.Series) -> pl.Series:
    """Restore the stray quotes and the line breaks in a column that was parsed."""
    if not column.str.contains(_ANY_MASK).any():
        return column
    return column.str.replace_many(list(_MASKS.values()), list(_MASKS))


def _repair_quotes(text: str, delimiter: str) -> str:
    """Rewrite the quoted cells in the standard form, and mask all other quotes.

    A cell counts as quoted only if its quote closes just before a delimiter or a line's end. So a
    stray quote spoils no cell but its own.
    """
    boundary = r" \t\r\n" if delimiter in ALIGNED else rf"{delimiter}\r\n"
    start, end = f"(?<![^{boundary}])", f"(?![^{boundary}])"
    if delimiter == "  ":  # a single space is then inside a cell
        start, end = f"{start}(?<![^{boundary}] )", f"{end}(?! [^{boundary}])"

    # Whole runs of lines that need no repair are one match, so a large file takes few calls.
    # No group is possessive, because Python before 3.11.5 matches those wrongly.
    standard_cell = rf'{start}(?:"[^"\r\n]*+")+{end}'
    standard_lines = rf'(?:[^"]*+{standard_cell}){{0,10000}}[^"]*[\r\n]'
    escaped = r'"(?P<escaped>(?:[^"\\\r\n]|\\.)*)"'  # R writes a quote in a cell as \"
    doubled = r'"(?P<doubled>(?:[^"]++|"")*)"'  # the standard writes it as ""
    if delimiter in ALIGNED:  # where a space after \" would seem to end a standard cell
        quoted = f"(?:{escaped}|{doubled})"
    else:
        quoted = f" *(?:{doubled}|{escaped}) *"
    pattern = (
        rf"(?P<standard>(?<![^\r\n]){standard_lines})"
        rf"|{start}{quoted}{end}"
        r'|"'
    )

    def repair(match: re.Match[str]) -> str:
        if match.lastgroup == "standard":
            return match[0]
        if match.lastgroup == "escaped":
            return '"' + match["escaped"].replace('\\"', '""') + '"'
        if match.lastgroup == "doubled":
            cell = match["doubled"].replace("\n", _MASKS["\n"]).replace("\r", _MASKS["\r"])
            return f'"{cell}"'
        return STRAY_QUOTE

    return re.sub(pattern, repair, text)
