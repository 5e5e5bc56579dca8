"""`read_table` and `write_table`. They import polars when called, because that is slow."""

import dataclasses
import os
from collections.abc import Hashable, Mapping
from typing import TypeVar

import numpy as np

from mtt._util import describe
from mtt.measure import Measure, alike
from mtt.tables._arcsinh import checked_cofactor, compressed
from mtt.tables._compensation import checked_compensation
from mtt.tables._grouping import grouped
from mtt.tables._groups import Columns, Groups, Key
from mtt.tables._names import Names
from mtt.tables._output import check_path, long_frame, write_frame
from mtt.tables._sources import read_cells

Label = TypeVar("Label", bound=Hashable)  # a user's key


def read_table(
    path: object,
    *,
    group: Names = (),
    points: Names,
    weight: str | None = None,
    arcsinh: float | None = None,
    compensate: bool = False,
) -> Mapping[Key, Measure]:
    """The measures in a table that has a row for each atom, by group and in the table's order.

    A key is a tuple of text, with one entry for each group column, so "NA" and "007" are names.
    Any cell that cannot be read is an error that names its row and its column.

    Args:
        path: A text file, which may be compressed; a workbook; a Parquet file; an `.npz` of
            columns; an `.h5ad` file; an FCS file or a folder of them; a pandas or polars frame; or
            an AnnData.
        group: The columns that say which measure a row belongs to. With none, the key is `()`.
        points: The columns of the coordinates.
        weight: The column of the weights. By default a group's rows weigh the same.
        arcsinh: A cofactor c, for which each coordinate x becomes arcsinh(x / c). The usual ones
            are 5 in mass cytometry and 150 in flow cytometry.
        compensate: Whether to apply each FCS file's own spillover matrix, before `arcsinh`.

    >>> import pathlib
    >>> import mtt
    >>> _ = pathlib.Path("ages.csv").write_text("land,age,people\\nNA,10,3\\nNA,50,1\\n007,30,2\\n")
    >>> table = mtt.read_table("ages.csv", group="land", points="age", weight="people")
    >>> dict(table)
    {('NA',): Measure(2 atoms in ℝ¹, mean [20.]), ('007',): Measure(1 atom in ℝ¹, mean [30.])}
    """
    columns = Columns.of(group, points, weight)
    cofactor = checked_cofactor(arcsinh)
    cells = read_cells(path, columns.names, compensate=checked_compensation(compensate))
    return compressed(grouped(cells, columns), cofactor)


def write_table(
    measures: Mapping[Label, Measure],
    path: str | os.PathLike[str],
    *,
    group: Names | None = None,
    points: Names | None = None,
    weight: str | None = None,
) -> None:
    """Write measures as `read_table` reads them, with each group's weights summing to 1.

    In CSV and TSV, text that a spreadsheet would run as a formula gets a leading quote, which
    `read_table` takes off again. The file is replaced in one step.

    Args:
        measures: A mapping from a key, or a tuple of keys, to a measure.
        path: A name that ends in .csv, .tsv, .parquet, .npz or .h5ad.
        group: The names of the key's columns. What `read_table` returns knows its own names.
        points: The names of the coordinates.
        weight: The name of the weights, by default "weight".

    >>> import pathlib
    >>> import mtt
    >>> mu = mtt.Measure([[10], [50]], [3, 1])
    >>> mtt.write_table({"=A1": mu}, "out.csv", group="land", points="age")
    >>> print(pathlib.Path("out.csv").read_text())
    land,age,weight
    '=A1,10.0,0.75
    '=A1,50.0,0.25
    """
    file = check_path(path)
    if not isinstance(measures, Mapping):
        raise ValueError(f"write_table takes a mapping and then a path, got {describe(measures)}.")
    own = measures.columns if isinstance(measures, Groups) else Columns((), (), None)
    if group is None:
        group = own.group
    columns = Columns.of(group, points or own.points, weight or own.weight)
    groups = measures if isinstance(measures, Groups) else _flattened(measures, columns)
    widths = {len(key) for key in groups}
    if widths != {len(columns.group)} or groups.points.shape[1] != len(columns.points):
        raise ValueError(
            f"group= and points= name {len(columns.group)} and {len(columns.points)} columns, but "
            f"the keys have {' or '.join(map(str, widths))} parts, and the points "
            f"{groups.points.shape[1]} coordinates."
        )
    write_frame(long_frame(dataclasses.replace(groups, columns=columns)), file, columns.points)


def _as_text(key: object) -> Key:
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(str(part).strip() for part in parts)


def _flattened(measures: Mapping[Label, Measure], columns: Columns) -> Groups:
    parts = alike(measures.values())
    keys = [_as_text(key) for key in measures]
    filled = all(part for key in keys for part in key)
    if len(set(keys)) < len(keys) or not filled:
        raise ValueError("As text, without spaces around it, each key must be filled and distinct.")
    if parts[0].times is not None:
        raise ValueError("A table has no times. Make them a coordinate, or leave them out.")
    points = np.concatenate([np.asarray(mu.points) for mu in parts])
    if points.dtype != np.float64:
        points = points.astype(np.float32)
    weights = [np.asarray(mu.weights, float) for mu in parts]
    shares = np.concatenate([w / w.sum() for w in weights])
    owners = np.repeat(np.arange(len(parts)), [mu.size for mu in parts])
    finite = np.isfinite(points).all(1)
    bad = ~np.isfinite(shares) | (~finite & (shares != 0))
    if bad.any():
        raise ValueError(f"The measure of {keys[owners[bad.argmax()]]} is not finite.")
    # A dead atom without a place could not be read again.
    starts = np.searchsorted(owners[finite], np.arange(len(parts) + 1))
    order = np.arange(finite.sum())
    return Groups(starts, points[finite], shares[finite], columns, keys, order, keys)
