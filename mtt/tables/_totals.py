"""Warns of rows that may be the sum of other rows, which would then be counted twice."""

import numpy as np
import polars as pl
from jaxtyping import Int

from mtt._util import warn
from mtt.tables._raw_table import RawTable

TOTAL = r"(?i)\b(grand |sub-?)?(totals?|sum)\b:?"


def warn_of_total_keys(keys: pl.Series, where: str) -> None:
    """Warn if some, but not all, of the distinct keys of a column are called a total."""
    totals = keys.gather(_find_totals(keys))
    if 0 < len(totals) < len(keys):
        warn(f"{where}: {totals[0]!r} is read as a group. If it sums the others, remove its rows.")


def warn_of_total_rows(
    table: RawTable, name: str, column: pl.Series, rows: Int[np.ndarray, " k"] | None = None
) -> None:
    """Warn if an unused column calls some, but not all, of the table's rows a total.

    If `column` holds only some of the table's rows, `rows` gives their indices.
    """
    totals = _find_totals(column)
    if 0 < len(totals) < table.height:
        first = totals[0] if rows is None else int(rows[totals[0]])
        more = f", and so are {len(totals) - 1:,} more" if len(totals) > 1 else ""
        warn(
            f"{table.name}, {table.location(first, name)}, column {name!r}: a row called 'Total' "
            f"or 'Sum' is read as an atom of its group{more}. If such a row sums the others, "
            "remove it."
        )


def _find_totals(column: pl.Series) -> pl.Series:
    """Return the indices of the cells that say "Total", "Sum" or the like, and nothing else."""
    return column.cast(pl.String).str.contains(rf"^\s*{TOTAL}\s*$").arg_true()
