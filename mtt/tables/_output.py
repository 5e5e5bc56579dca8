"""Writes columns to a file, whole or not at all."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from mtt._util.files import replacing
from mtt.tables._groups import Groups
from mtt.tables._names import FORMULA, NUMBER, listed

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (*_DELIMITERS, ".parquet", ".npz")


def check_path(path: Any) -> Path:
    """Refuse a path that a table cannot be written to."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"The name of a table must end in one of {listed(_SUFFIXES)}, got {path}.")
    if (path := Path(path).expanduser()).is_dir():
        raise ValueError(f"{path} is a folder.")
    return path


def key_columns(groups: Groups, owners: np.ndarray) -> dict[str, pl.Series]:
    """The group columns of rows that belong to these groups."""
    columns = zip(groups.columns.group, zip(*groups.names, strict=True), strict=True)
    return {name: pl.Series(values=keys, dtype=pl.String).gather(owners) for name, keys in columns}


def long_frame(groups: Groups) -> pl.DataFrame:
    """A row for each atom, with the weights as shares."""
    columns = groups.columns.weighted()
    points = dict(zip(columns.points, groups.points.T, strict=True))
    weights = {columns.weights[0]: groups.shares}
    return frame_of(key_columns(groups, groups.owners) | points | weights)


def frame_of(columns: Mapping[str, Any]) -> pl.DataFrame:
    """Arrays and series, under their names."""
    return pl.DataFrame([pl.Series(name, values) for name, values in columns.items()])


def write_frame(frame: pl.DataFrame, path: Path) -> None:
    """The suffix decides the format."""
    suffix = path.suffix.lower()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        if suffix == ".parquet":
            frame.write_parquet(file)
        elif suffix == ".npz":
            arrays = {x.name: x.to_numpy() for x in frame}
            _write_npz(
                file, {k: x.astype(str) if x.dtype == object else x for k, x in arrays.items()}
            )
        else:
            names = _escaped(pl.Series(frame.columns))
            cells = (_escaped(x) if x.dtype == pl.String else x for x in frame)
            frame_of(dict(zip(names, cells, strict=True))).write_csv(
                file, separator=_DELIMITERS[suffix]
            )


def _write_npz(file: Any, arrays: dict[str, np.ndarray]) -> None:
    """`np.savez` would take a column called "file" for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _escaped(text: pl.Series) -> pl.Series:
    """With a quote before what a spreadsheet would run as a formula."""
    text = text.alias("")  # polars takes some names for patterns
    risky = text.str.contains(f"^{FORMULA}") & ~text.str.contains(f"^{NUMBER}$")
    return ("'" + text).zip_with(risky, text)
