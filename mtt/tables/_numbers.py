"""Parses columns as numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from jaxtyping import Bool, Float

from mtt.tables._raw_table import RawTable

Column = Float[np.ndarray, " n"]

NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"  # as programs write one


def parse_numbers(
    table: RawTable, names: Sequence[str], weights: Sequence[str] = ()
) -> dict[str, Column]:
    """Parse columns as finite numbers, or raise a `ValueError` that names the first bad cell.

    Args:
        table: The table. Its columns of text must agree on one decimal mark.
        names: Columns whose values must fit a float32, as a model will take them.
        weights: Columns whose values may have any size, as only their ratios count.

    Returns:
        A float64 vector for each of these columns.
    """
    values: dict[str, Column] = {}
    texts: list[str] = []
    for name in [*names, *weights]:
        column = table.columns[name]
        if column.dtype.is_numeric() or column.dtype == pl.Boolean:
            values[name] = column.cast(pl.Float64).to_numpy()
        else:
            texts.append(name)
    if table.stored_as_number:
        values |= _parse_workbook(table, texts)
    else:
        values |= _parse_clean(table, texts) or _parse_with_best_mark(
            table, {name: table.text(name) for name in texts}
        )
    for name in names:
        _check_finite(table, name, values[name])
        _check_fits_float32(table, name, values[name])
    for name in weights:
        _check_finite(table, name, values[name])
    return values


def is_number(text: pl.Series | Sequence[str]) -> Bool[np.ndarray, " n"]:
    """Return which strings are finite numbers, with either decimal mark."""
    text = pl.Series(values=text)
    return np.isfinite(_parse(text, ".")) | np.isfinite(_parse(text, ","))


def decimal_marks_in(cells: Iterable[str]) -> str:
    """Return the marks that some cell uses where they cannot be thousands separators."""
    matches = (re.fullmatch(r"-?\d+([.,])(\d\d?|\d{4,})", cell.strip()) for cell in cells)
    return "".join({match[1] for match in matches if match})


def _parse(text: pl.Series, mark: str) -> Column:
    """Parse text with this decimal mark and any thousands separator. A failure gives NaN."""
    other = "," if mark == "." else "."
    separator = f"[{other} '’\u00a0\u202f]"
    cell = pl.first().str.replace_all("−", "-", literal=True)
    has_separators = cell.str.contains(rf"^[+-]?[1-9]\d{{0,2}}({separator}\d{{3}})+([{mark}]\d*)?$")
    digits = pl.when(has_separators).then(cell.str.replace_all(separator, "")).otherwise(cell)
    return text.to_frame().select(_to_float(digits, mark)).to_series().to_numpy()


def _to_float(digits: pl.Expr, mark: str) -> pl.Expr:
    """Cast text with this decimal mark to float64. Text with the other mark gives null."""
    if mark == ",":
        digits = digits.str.replace(".", "?", literal=True).str.replace(",", ".", literal=True)
    return digits.cast(pl.Float64, strict=False)


def _expected_mark(table: RawTable) -> tuple[str, bool]:
    """Return the decimal mark that the delimiter suggests, and whether the first rows allow it."""
    # Semicolons make way for decimal commas, and the other delimiters go with points.
    mark = "," if table.delimiter == ";" else "."
    return mark, mark in table.decimal_marks or not table.decimal_marks


def _parse_clean(table: RawTable, names: Sequence[str]) -> dict[str, Column]:
    """Parse plain numbers with the expected mark quickly. Any other cell gives an empty result."""
    mark, is_allowed = _expected_mark(table)
    if not is_allowed or any(table.columns[name].dtype != pl.String for name in names):
        return {}
    values = {}
    for name in names:
        column = table.columns[name].to_frame().select(_to_float(pl.first(), mark)).to_series()
        if column.has_nulls():
            return {}
        values[name] = column.to_numpy()
    return values


def _parse_with_best_mark(table: RawTable, texts: dict[str, pl.Series]) -> dict[str, Column]:
    """Parse with the mark that reads the most cells. If both read all, the delimiter decides."""
    point = {name: _parse(text, ".") for name, text in texts.items()}
    comma = {name: _parse(text, ",") for name, text in texts.items()}
    if _count_failures(point) or _count_failures(comma):
        return min(point, comma, key=_count_failures)
    mark, is_allowed = _expected_mark(table)
    for name, text in texts.items():
        is_expected = is_allowed & text.str.contains(mark, literal=True).to_numpy()
        is_ambiguous = (point[name] != comma[name]) & ~is_expected
        if is_ambiguous.any():
            index = int(is_ambiguous.argmax())
            raise table.error(
                index,
                name,
                f"{text[index]!r} could be {point[name][index]:g} or {comma[name][index]:g}, and "
                "the other cells do not settle it. Save the table without thousands separators, "
                "and with commas and decimal points, or semicolons and decimal commas.",
            )
    return comma if mark == "," else point


def _count_failures(values: dict[str, Column]) -> int:
    """Count the cells that could not be parsed."""
    return sum(int(np.isnan(column).sum()) for column in values.values())


def _parse_workbook(table: RawTable, names: Sequence[str]) -> dict[str, Column]:
    """Keep the cells that are stored as numbers, and parse the others as those of a text file."""
    is_stored = table.stored_as_number
    cells = {name: table.text(name) for name in names}
    texts = {name: cells[name].set(is_stored[name], "0") for name in names}
    point, comma = ({name: _parse(texts[name], mark) for name in names} for mark in ".,")
    needs_point = any((np.isnan(comma[x]) & ~np.isnan(point[x])).any() for x in names)
    needs_comma = any((np.isnan(point[x]) & ~np.isnan(comma[x])).any() for x in names)
    if needs_point and needs_comma:
        # The columns may come from different sources. Each must then settle its own mark.
        unsettled = replace(table, decimal_marks=",")  # so that a point is not taken for granted
        values = {x: _parse_with_best_mark(unsettled, {x: texts[x]})[x] for x in names}
    else:
        values = _parse_with_best_mark(table, texts)
    stored = {name: cells[name].cast(pl.Float64, strict=False) for name in names}
    return {name: np.where(is_stored[name], stored[name], values[name]) for name in names}


def _check_finite(table: RawTable, name: str, values: Column) -> None:
    """Raise a `ValueError` that says why the first value that is not finite could not be read."""
    is_bad = ~np.isfinite(values)
    if not is_bad.any():
        return
    index = int(is_bad.argmax())
    column = table.columns[name]
    cell = column[index]
    if is_bad.all() and not column.dtype.is_numeric() and not is_number(table.text(name)).any():
        cause = (
            f"{str(cell)!r:.80} is not a finite number, and the whole column is text. Leave it "
            "out, use it as a group or as classes to predict, or turn it into numbers, such as "
            "days since the start for a time, or a column of 0 and 1 for each value."
        )
    elif cell is None or cell != cell:
        cause = "the cell is empty or NaN. Fill it, or remove the row."
    elif isinstance(cell, str) and is_number([cell.strip()])[0]:
        cause = f"{cell!r} has another decimal mark than the rest. Use one mark throughout."
    else:
        cause = f"{cell!r:.80} is not a finite number. Correct it, or remove the row."
    raise table.error(index, name, cause)


def _check_fits_float32(table: RawTable, name: str, values: Column) -> None:
    """Raise a `ValueError` if a value would overflow a float32."""
    largest = float(np.finfo(np.float32).max)
    if values.max() > largest or values.min() < -largest:
        index = int((np.abs(values) > largest).argmax())
        raise table.error(index, name, "the number is too large. Change its unit.")
