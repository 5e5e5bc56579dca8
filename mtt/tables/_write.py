"""Writes measures or a frame to a file, which is replaced in one step."""

import dataclasses
import io
import os
import zipfile
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
import polars as pl

from mtt._util import describe, listed, replacing
from mtt.measure import Measure, alike
from mtt.tables._anndata import require_anndata
from mtt.tables._anndata_output import Cells
from mtt.tables._column_names import FORMULA, Names
from mtt.tables._groups import Columns, Groups
from mtt.tables._keys import Key
from mtt.tables._numbers import NUMBER

Label = TypeVar("Label", bound=Hashable)  # a user's key

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (*_DELIMITERS, ".parquet", ".npz", ".h5ad")


def write_table(
    measures: Mapping[Label, Measure],
    path: str | os.PathLike[str],
    *,
    group: Names | None = None,
    points: Names | None = None,
    weight: str | None = None,
) -> None:
    """Write measures as a long table, with a row for each atom, which `read_table` reads back.

    Each group's weights sum to 1. In CSV and TSV, text that a spreadsheet would run as a formula
    gets a leading quote, which `read_table` takes off again. The file is replaced in one step, so
    an error leaves it as it was.

    Args:
        measures: A mapping from a key, or a tuple of keys, to a measure.
        path: A name that ends in .csv, .tsv, .parquet, .npz or .h5ad, which chooses the format.
        group: The names of the key's columns. If `measures` came from `read_table`, this and the
            next two arguments default to the names that were read.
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
    file = check_output_path(path)
    if not isinstance(measures, Mapping):
        raise ValueError(f"write_table takes a mapping and then a path, got {describe(measures)}.")
    own = measures.columns if isinstance(measures, Groups) else Columns((), (), None)
    if group is None:
        group = own.group
    columns = Columns.of(group, points or own.points, weight or own.weight)
    groups = measures if isinstance(measures, Groups) else _as_groups(measures, columns)
    widths = {len(key) for key in groups}
    if widths != {len(columns.group)} or groups.dim != len(columns.points):
        raise ValueError(
            f"group= and points= name {len(columns.group)} and {len(columns.points)} columns, but "
            f"the keys have {' or '.join(map(str, widths))} parts, and the points "
            f"{groups.dim} coordinates."
        )
    write_frame(dataclasses.replace(groups, columns=columns).to_frame(), file, columns.points)


def check_output_path(path: object) -> Path:
    """Return the path of a table to write, or raise an error if its format is not available."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"The name of a table must end in one of {listed(_SUFFIXES)}, got {path}.")
    file = Path(path).expanduser()
    if file.is_dir():
        raise ValueError(f"{file} is a folder.")
    if file.suffix.lower() == ".h5ad":
        require_anndata()
    return file


def write_frame(frame: pl.DataFrame, path: Path, points: Sequence[str]) -> None:
    """Write a frame in the format of the path's suffix. In AnnData, `points` become `X`."""
    suffix = path.suffix.lower()
    if suffix != ".parquet":
        _check_plain_dtypes(frame)
    if suffix == ".h5ad":
        Cells.of_frame(frame, points).write(path)
        return
    contents = io.BytesIO()  # polars would wrap the error of a full disk in one of its own
    if suffix == ".parquet":
        frame.write_parquet(contents)
    elif suffix == ".npz":
        _write_npz(frame, contents)
    else:
        names = _escape_formulas(pl.Series(frame.columns))
        escaped = pl.DataFrame(dict(zip(names, map(_escape_formulas, frame), strict=True)))
        escaped.write_csv(contents, separator=_DELIMITERS[suffix])
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(contents.getbuffer())


def _as_groups(measures: Mapping[Label, Measure], columns: Columns) -> Groups:
    """Convert a user's mapping to `Groups`, with keys of text."""
    parts = alike(measures.values())
    keys = [_as_key(label) for label in measures]
    is_filled = all(part for key in keys for part in key)
    if len(set(keys)) < len(keys) or not is_filled:
        raise ValueError("As text, without spaces around it, each key must be filled and distinct.")
    if parts[0].times is not None:
        raise ValueError("A table has no times. Make them a coordinate, or leave them out.")
    points = np.concatenate([np.asarray(mu.points) for mu in parts])
    if points.dtype != np.float64:
        points = points.astype(np.float32)
    weights = [np.asarray(mu.weights, float) for mu in parts]
    shares = np.concatenate([w / w.sum() for w in weights])
    owners = np.repeat(np.arange(len(parts)), [mu.size for mu in parts])
    is_finite = np.isfinite(points).all(1)
    is_bad = ~np.isfinite(shares) | (~is_finite & (shares != 0))
    if is_bad.any():
        raise ValueError(f"The measure of {keys[owners[is_bad.argmax()]]} is not finite.")
    # An atom of weight 0 may have a point that is not finite, which could not be read again.
    starts = np.searchsorted(owners[is_finite], np.arange(len(parts) + 1))
    order = np.arange(is_finite.sum())
    return Groups(starts, points[is_finite], shares[is_finite], columns, keys, order, keys)


def _as_key(label: object) -> Key:
    """Convert a user's key to a tuple of text."""
    parts = label if isinstance(label, tuple) else (label,)
    return tuple(str(part).strip() for part in parts)


def _check_plain_dtypes(frame: pl.DataFrame) -> None:
    """Raise a `ValueError` for a column that only Parquet can hold."""
    for name, dtype in frame.schema.items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Duration, pl.Object):
            raise ValueError(
                f"The column {name!r} holds a {dtype}, which only Parquet can. Write a .parquet "
                "file, or leave that column out."
            )


def _write_npz(frame: pl.DataFrame, file: BinaryIO) -> None:
    """Write an array for each column. `np.savez` would refuse a column called "file"."""
    with zipfile.ZipFile(file, "w") as archive:
        for column in frame:
            array = column.to_numpy()
            if array.dtype == object:  # which would be pickled
                array = np.where(column.is_null(), "", array).astype(str)
            with archive.open(f"{column.name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Put a ' before each cell of text that a spreadsheet would run as a formula."""
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return column
    text = column.alias("").cast(pl.String)  # polars takes some names for patterns
    is_number = text.str.strip_chars().str.replace(",", ".").str.contains(f"^{NUMBER}$")
    is_formula = text.str.contains(f"^{FORMULA}") & ~is_number
    return ("'" + text).zip_with(is_formula, text)
