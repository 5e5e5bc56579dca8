"""Reads the sheet of an Excel or OpenDocument workbook that has the required columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import fastexcel
import numpy as np
import polars as pl
from jaxtyping import Int

from mtt._util import listed, warn
from mtt.tables._csv_lines import Row
from mtt.tables._header import SEARCHED_ROWS, Header, find_header
from mtt.tables._numbers import decimal_marks_in
from mtt.tables._raw_table import RawTable
from mtt.tables._selection import Selection
from mtt.tables._totals import warn_of_total_rows

_NO_DATE = "1899-12-31 "  # which fastexcel puts before a time of day


def read_excel(data: bytes, selection: Selection, name: str) -> RawTable:
    """Read the selected columns of a workbook as strings."""

    def load(sheet: str, kind: Literal["string", "float", "boolean"]) -> pl.DataFrame:
        return workbook.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=kind).to_polars()

    try:
        workbook = fastexcel.read_excel(data)
        sheets = {sheet: load(sheet, "string") for sheet in workbook.sheet_names}
        sheet, header = _find_sheet(sheets, selection.literal, name)
        floats = load(sheet, "float")
        # A stored number converts to a truth value, but text does not, even if it is "1.2".
        is_stored_number = load(sheet, "boolean").select(pl.all().is_not_null())
    except fastexcel.FastExcelError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{name} is not a workbook that can be read: {cause}") from None
    if len(sheets) > 1:
        name = f"{name}, sheet {sheet!r}"

    texts = sheets[sheet]
    header = header.with_unit_rows(_rows(texts[header.row_number :]))
    header.warn_of_skipped_rows(name)
    is_filled = texts.select(pl.any_horizontal(pl.all().str.strip_chars() != "")).to_series()
    rows = header.data_start + np.flatnonzero(is_filled[header.data_start :].fill_null(False))

    positions = selection.locate(header.names, name)
    columns = (_with_all_digits(texts[:, i], floats[:, i])[rows] for i in positions.all)
    table = replace(
        positions.table(name, columns),
        row_numbers=rows + 1,
        decimal_marks=decimal_marks_in(_text_cells(texts, is_stored_number, rows[:SEARCHED_ROWS])),
        stored_as_number={key: is_stored_number[:, i][rows] for key, i in positions.named.items()},
    )
    used = set(positions.named.values())
    for position, column in enumerate(header.names):
        if position not in used:
            warn_of_total_rows(table, column, texts[:, position][rows])
    return table


def _find_sheet(
    sheets: dict[str, pl.DataFrame], required: Sequence[str], name: str
) -> tuple[str, Header]:
    """Return the first sheet that has the most of the required names, and its header."""
    headers = {sheet: find_header(_rows(texts), required) for sheet, texts in sheets.items()}
    if not any(header.names for header in headers.values()):
        raise ValueError(f"{name} is empty.")
    most = max(header.score.names for header in headers.values())
    best = [sheet for sheet, header in headers.items() if header.score.names == most]
    if len(best) > 1 and most == len(required):
        warn(
            f"{name}: the sheets {listed(best, 5)} all have these columns, and only the first is "
            "read. For another, save it on its own."
        )
    return best[0], headers[best[0]]


def _rows(texts: pl.DataFrame) -> Iterator[Row]:
    """Yield the rows of a sheet, with "" for an empty cell."""
    return ([cell or "" for cell in row] for row in texts.iter_rows())


def _text_cells(
    texts: pl.DataFrame, is_stored_number: pl.DataFrame, rows: Int[np.ndarray, " k"]
) -> Iterator[str]:
    """Yield the cells of these rows that are stored as text."""
    for column, is_number in zip(texts[rows], is_stored_number[rows], strict=True):
        yield from column.filter(~is_number).drop_nulls()


def _with_all_digits(text: pl.Series, floats: pl.Series) -> pl.Series:
    """Restore the digits that fastexcel drops, as it rounds a number in text to nine decimals."""
    is_rounded = (text.cast(pl.Float64, strict=False) != floats).fill_null(False)
    return floats.cast(pl.String).zip_with(is_rounded, text).str.strip_prefix(_NO_DATE)
