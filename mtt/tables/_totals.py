"""Rows that may sum up the others, as spreadsheets and statistical offices add them."""

import numpy as np
import polars as pl
from jaxtyping import Int

from mtt._util import warn

TOTAL = r'(?i)^[\s"]*(grand |sub-?)?(totals?|sum):?[\s"]*$'
_STEMS = "otal", "OTAL", "sum", "Sum", "SUM"


def may_hold_totals(text: str, start: int) -> bool:
    """A search of the whole text, which is far quicker than one of each cell."""
    return any(text.find(stem, start) >= 0 for stem in _STEMS)


def totals_in(cells: pl.Series) -> Int[np.ndarray, " k"]:
    """The indices of the cells that call their row a total."""
    return cells.cast(pl.String).str.contains(TOTAL).arg_true().to_numpy().astype(int)


def warn_of_total_keys(keys: pl.Series, where: str) -> None:
    """Among distinct keys. A table that holds nothing but totals counts nothing twice."""
    totals = keys.gather(totals_in(keys))
    if 0 < len(totals) < len(keys):
        warn(f"{where}: {totals[0]!r} is read as a group. If it sums the others, remove its rows.")


def warn_of_total_rows(table: str, column: str, rows: Int[np.ndarray, " k"], count: int) -> None:
    """For a column that is not used, which calls these rows totals, of `count` in all."""
    if 0 < len(rows) < count:
        more = f", and so are {len(rows) - 1:,} more" if len(rows) > 1 else ""
        warn(
            f"{table}, row {rows[0]}, column {column!r}: a row called 'Total' or 'Sum' is read as "
            f"an atom of its group{more}. If such a row sums the others, remove it."
        )
