"""The wanted columns of a table, before they have a meaning."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from jaxtyping import Int

from mtt.tables._names import FORMULA

MOST_ROWS = 10**8
MOST_BYTES = 8 * 10**9


@dataclass(frozen=True)
class Cells:
    """Columns under the names that were asked for, and what an error needs to point at a cell."""

    table: str  # its name in messages
    columns: dict[str, pl.Series]
    rows: Int[np.ndarray, " n"] | None = None  # as a spreadsheet numbers them; by default from 1
    delimiter: str | None = None  # of a text file
    marks: str = ""  # the decimal marks that its first rows show, in any column

    def row(self, index: int) -> int:
        """The number by which the user knows a row."""
        return index + 1 if self.rows is None else int(self.rows[index])

    def fault(self, index: int, column: str, cause: str) -> ValueError:
        """An error about one cell."""
        return ValueError(f"{self.table}, row {self.row(index)}, column {column!r}: {cause}")

    def text(self, name: str) -> pl.Series:
        """A column as it was typed, less the spaces around it. No cell may be empty."""
        column = self.columns[name]
        if column.dtype.is_float():
            column = column.fill_nan(None)
        try:
            text = column.cast(pl.String).str.strip_chars()
        except pl.exceptions.PolarsError:
            raise self.fault(0, name, f"a {column.dtype} is neither text nor a number.") from None
        empty = (text.fill_null("") == "").arg_true()
        if len(empty):
            raise self.fault(empty[0], name, "the cell is empty. Fill it, or remove the row.")
        if self.delimiter:  # only a text file has its formulas escaped
            return text.str.replace(f"^'({FORMULA})", "$1")
        return text


def check_size(table: str, rows: int = 0, size: int = 0) -> None:
    """Refuse a table that would not fit in memory."""
    if rows > MOST_ROWS or size > MOST_BYTES:
        raise ValueError(
            f"{table} is too large: mtt reads up to {MOST_ROWS:,} rows, and text files of up to "
            f"{MOST_BYTES // 10**9} GB. Split it, or take a sample of each group."
        )
