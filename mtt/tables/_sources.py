"""Finds the wanted columns in a file or a data frame."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from mtt._util.checks import describe
from mtt.measure._validation import read_npz
from mtt.tables._cells import Cells, check_size
from mtt.tables._names import locate
from mtt.tables._text import read_text

_NUMERIC = "biuf"  # NumPy's kinds of real numbers


def read_cells(source: object, wanted: Sequence[str], frame: str = "The frame") -> Cells:
    """The wanted columns of a table that has at least one row. `frame` is what to call a frame."""
    if isinstance(source, str | os.PathLike):
        cells = _from_file(Path(source).expanduser(), wanted)
    elif isinstance(source, pl.DataFrame | pl.LazyFrame):
        cells = _from_polars(source.lazy(), wanted, frame)
    elif hasattr(source, "iloc") and hasattr(source, "columns"):
        cells = _from_pandas(source, wanted, frame)
    else:
        raise ValueError(
            f"A table is a file's path, or a pandas or polars frame, got {describe(source)}."
        )
    if not len(cells.columns[wanted[0]]):
        raise ValueError(f"{cells.table} has a header, but no rows.")
    return cells


def _from_file(path: Path, wanted: Sequence[str]) -> Cells:
    table = str(path)
    if path.is_dir():
        raise FileNotFoundError(f"{table} is a folder.")
    if not path.exists():
        raise FileNotFoundError(f"{table} does not exist.")
    if path.suffix.lower() == ".npz":
        return _from_arrays(read_npz(path), wanted, table)
    with path.open("rb") as file:
        is_parquet = file.peek(4).startswith(b"PAR1") or path.suffix.lower() == ".parquet"
        if not is_parquet:
            check_size(table, size=path.stat().st_size)
            return read_text(file.read(), wanted, table)
    try:
        return _from_polars(pl.scan_parquet(path.absolute(), glob=False), wanted, table)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(f"{table} is not a whole Parquet file: {error}") from None


def _from_polars(frame: pl.LazyFrame, wanted: Sequence[str], table: str) -> Cells:
    positions = locate(wanted, frame.collect_schema().names(), table)
    check_size(table, frame.select(pl.len()).collect().item())
    # Renamed, because polars takes some names for patterns.
    selected = frame.select(pl.nth(i).alias(str(i)) for i in positions)
    columns = selected.collect().get_columns()
    return Cells(table, dict(zip(wanted, columns, strict=True)))


def _from_pandas(frame: Any, wanted: Sequence[str], table: str) -> Cells:
    """Column by column, because polars would need pyarrow for the whole.

    The frame has no type here, as mtt does not depend on pandas.
    """
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    check_size(table, len(frame))
    positions = locate(wanted, list(map(str, frame.columns)), table)
    columns = []
    for position in positions:
        column = frame.iloc[:, position]
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in _NUMERIC:
            columns.append(_series(column.to_numpy()))
        else:
            text = np.where(column.isna(), "", column.astype(str).to_numpy(object))
            columns.append(pl.Series(values=text.tolist(), dtype=pl.String))
    return Cells(table, dict(zip(wanted, columns, strict=True)))


def _from_arrays(arrays: dict[str, np.ndarray], wanted: Sequence[str], table: str) -> Cells:
    if "points" in arrays and arrays["points"].ndim > 1:
        raise ValueError(f"{table} holds points, not columns. Read it with mtt.Measure.from_npz.")
    names = list(arrays)
    columns = [arrays[names[i]] for i in locate(wanted, names, table)]
    if any(column.ndim != 1 or column.shape != columns[0].shape for column in columns):
        shapes = ", ".join(f"{name} {x.shape}" for name, x in zip(wanted, columns, strict=True))
        raise ValueError(f"The columns of {table} must be vectors of one length, got {shapes}.")
    check_size(table, len(columns[0]))
    return Cells(table, dict(zip(wanted, map(_series, columns), strict=True)))


def _series(array: np.ndarray) -> pl.Series:
    if array.dtype.kind not in _NUMERIC:
        return pl.Series(values=array.astype(str).tolist(), dtype=pl.String)
    if array.dtype.kind == "f" and array.itemsize not in (4, 8):  # which polars may lack
        return pl.Series(values=array.astype(float))
    return pl.Series(values=array.astype(array.dtype.name))  # in this machine's byte order
