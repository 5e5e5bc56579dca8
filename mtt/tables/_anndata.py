"""Reads and writes AnnData as a table, with a row for each observation."""

import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeGuard

import numpy as np
import polars as pl
from scipy import sparse

from mtt._util import require
from mtt.tables._column_names import normalize
from mtt.tables._frames import from_numpy, from_pandas
from mtt.tables._raw_table import RawTable, check_size
from mtt.tables._selection import Selection

if TYPE_CHECKING:
    from anndata import AnnData

_INDEX = "obs_names"


def require_anndata() -> ModuleType:
    """Import anndata, or raise an error that says how to install it."""
    return require("anndata", "An .h5ad file", "anndata")


def is_anndata(source: object) -> TypeGuard["AnnData"]:
    """Return whether this is an AnnData. If it is, its package has been imported already."""
    return isinstance(source, getattr(sys.modules.get("anndata"), "AnnData", ()))


def read_h5ad(path: Path, selection: Selection) -> RawTable:
    """Read an `.h5ad` file into memory, and select its columns as `read_anndata` does."""
    anndata = require_anndata()
    check_size(str(path), size=path.stat().st_size)
    try:
        with warnings.catch_warnings():
            # Neither bears on the values. A repeated name is refused if it is asked for.
            warnings.filterwarnings("ignore", "(Observation|Variable) names are not unique")
            warnings.filterwarnings("ignore", category=anndata.OldFormatWarning)
            data = anndata.read_h5ad(path)
    except MemoryError:
        raise
    except Exception as error:  # HDF5, and each part of the format, has errors of its own
        raise ValueError(f"{path} is not a whole .h5ad file: {error}") from None
    return read_anndata(data, selection, str(path))


def read_anndata(data: "AnnData", selection: Selection, name: str) -> RawTable:
    """Read the selected columns from `obs`, `X` and `obsm`, whose X_pca gives X_pca1, X_pca2, …."""
    check_size(name, data.n_obs)
    if data.isbacked:
        data = data.to_memory()
    index = data.obs_names.to_series()
    names = [_INDEX]
    if index.name is not None and index.name not in (_INDEX, *data.obs.columns):
        names.append(str(index.name))
    annotations = [*names, *map(str, data.obs.columns)]
    blocks = [_Block([alias], index.to_frame()) for alias in names]
    blocks.append(_Block(annotations[len(names) :], data.obs))
    x = data.X  # which a view builds anew at each access
    if x is not None:
        blocks.append(_Block(list(map(str, data.var_names)), x))
    blocks += _obsm_blocks(data, {normalize(x) for block in blocks for x in block.names})
    header = [column for block in blocks for column in block.names]

    positions = selection.locate(header, name)
    # Only the annotations count as other columns, as thousands of sparse genes would not fit.
    others = {key: i for key, i in positions.others.items() if i < len(annotations)}
    positions = positions._replace(others=others)
    columns: dict[int, pl.Series] = {}
    start = 0
    for block in blocks:
        inside = [i for i in positions.all if start <= i < start + len(block.names)]
        if inside:
            columns.update(zip(inside, block.columns([i - start for i in inside]), strict=True))
        start += len(block.names)
    return positions.table(name, (columns[i] for i in positions.all))


class _Block(NamedTuple):
    """Columns that are stored in one matrix."""

    names: list[str]
    matrix: Any  # a pandas frame, or a dense or a sparse array

    def columns(self, positions: list[int]) -> Iterable[pl.Series]:
        """Read columns all at once, because each slice of a sparse matrix passes over all of it."""
        if hasattr(self.matrix, "iloc"):
            return (from_pandas(self.matrix.iloc[:, position]) for position in positions)
        if sparse.issparse(self.matrix):
            values = self.matrix.asformat("csc" if self.matrix.format == "csc" else "csr")
            return map(from_numpy, values[:, positions].toarray(order="F").T)
        return map(from_numpy, np.asarray(self.matrix[:, positions]).T)


def _obsm_blocks(data: "AnnData", taken: set[str]) -> Iterator[_Block]:
    """Yield the arrays of `obsm` with numbered columns, and its frames by their names too."""
    matrices: dict[str, Any] = dict(data.obsm)
    for key, matrix in matrices.items():
        if getattr(matrix, "ndim", None) == 2 and hasattr(matrix, "shape"):
            names = [f"{key}{j + 1}" for j in range(matrix.shape[1])]
            taken.update(map(normalize, names))
            yield _Block(names, matrix)
    for key, matrix in matrices.items():
        if hasattr(matrix, "iloc"):
            # A protein often has the name of its gene.
            names = [f"{key}_{x}" if normalize(x) in taken else x for x in map(str, matrix.columns)]
            taken.update(map(normalize, names))
            yield _Block(names, matrix)


def write_h5ad(frame: pl.DataFrame, points: Sequence[str], file: BinaryIO) -> None:
    """Write a frame as AnnData, with the columns of the points in `X` and the rest in `obs`."""
    anndata = require_anndata()
    import pandas as pd

    columns = frame.to_dict()
    variables = [name for name in points if name in columns]
    x = None
    if variables:
        x = np.stack([columns.pop(name).to_numpy() for name in variables], 1)
    names = columns.pop(_INDEX, pl.Series(range(len(frame)))).cast(pl.String)
    obs = pd.DataFrame(
        {_check_obs_name(name): _obs_column(column) for name, column in columns.items()},
        index=pd.Index(names.to_list(), dtype=object),
    )
    var = pd.DataFrame(index=pd.Index(variables, dtype=object))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Observation names are not unique")
        draft = Path(folder, "draft.h5ad")
        anndata.AnnData(x, obs, var).write_h5ad(draft)
        file.write(draft.read_bytes())


def _obs_column(column: pl.Series) -> object:
    """Convert a column to numbers or categories, which `obs` can store."""
    import pandas as pd

    if column.dtype.is_decimal():
        column = column.cast(pl.Float64)
    if column.dtype.is_numeric() or (column.dtype == pl.Boolean and not column.has_nulls()):
        return column.to_numpy()
    text = column.cast(pl.String)
    categories = pd.Index(text.drop_nulls().unique().sort().to_list(), dtype=object)
    return pd.Categorical(text.to_list(), categories)


def _check_obs_name(name: str) -> str:
    """Return a column's name, or raise a `ValueError` if HDF5 cannot store it."""
    if "/" in name or name in (".", "_index"):
        raise ValueError(
            f"An .h5ad file cannot have a column {name!r} in its obs. Rename it, or write a "
            ".parquet file."
        )
    return name
