"""The sheet of a workbook that has the wanted columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import fastexcel
import numpy as np
import polars as pl
from jaxtyping import Int

from mtt._util import warn
from mtt.tables._cells import Cells, chosen
from mtt.tables._dialect import Row
from mtt.tables._header import SEARCHED, Header, best_header
from mtt.tables._names import Others, listed, locate
from mtt.tables._numbers import shown_marks
from mtt.tables._totals import totals_in, warn_of_total_rows
from mtt.tables._units import with_units

_NO_DATE = "1899-12-31 "  # which a time of day comes with


def read_workbook(data: bytes, wanted: Sequence[str], table: str, others: Others) -> Cells:
    """The wanted columns as strings, and if asked the others."""

    def load(sheet: str, kind: Literal["string", "float", "boolean"]) -> pl.DataFrame:
        return workbook.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=kind).to_polars()

    try:
        workbook = fastexcel.read_excel(data)
        sheets = {name: load(name, "string") for name in workbook.sheet_names}
        sheet, header = _best_sheet(sheets, wanted, table)
        floats = load(sheet, "float")
        truths = load(sheet, "boolean")  # which a number has, and text has not, even if it is "1.2"
    except fastexcel.FastExcelError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{table} is not a workbook that can be read: {cause}") from None
    if len(sheets) > 1:
        table = f"{table}, sheet {sheet!r}"
    texts = sheets[sheet]
    header = with_units(header, _rows(texts[header.number :]))
    header.warn_of_rows_left_out(table)
    filled = texts.select(pl.any_horizontal(pl.all().str.strip_chars() != "")).to_series()
    kept = filled.fill_null(False).to_numpy() & (np.arange(len(texts)) >= header.last)

    def read(positions: list[int]) -> Iterator[pl.Series]:
        for i in positions:
            yield _in_full(texts.to_series(i), floats.to_series(i)).filter(kept)

    def read_types(positions: list[int]) -> Iterator[pl.Series]:
        return (truths.to_series(i).is_not_null().filter(kept) for i in positions)

    cells = chosen(header.names, wanted, table, others, read)
    types = chosen(header.names, wanted, table, others, read_types)
    rows = np.flatnonzero(kept) + 1
    used = locate(wanted, header.names, table)
    for position, name in enumerate(header.names):
        if position not in used:
            found = totals_in(texts.to_series(position).filter(kept))
            warn_of_total_rows(table, name, rows[found], len(rows))
    marks = shown_marks(_text_cells(texts, truths, rows[:SEARCHED] - 1))
    return replace(cells, rows=rows, marks=marks, typed=types.others | types.columns)


def _rows(texts: pl.DataFrame) -> Iterator[Row]:
    return ([cell or "" for cell in row] for row in texts.iter_rows())


def _text_cells(
    texts: pl.DataFrame, truths: pl.DataFrame, rows: Int[np.ndarray, " k"]
) -> Iterator[str]:
    """The cells of these rows that are stored as text."""
    for column, truth in zip(texts[rows], truths[rows], strict=True):
        yield from column.filter(truth.is_null()).drop_nulls().str.strip_chars()


def _best_sheet(
    sheets: dict[str, pl.DataFrame], wanted: Sequence[str], table: str
) -> tuple[str, Header]:
    headers = {name: best_header(_rows(texts), wanted) for name, texts in sheets.items()}
    if not any(header.names for header in headers.values()):
        raise ValueError(f"{table} is empty.")
    most = max(header.score.names for header in headers.values())
    best = [name for name, header in headers.items() if header.score.names == most]
    if len(best) > 1 and most == len(wanted):
        warn(
            f"{table}: the sheets {listed(best, 5)} all have these columns, and only the first is "
            "read. For another, save it on its own."
        )
    return best[0], headers[best[0]]


def _in_full(text: pl.Series, floats: pl.Series) -> pl.Series:
    """As text, fastexcel rounds a number to nine decimals."""
    is_rounded = (text.cast(pl.Float64, strict=False) != floats).fill_null(False)
    return floats.cast(pl.String).zip_with(is_rounded, text).str.strip_prefix(_NO_DATE)
