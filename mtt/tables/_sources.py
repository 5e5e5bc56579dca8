"""Finds the wanted columns in a file or a data frame."""

import os
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from mtt._util import describe
from mtt.measure import read_npz
from mtt.tables._anndata import from_anndata, is_anndata, read_h5ad
from mtt.tables._arrays import from_numpy, from_pandas
from mtt.tables._cells import Cells, check_size, chosen
from mtt.tables._compensation import Compensation, lacks_matrix
from mtt.tables._fcs import FILE, SHEET, fcs_files, is_fcs, read_fcs
from mtt.tables._files import beginning, check_archive_size, decoded, is_zip, unpacked
from mtt.tables._names import Others, locate
from mtt.tables._text import read_text
from mtt.tables._totals import TOTAL, totals_in, warn_of_total_rows
from mtt.tables._workbook import read_workbook

_PARQUET = b"PAR1"
_HDF5 = b"\x89HDF"
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"  # .xls


def read_cells(
    source: object,
    wanted: Sequence[str],
    frame: str = "The frame",
    others: bool = False,
    optional: Sequence[str] = (),
    compensate: Compensation = False,
) -> Cells:
    """The wanted columns of a table that has at least one row, and any of the optional ones.

    `frame` is what to call a frame, and `others` asks for the rest of the columns too.
    """
    rest = others or tuple(optional)
    if isinstance(source, str | os.PathLike):
        cells = _from_file(Path(source).expanduser(), wanted, rest, compensate)
    elif isinstance(source, pl.DataFrame | pl.LazyFrame):
        cells = _from_polars(source.lazy(), wanted, frame, rest)
    elif is_anndata(source):
        cells = from_anndata(source, wanted, frame.replace("frame", "AnnData"), rest)
    elif hasattr(source, "iloc") and hasattr(source, "columns"):
        cells = _from_pandas(source, wanted, frame, rest)
    else:
        raise ValueError(
            "A table is a file's path, or a pandas or polars frame, or an AnnData, got "
            f"{describe(source)}."
        )
    if not len(cells.columns[wanted[0]]):
        raise ValueError(f"{cells.table} has a header, but no rows.")
    if cells.locator is None:  # only events have one, and their reader has checked each file
        lacks_matrix(cells.table, compensate)
    return cells.with_any_of(optional)


def files_of(source: object) -> list[Path]:
    """The files that a table is read from. Of a folder of FCS files, only the sample sheet."""
    if not isinstance(source, str | os.PathLike):
        return []
    path = Path(source).expanduser()
    return [path, *(file.with_name(SHEET) for file in fcs_files(path)[:1])]


def _from_file(
    path: Path, wanted: Sequence[str], others: Others, compensate: Compensation
) -> Cells:
    table = str(path)
    if not path.exists():
        raise FileNotFoundError(f"{table} does not exist.")
    if fcs_files(path):
        return read_fcs(path, wanted, others, compensate, _read_sheet)
    if path.is_dir():
        raise FileNotFoundError(f"{table} is a folder, and holds no FCS file.")
    if path.suffix.lower() == ".h5ad" or beginning(path, len(_HDF5)) == _HDF5:
        return read_h5ad(path, wanted, others)
    if path.suffix.lower() == ".npz":
        return _from_npz(path, wanted, others)
    if path.suffix.lower() == ".parquet" or beginning(path, len(_PARQUET)) == _PARQUET:
        return _from_parquet(path.absolute(), wanted, table, others)
    data = unpacked(path)
    if is_fcs(data):
        return read_fcs(path, wanted, others, compensate, _read_sheet, data)
    if data.startswith(_PARQUET):
        return _from_parquet(data, wanted, table, others)
    if is_zip(data) or data.startswith(_OLD_WORKBOOK):
        return read_workbook(data, wanted, table, others)
    text = decoded(data, table)
    del data
    return read_text(text, wanted, table, others)


def _read_sheet(path: Path) -> Cells:
    return read_cells(path, [FILE], others=True)


def _from_parquet(source: Path | bytes, wanted: Sequence[str], table: str, others: Others) -> Cells:
    try:
        return _from_polars(pl.scan_parquet(source, glob=False), wanted, table, others)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(f"{table} is not a whole Parquet file: {error}") from None


def _from_polars(frame: pl.LazyFrame, wanted: Sequence[str], table: str, others: Others) -> Cells:
    schema = frame.collect_schema()
    header = schema.names()
    count = frame.select(pl.len()).collect().item()
    check_size(table, count)
    used = set(locate(wanted, header, table))
    for position, (name, kind) in enumerate(schema.items()):
        if position not in used and kind in (pl.String, pl.Categorical, pl.Enum):
            is_total = pl.nth(position).cast(pl.String).str.contains(TOTAL)
            found = frame.select(is_total.arg_true()).collect().to_series().to_numpy()
            warn_of_total_rows(table, name, found + 1, count)

    def columns(positions: list[int]) -> Iterable[pl.Series]:
        # By position and renamed, because polars takes some names for patterns.
        return (column.alias("") for column in frame.select(pl.nth(positions)).collect())

    return chosen(header, wanted, table, others, columns)


def _from_pandas(frame: Any, wanted: Sequence[str], table: str, others: Others) -> Cells:
    """Column by column, because polars would need pyarrow for the whole.

    The frame has no type here, as mtt does not depend on pandas.
    """
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    check_size(table, len(frame))
    header = list(map(str, frame.columns))
    used = set(locate(wanted, header, table))
    for position, kind in enumerate(frame.dtypes):
        if position not in used and kind.kind in "OU":  # text, or classes
            found = totals_in(from_pandas(frame.iloc[:, position]))
            warn_of_total_rows(table, header[position], found + 1, len(frame))

    def columns(positions: list[int]) -> Iterable[pl.Series]:
        return (from_pandas(frame.iloc[:, position]) for position in positions)

    return chosen(header, wanted, table, others, columns)


def _from_npz(path: Path, wanted: Sequence[str], others: Others) -> Cells:
    table = str(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_archive_size(archive, table)
    arrays = read_npz(path)
    if "points" in arrays and arrays["points"].ndim > 1:
        raise ValueError(f"{table} holds points, not columns. Read it with mtt.Measure.from_npz.")
    names = list(arrays)

    def columns(positions: list[int]) -> Iterable[pl.Series]:
        found = {names[i]: arrays[names[i]] for i in positions}
        first = next(iter(found.values()))
        if any(column.ndim != 1 or column.shape != first.shape for column in found.values()):
            shapes = ", ".join(f"{name} {column.shape}" for name, column in found.items())
            raise ValueError(f"The columns of {table} must be vectors of one length, got {shapes}.")
        check_size(table, len(first))
        return map(from_numpy, found.values())

    return chosen(names, wanted, table, others, columns)
