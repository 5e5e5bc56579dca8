"""The parts of an AnnData, as blocks of named columns that stand side by side in one table."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl
from scipy import sparse

from mtt._util import Matrix, dense, is_sparse, listed
from mtt.tables._column_names import normalize
from mtt.tables._frames import from_numpy, from_pandas

if TYPE_CHECKING:
    from anndata import AnnData

INDEX = "obs_names"


class Block(NamedTuple):
    """Columns that are stored in one matrix."""

    key: str  # where the AnnData keeps it, such as "obsm/X_pca"
    names: list[str]
    matrix: Any  # a pandas frame, or a dense or a sparse array

    def columns(self, positions: list[int]) -> Iterable[pl.Series]:
        """Read columns all at once, because each slice of a sparse matrix passes over all of it."""
        if hasattr(self.matrix, "iloc"):
            return (from_pandas(self.matrix.iloc[:, position]) for position in positions)
        return map(from_numpy, dense(self.part(positions)).T.copy())

    def part(self, positions: list[int]) -> Matrix:
        """Return some columns of an array. All of them, in order, are not copied."""
        matrix = sparse.csr_array(self.matrix) if is_sparse(self.matrix) else dense(self.matrix)
        return matrix if positions == list(range(len(self.names))) else matrix[:, positions]


def header_of(blocks: list[Block]) -> list[str]:
    """Return the names of all the columns."""
    return [name for block in blocks for name in block.names]


def by_block(blocks: list[Block], positions: list[int]) -> Iterator[tuple[Block, dict[int, int]]]:
    """Yield each block that is needed, and for each index into `positions` its own position."""
    start = 0
    for block in blocks:
        end = start + len(block.names)
        if inside := {i: at - start for i, at in enumerate(positions) if start <= at < end}:
            yield block, inside
        start = end


def read_places(places: Iterable[tuple[Block, dict[int, int]]]) -> list[pl.Series]:
    """Read what `by_block` found, in the order in which it was asked for."""
    columns: dict[int, pl.Series] = {}
    for block, inside in places:
        columns.update(zip(inside, block.columns(list(inside.values())), strict=True))
    return [columns[i] for i in range(len(columns))]


def obs_blocks(data: "AnnData") -> list[Block]:
    """Return the index under each of its names, and then the columns of `obs`."""
    index, aliases = data.obs_names.to_series(), [INDEX]
    if index.name is not None and index.name not in (INDEX, *data.obs.columns):
        aliases.append(str(index.name))
    indices = [Block("obs", [alias], index.to_frame()) for alias in aliases]
    return [*indices, Block("obs", list(map(str, data.obs.columns)), data.obs)]


def variable_blocks(data: "AnnData", key: str | None, name: str) -> list[Block]:
    """Return the variables, from the layer that `key` names or else from `X`, if there is one."""
    kind, _, layer = (key or "").partition("/")
    if kind != "layers":
        key, matrix = "X", data.X  # which a view builds anew at each access
    elif layer in data.layers:
        matrix = data.layers[layer]
    else:
        layers = [x for x in data.layers if x]  # later versions list X too, as None
        raise ValueError(f"{name} has no layer {layer!r}. Its layers are [{listed(layers)}].")
    assert key is not None
    return [] if matrix is None else [Block(key, list(map(str, data.var_names)), matrix)]


def obsm_blocks(data: "AnnData", taken: set[str]) -> Iterator[Block]:
    """Yield the arrays of `obsm` with numbered columns, and its frames by their names too."""
    matrices: dict[str, Any] = dict(data.obsm)
    for key, matrix in matrices.items():
        if getattr(matrix, "ndim", None) == 2 and hasattr(matrix, "shape"):
            names = [f"{key}{j + 1}" for j in range(matrix.shape[1])]
            taken.update(map(normalize, names))
            yield Block("" if hasattr(matrix, "iloc") else f"obsm/{key}", names, matrix)
    for key, matrix in matrices.items():
        if hasattr(matrix, "iloc"):
            # A protein often has the name of its gene.
            names = [f"{key}_{x}" if normalize(x) in taken else x for x in map(str, matrix.columns)]
            taken.update(map(normalize, names))
            yield Block(f"obsm/{key}", names, matrix)
