"""Makes an AnnData, in memory or in a file, from a matrix that comes a block of rows at a time."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Float, Int
from scipy import sparse

from mtt._util import replacing
from mtt.tables._anndata import require_anndata
from mtt.tables._anndata_blocks import INDEX
from mtt.tables._column_names import normalize
from mtt.tables._raw_table import Annotations

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

Blocks = Callable[[], Iterable[Float[np.ndarray, "rows columns"]]]


class Cells(NamedTuple):
    """An AnnData whose matrix has not been computed yet.

    Attributes:
        obs: The annotations of the rows.
        var: Those of the columns.
        blocks: Yields the rows of `X`, in order.
        matrix: A layer or an entry of `obsm` that is to hold `X` too, as in "layers/counts".
        is_sparse: Whether to store `X` as a sparse matrix.
    """

    obs: "pd.DataFrame"
    var: "pd.DataFrame"
    blocks: Blocks
    matrix: str | None = None
    is_sparse: bool = False

    @classmethod
    def of_frame(cls, frame: pl.DataFrame, points: Sequence[str]) -> "Cells":
        """Put the columns of the points in `X`, and the rest in `obs`."""
        columns = frame.to_dict()
        variables = [name for name in points if name in columns]
        x = [columns.pop(name).to_numpy() for name in variables]
        names = columns.pop(INDEX, pl.Series(range(len(frame)))).cast(pl.String)
        obs = _with_columns(_indexed(names.to_list()), columns)
        return cls(obs, _indexed(variables), lambda: [np.stack(x, 1)] if x else [])

    @classmethod
    def like(
        cls,
        source: Annotations,
        rows: Int[np.ndarray, " n"],
        changed: Mapping[str, pl.Series],
        points: Sequence[str],
        blocks: Blocks,
    ) -> "Cells":
        """Take the annotations from some rows of another AnnData, with some columns changed."""
        obs = source.obs.iloc[rows].copy()
        spellings = {normalize(str(name)): name for name in obs.columns}
        changed = {
            name if name in obs else spellings.get(normalize(name), name): column
            for name, column in changed.items()
        }
        obs = _with_columns(obs, changed)
        obs.index = require_anndata().utils.make_index_unique(obs.index)
        var = _indexed(points) if source.var is None else source.var.copy()
        return cls(obs, var, blocks, source.matrix, source.is_sparse)

    def in_memory(self) -> "AnnData":
        """Return the AnnData."""
        data = self._annotated()
        if self.is_sparse:
            data.X = sparse.vstack(list(map(sparse.csr_matrix, self.blocks())), "csr")
        else:
            data.X = np.concatenate(list(self.blocks()))
        if self.matrix not in (None, "X"):
            part, _, name = str(self.matrix).partition("/")
            getattr(data, part)[name] = data.X.copy()  # pyright: ignore[reportOptionalMemberAccess]
        return data

    def write(self, path: Path) -> None:
        """Write an `.h5ad` file, which is replaced in one step, a block at a time."""
        data = self._annotated()
        import h5py

        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            with _ignoring_repeated_names():
                data.write_h5ad(draft.name)
            with h5py.File(draft.name, "r+") as file:
                if self.is_sparse:
                    _write_sparse(file, self.blocks())
                else:
                    _write_dense(file, self.blocks(), data.shape)
                if self.matrix not in (None, "X"):
                    file[self.matrix] = file["X"]  # a link, which takes no space

    def _annotated(self) -> "AnnData":
        with _ignoring_repeated_names():
            return require_anndata().AnnData(obs=self.obs, var=self.var)


def _write_sparse(file: Any, blocks: Iterable[np.ndarray]) -> None:
    io = require_anndata().io
    for block in map(sparse.csr_matrix, blocks):
        if "X" in file:
            io.sparse_dataset(file["X"]).append(block)
        else:  # the whole may have more than 2³¹ entries
            io.write_elem(file, "X", block, dataset_kwargs={"indptr_dtype": np.int64})


def _write_dense(file: Any, blocks: Iterable[np.ndarray], shape: tuple[int, int]) -> None:
    start = 0
    for block in blocks:
        x = file.require_dataset("X", shape, block.dtype)
        x.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
        x[start : start + len(block)] = block
        start += len(block)


@contextlib.contextmanager
def _ignoring_repeated_names() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Observation names are not unique")
        yield


def _indexed(names: Sequence[str]) -> "pd.DataFrame":
    """Return a frame with these names for its rows, and no columns."""
    require_anndata()
    import pandas as pd

    return pd.DataFrame(index=pd.Index(list(names), dtype=object))


def _with_columns(obs: "pd.DataFrame", columns: Mapping[str, pl.Series]) -> "pd.DataFrame":
    for name, column in columns.items():
        obs[_check_obs_name(name)] = _obs_column(column)
    return obs


def _obs_column(column: pl.Series) -> Any:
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
