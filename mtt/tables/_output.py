"""Writes columns to a file, whole or not at all."""

import io
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import polars as pl

from mtt._util import replacing
from mtt.tables._anndata import library, write_h5ad
from mtt.tables._groups import Groups
from mtt.tables._names import FORMULA, NUMBER, listed

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (*_DELIMITERS, ".parquet", ".npz", ".h5ad")


def check_path(path: object) -> Path:
    """Refuse a path that a table cannot be written to."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"The name of a table must end in one of {listed(_SUFFIXES)}, got {path}.")
    file = Path(path).expanduser()
    if file.is_dir():
        raise ValueError(f"{file} is a folder.")
    if file.suffix.lower() == ".h5ad":
        library()
    return file


def key_columns(groups: Groups, owners: np.ndarray) -> dict[str, pl.Series]:
    """The group columns of rows that belong to these groups."""
    columns = zip(*groups.spellings, strict=True)  # the keys, by their parts
    return {
        name: pl.Series(values=column, dtype=pl.String).gather(owners)
        for name, column in zip(groups.columns.group, columns, strict=True)
    }


def long_frame(groups: Groups) -> pl.DataFrame:
    """A row for each atom, with the weights as shares."""
    columns = groups.columns.weighted()
    points = dict(zip(columns.points, groups.points.T, strict=True))
    weights = {columns.weights[0]: groups.shares}
    return frame_of(key_columns(groups, groups.owners) | points | weights)


def frame_of(columns: Mapping[str, pl.Series | np.ndarray | Sequence[object]]) -> pl.DataFrame:
    """Arrays and series, under their names."""
    return pl.DataFrame([pl.Series(name, values) for name, values in columns.items()])


def write_frame(frame: pl.DataFrame, path: Path, points: Sequence[str]) -> None:
    """The suffix decides the format. AnnData keeps the columns of the points apart."""
    suffix = path.suffix.lower()
    path.parent.mkdir(parents=True, exist_ok=True)
    contents = io.BytesIO()  # polars would wrap the error of a full disk in one of its own
    if suffix == ".parquet":
        frame.write_parquet(contents)
    elif suffix == ".npz":
        _write_npz(frame, contents)
    elif suffix == ".h5ad":
        for column in frame:
            _check_plain(column)
        write_h5ad(frame, points, contents)
    else:
        _write_text(frame, contents, _DELIMITERS[suffix])
    with replacing(path) as file:
        file.write(contents.getbuffer())


def _write_text(frame: pl.DataFrame, file: BinaryIO, delimiter: str) -> None:
    names = _escaped(pl.Series(frame.columns))
    escaped = frame_of(dict(zip(names, map(_for_a_spreadsheet, frame), strict=True)))
    escaped.write_csv(file, separator=delimiter)


def _for_a_spreadsheet(column: pl.Series) -> pl.Series:
    _check_plain(column)
    if column.dtype in (pl.String, pl.Categorical, pl.Enum):
        return _escaped(column.alias("").cast(pl.String))
    return column


def _write_npz(frame: pl.DataFrame, file: BinaryIO) -> None:
    """`np.savez` would take a column called "file" for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for column in frame:
            _check_plain(column)
            array = column.to_numpy()
            if array.dtype == object:  # which would be pickled
                array = np.where(column.is_null(), "", array).astype(str)
            with archive.open(f"{column.name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _escaped(text: pl.Series) -> pl.Series:
    """With a quote before what a spreadsheet would run as a formula."""
    text = text.alias("")  # polars takes some names for patterns
    is_number = text.str.strip_chars().str.replace(",", ".").str.contains(f"^{NUMBER}$")
    risky = text.str.contains(f"^{FORMULA}") & ~is_number
    return ("'" + text).zip_with(risky, text)


def _check_plain(column: pl.Series) -> None:
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Duration, pl.Object):
        raise ValueError(
            f"The column {column.name!r} holds a {column.dtype}, which only Parquet can. Write a "
            ".parquet file, or leave that column out."
        )
