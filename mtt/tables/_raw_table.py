"""What every reader returns: the selected columns, with their cells as the source holds them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Int

from mtt._util import Matrix
from mtt.tables._column_names import FORMULA

if TYPE_CHECKING:
    import pandas as pd

Expansions = dict[str, tuple[str, ...]]

MAX_ROWS = 10**8
MAX_BYTES = 8 * 10**9


class Annotations(NamedTuple):
    """What an AnnData says of its cells and of the points' columns, and where the points lay."""

    obs: "pd.DataFrame"
    var: "pd.DataFrame | None"  # if the points are variables
    matrix: str | None  # "X", "layers/NAME" or "obsm/NAME", if the points were asked for by it
    is_sparse: bool


@dataclass(frozen=True)
class RawTable:
    """Columns that are not yet parsed, and what a message needs to point at one of their cells.

    Attributes:
        name: What messages call the table, such as its path.
        columns: The columns that were asked for, under the names that they were asked by.
        others: The remaining columns, if they were asked for.
        expansions: The columns that each pattern, or each name of a matrix, stood for.
        points: The points, if they are very many columns of one matrix. They are then finite
            numbers, and not among `columns`.
        annotations: Those of the whole AnnData, if the table is one.
        row_numbers: Each row's number as a spreadsheet shows it. By default rows count from 1.
        delimiter: The delimiter of a text file, which suggests its decimal mark.
        decimal_marks: The decimal marks that the first rows use, in any column.
        stored_as_number: For each column of a workbook, which cells hold numbers and not text.
        describe_row: Replaces "row 3" in messages. It takes a row's number and a column's name.
        checksum: Returns a checksum of the source, if the cells are computed from it and so
            depend on how the processor rounds.
    """

    name: str
    columns: dict[str, pl.Series]
    others: dict[str, pl.Series] = field(default_factory=dict)
    expansions: Expansions = field(default_factory=dict)
    points: Matrix | None = None
    annotations: Annotations | None = None
    row_numbers: Int[np.ndarray, " n"] | None = None
    delimiter: str | None = None
    decimal_marks: str = ""
    stored_as_number: dict[str, pl.Series] = field(default_factory=dict)
    describe_row: Callable[[int, str], str] | None = None
    checksum: Callable[[], str] | None = None

    @property
    def height(self) -> int:
        """The number of rows."""
        if self.points is not None:
            return self.points.shape[0]
        return len(next(iter(self.columns.values())))

    def location(self, index: int, column: str) -> str:
        """Say where the user finds a cell, such as "row 3"."""
        row = index + 1 if self.row_numbers is None else int(self.row_numbers[index])
        return f"row {row}" if self.describe_row is None else self.describe_row(row, column)

    def error(self, index: int, column: str, cause: str) -> ValueError:
        """Return an error that names the table, the row and the column of a cell."""
        return ValueError(
            f"{self.name}, {self.location(index, column)}, column {column!r}: {cause}"
        )

    def text(self, name: str) -> pl.Series:
        """Return a column as text, without the spaces around it. An empty cell is an error."""
        column = self.columns[name]
        if column.dtype.is_float():
            column = column.fill_nan(None)
        if column.dtype == pl.Time:  # a cast would drop the fractions of a second
            column = column.dt.to_string("%H:%M:%S%.f")
        try:
            text = column.cast(pl.String).str.strip_chars()
        except pl.exceptions.PolarsError:
            raise self.error(0, name, f"a {column.dtype} is neither text nor a number.") from None
        empty = (text.fill_null("") == "").arg_true()
        if len(empty):
            # fastexcel reads a workbook's errors as empty cells.
            or_error = ", or holds an error such as #N/A" if self.stored_as_number else ""
            cause = f"the cell is empty{or_error}. Fill it, or remove the row."
            raise self.error(empty[0], name, cause)
        return self.unescape(text)

    def unescape(self, text: pl.Series) -> pl.Series:
        """Remove the ' that `write_table` puts before a formula in a text file."""
        if self.delimiter and text.str.starts_with("'").any():
            return text.str.replace(f"^'({FORMULA})", "$1")
        return text

    def take(self, indices: Int[np.ndarray, " k"]) -> "RawTable":
        """Select rows by their indices. They keep their numbers in messages."""

        def gather(columns: dict[str, pl.Series]) -> dict[str, pl.Series]:
            return {name: column.gather(indices) for name, column in columns.items()}

        return replace(
            self,
            columns=gather(self.columns),
            others=gather(self.others),
            points=None if self.points is None else self.points[indices],
            row_numbers=indices + 1 if self.row_numbers is None else self.row_numbers[indices],
            stored_as_number=gather(self.stored_as_number),
        )


def check_size(table: str, rows: int = 0, size: int = 0) -> None:
    """Raise a `ValueError` if a table has more rows or more bytes than mtt reads."""
    if rows > MAX_ROWS or size > MAX_BYTES:
        raise ValueError(
            f"{table} is too large: mtt reads up to {MAX_ROWS:,} rows, and files of up to "
            f"{MAX_BYTES // 10**9} GB once unpacked. Split it, or take a sample of each group."
        )
