"""Reads the tables whose columns have types already: data frames, Parquet and `.npz` files."""

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from mtt.measure import read_npz
from mtt.tables._raw_table import RawTable, check_size
from mtt.tables._selection import Selection
from mtt.tables._totals import warn_of_total_rows
from mtt.tables._unpack import check_archive_size

if TYPE_CHECKING:
    import pandas as pd

_NUMERIC = "biuf"  # NumPy's kinds of real numbers


def read_parquet(source: Path | bytes, selection: Selection, name: str) -> RawTable:
    """Read the selected columns of a Parquet file."""
    try:
        return read_polars(pl.scan_parquet(source, glob=False), selection, name)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(f"{name} is not a whole Parquet file: {error}") from None


def read_polars(frame: pl.LazyFrame, selection: Selection, name: str) -> RawTable:
    """Read the selected columns of a polars frame."""
    schema = frame.collect_schema()
    check_size(name, frame.select(pl.len()).collect().item())
    positions = selection.locate(schema.names(), name)

    def read(positions: list[int]) -> list[pl.Series]:
        # By position and without their names, because polars takes some names for patterns.
        return [column.alias("") for column in frame.select(pl.nth(positions)).collect()]

    table = positions.table(name, read(positions.all))
    used = set(positions.named.values())
    for position, (column, dtype) in enumerate(schema.items()):
        if position not in used and dtype in (pl.String, pl.Categorical, pl.Enum):
            warn_of_total_rows(table, column, read([position])[0])
    return table


def read_pandas(frame: Any, selection: Selection, name: str) -> RawTable:
    """Read the selected columns of a pandas frame. The named levels of its index count too."""
    levels = [level for level in frame.index.names if level is not None and level not in frame]
    if levels:
        frame = frame.reset_index(levels)
    check_size(name, len(frame))
    header = list(map(str, frame.columns))
    positions = selection.locate(header, name)
    table = positions.table(name, (from_pandas(frame.iloc[:, i]) for i in positions.all))
    used = set(positions.named.values())
    for position, dtype in enumerate(frame.dtypes):
        if position not in used and dtype.kind in "OU":  # text, or categories
            warn_of_total_rows(table, header[position], from_pandas(frame.iloc[:, position]))
    return table


def read_npz_columns(path: Path, selection: Selection) -> RawTable:
    """Read the selected columns of an `.npz` file that has an array for each column."""
    name = str(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_archive_size(archive, name)
    arrays = read_npz(path)
    if "points" in arrays and arrays["points"].ndim > 1:
        raise ValueError(f"{name} holds points, not columns. Read it with mtt.Measure.from_npz.")
    header = list(arrays)
    positions = selection.locate(header, name)
    columns = {header[i]: arrays[header[i]] for i in positions.all}
    first = next(iter(columns.values()))
    if any(array.ndim != 1 or array.shape != first.shape for array in columns.values()):
        shapes = ", ".join(f"{key} {array.shape}" for key, array in columns.items())
        raise ValueError(f"The columns of {name} must be vectors of one length, got {shapes}.")
    check_size(name, len(first))
    return positions.table(name, map(from_numpy, columns.values()))


def from_numpy(array: np.ndarray) -> pl.Series:
    """Convert a vector to a series. Numbers stay numbers, and everything else becomes text."""
    if array.dtype.kind not in _NUMERIC:
        return pl.Series(values=array.astype(str).tolist(), dtype=pl.String)
    if array.dtype.kind == "f" and array.itemsize not in (4, 8):  # which polars may lack
        return pl.Series(values=array.astype(float))
    return pl.Series(values=array.astype(array.dtype.name))  # in this machine's byte order


def from_pandas(column: "pd.Series") -> pl.Series:
    """Convert a pandas column as `from_numpy` does. `pl.from_pandas` would need pyarrow."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in _NUMERIC:
        return from_numpy(column.to_numpy())
    text = column.astype(str).to_numpy(object, copy=True)
    text[column.isna().to_numpy()] = None
    return pl.Series(values=text.tolist(), dtype=pl.String)
