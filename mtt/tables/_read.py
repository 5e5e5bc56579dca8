"""`read_table`, and the choice of a reader for each kind of source."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import polars as pl

from mtt._util import describe
from mtt.measure import Measure
from mtt.tables._anndata import is_anndata, is_zarr, read_anndata, read_stored
from mtt.tables._column_names import Names
from mtt.tables._csv import decode, read_csv
from mtt.tables._cytometry import Compensation, check_cytometry_options, report_missing_spillover
from mtt.tables._excel import read_excel
from mtt.tables._fcs import SAMPLE_SHEET, find_fcs_files, is_fcs, read_fcs
from mtt.tables._frames import read_npz_columns, read_pandas, read_parquet, read_polars
from mtt.tables._groups import Columns, Groups
from mtt.tables._keys import Key
from mtt.tables._raw_table import RawTable
from mtt.tables._selection import Selection
from mtt.tables._unpack import ZIP, peek, unpack

# The first bytes of each format.
_PARQUET = b"PAR1"
_HDF5 = b"\x89HDF"
_XLS = b"\xd0\xcf\x11\xe0"


def read_table(
    path: object,
    *,
    group: Names = (),
    points: Names,
    features: Names = (),
    weight: str | None = None,
    arcsinh: float | None = None,
    compensate: bool = False,
) -> Mapping[Key, Measure]:
    """Read a long table, which has a row for each atom, as one measure for each group of rows.

    The rows i of a group give the measure Σᵢ wᵢ δ(xᵢ) / Σᵢ wᵢ. A text file's encoding, delimiter,
    header and decimal mark are detected. No row of data is dropped: a cell that cannot be read
    raises a `ValueError` that names its row and its column.

    Args:
        path: A text file, which may be compressed; a workbook; a Parquet file; an `.npz` of
            columns; an `.h5ad` file or a `.zarr` folder; an FCS file or a folder of them; a pandas
            or polars frame; or an AnnData.
        group: The columns that say which measure a row belongs to. With none, the whole table is
            one measure, whose key is `()`.
        points: The columns of the coordinates xᵢ, as names or as patterns such as "CD*". For an
            AnnData, "X" or the name of a layer or of an entry of `obsm` takes that whole matrix.
        features: Columns of further numbers, such as a charge or a function's value. They follow
            the place in each point, so give a model `space=len(points)`. The estimators know that.
        weight: The column of the weights wᵢ. By default a group's rows weigh the same.
        arcsinh: A cofactor c, for which each coordinate x becomes arcsinh(x / c). The usual ones
            are 5 in mass cytometry and 150 in flow cytometry.
        compensate: Whether to apply each FCS file's own spillover matrix, before `arcsinh`.

    Returns:
        A read-only mapping from keys to measures, in the order of each group's first row. A key is
        a tuple with a string for each group column, so "NA" and "007" stay as they are.

    >>> import pathlib
    >>> import mtt
    >>> _ = pathlib.Path("ages.csv").write_text("land,age,people\\nNA,10,3\\nNA,50,1\\n007,30,2\\n")
    >>> table = mtt.read_table("ages.csv", group="land", points="age", weight="people")
    >>> dict(table)
    {('NA',): Measure(2 atoms in ℝ¹, mean [20.]), ('007',): Measure(1 atom in ℝ¹, mean [30.])}
    """
    columns = Columns.of(group, points, weight, features)
    cofactor, compensate = check_cytometry_options(arcsinh, compensate)
    columns.check_arcsinh(cofactor)
    table = read_columns(path, columns.names, compensate=compensate, roles=columns)
    return Groups.from_table(table, columns.found_in(table)).arcsinh(cofactor)


def read_columns(
    source: object,
    required: Sequence[str],
    frame_name: str = "The frame",
    others: bool = False,
    optional: Sequence[str] = (),
    compensate: Compensation = False,
    roles: Columns | None = None,
) -> RawTable:
    """Read some columns of a table, without parsing their cells.

    Args:
        source: Anything that `read_table` takes. It must have at least one row.
        required: The columns that the table must have.
        frame_name: What messages call a source that has no path.
        others: Whether to read all the remaining columns too.
        optional: Columns to read if the table has them.
        compensate: Whether to apply each FCS file's spillover matrix.
        roles: They say which of the required columns are points, and so may stand for several.
    """
    selection = Selection(required, optional, others)
    if roles is not None:
        selection = selection._replace(points=roles.points, matrix=roles.matrix)
    if isinstance(source, str | os.PathLike):
        table = _read_file(Path(source).expanduser(), selection, compensate)
    elif isinstance(source, pl.DataFrame | pl.LazyFrame):
        table = read_polars(source.lazy(), selection, frame_name)
    elif is_anndata(source):
        table = read_anndata(source, selection, frame_name.replace("frame", "AnnData"))
    elif hasattr(source, "iloc") and hasattr(source, "columns"):  # pandas is no dependency
        table = read_pandas(source, selection, frame_name)
    else:
        raise ValueError(
            "A table is a file's path, or a pandas or polars frame, or an AnnData, got "
            f"{describe(source)}."
        )
    if not table.height:
        raise ValueError(f"{table.name} has a header, but no rows.")
    if table.describe_row is None:  # only the FCS reader sets it, and that has checked each file
        report_missing_spillover(table.name, compensate)
    return table


def source_files(source: object) -> list[Path]:
    """Return the path that a table is read from, and the sample sheet if it holds FCS files."""
    if not isinstance(source, str | os.PathLike):
        return []
    path = Path(source).expanduser()
    return [path, *(file.with_name(SAMPLE_SHEET) for file in find_fcs_files(path)[:1])]


def _read_file(path: Path, selection: Selection, compensate: Compensation) -> RawTable:
    """Choose a reader by the file's suffix or its first bytes, before and after unpacking it."""
    name = str(path)
    suffix = path.suffix.lower()
    if not path.exists():
        raise FileNotFoundError(f"{name} does not exist.")
    if is_zarr(path):
        return read_stored(path, selection)
    if find_fcs_files(path):
        return read_fcs(path, selection, compensate, read_columns)
    if path.is_dir():
        raise FileNotFoundError(f"{name} is a folder, and holds no FCS file.")
    if suffix == ".h5ad" or peek(path, len(_HDF5)) == _HDF5:
        return read_stored(path, selection)
    if suffix == ".npz":
        return read_npz_columns(path, selection)
    if suffix == ".parquet" or peek(path, len(_PARQUET)) == _PARQUET:
        return read_parquet(path.absolute(), selection, name)

    data = unpack(path)
    if is_fcs(data):
        return read_fcs(path, selection, compensate, read_columns, data)
    if data.startswith(_PARQUET):
        return read_parquet(data, selection, name)
    if data.startswith((ZIP, _XLS)):
        return read_excel(data, selection, name)
    text = decode(data, name)
    del data  # it may take gigabytes
    return read_csv(text, selection, name)
