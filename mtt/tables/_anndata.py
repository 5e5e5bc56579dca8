"""Reads AnnData as a table, with a row for each observation."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from mtt._util import MANY_COLUMNS, Matrix, dense, is_sparse, listed, require, stored_values
from mtt.tables._anndata_blocks import (
    Block,
    by_block,
    header_of,
    obs_blocks,
    obsm_blocks,
    read_places,
    variable_blocks,
)
from mtt.tables._column_names import find, is_pattern, matching, normalize
from mtt.tables._raw_table import Annotations, Expansions, RawTable, check_size
from mtt.tables._selection import Selection, expanded

if TYPE_CHECKING:
    from anndata import AnnData


def require_anndata() -> ModuleType:
    """Import anndata, or raise an error that says how to install it."""
    return require("anndata", "An .h5ad file or a .zarr folder", "anndata")


def is_anndata(source: object) -> TypeGuard["AnnData"]:
    """Return whether this is an AnnData. If it is, its package has been imported already."""
    return isinstance(source, getattr(sys.modules.get("anndata"), "AnnData", ()))


def is_zarr(path: Path) -> bool:
    """Return whether this is a Zarr folder, by its name or by its index in either version."""
    has_index = any((path / index).is_file() for index in ("zarr.json", ".zgroup"))
    return has_index or (path.is_dir() and path.suffix.lower() == ".zarr")


def read_stored(path: Path, selection: Selection) -> RawTable:
    """Read an `.h5ad` file or a Zarr folder into memory, and select as `read_anndata` does."""
    anndata = require_anndata()
    read, kind, files = anndata.read_h5ad, ".h5ad file", [path]
    if path.is_dir():
        read, kind, files = anndata.read_zarr, "AnnData in Zarr", path.rglob("*")
    check_size(str(path), size=sum(file.stat().st_size for file in files))
    try:
        with warnings.catch_warnings():
            # Neither bears on the values. A repeated name is refused if it is asked for.
            warnings.filterwarnings("ignore", "(Observation|Variable) names are not unique")
            warnings.filterwarnings("ignore", category=anndata.OldFormatWarning)
            data = read(path)
    except MemoryError:
        raise
    except Exception as error:  # the storage, and each part of the format, has errors of its own
        raise ValueError(f"{path} is not a whole {kind}: {error}") from None
    return read_anndata(data, selection, str(path))


def read_anndata(data: "AnnData", selection: Selection, name: str) -> RawTable:
    """Read the selected columns from `obs`, `X` and `obsm`, whose X_pca gives X_pca1, X_pca2, …."""
    check_size(name, data.n_obs)
    if data.isbacked:
        data = data.to_memory()
    annotations = obs_blocks(data)
    key = selection.matrix or _matrix_named(data, selection.points, annotations)
    variables = variable_blocks(data, key, name)
    taken = {normalize(x) for block in [*annotations, *variables] for x in block.names}
    embeddings = list(obsm_blocks(data, taken))
    blocks = [*annotations, *variables, *embeddings]

    # The points of a named matrix are looked for in it alone, as `obs` may repeat a gene's name.
    homes = [block for block in [*variables, *embeddings] if block.key == key][:1] or blocks
    expansions = _wholes(selection, homes if key else [], embeddings, annotations)
    unexpanded = [point for point in selection.points if point not in expansions]
    expansions |= selection._replace(points=unexpanded).expansions(header_of(homes), name)
    points = expanded(selection.points, expansions)
    _check_variables_differ(data, points, name)
    places = list(by_block(homes, find(points, header_of(homes), name)))

    point_names = set(selection.points)
    rest = [column for column in selection.required if column not in point_names]
    table = _other_columns(blocks, annotations, selection._replace(required=rest, points=()), name)
    point_names = set(map(normalize, points))
    others = {x: cells for x, cells in table.others.items() if normalize(x) not in point_names}
    table = replace(table, others=others, expansions=expansions)
    if not points:
        return table

    (block, positions), is_one_block = places[0], len(places) == 1
    own = list(positions.values())
    var = data.var.iloc[own] if is_one_block and variables and block is variables[0] else None
    described = Annotations(data.obs, var, key, is_one_block and is_sparse(block.matrix))  # pyright: ignore[reportArgumentType]
    if is_one_block and len(points) >= MANY_COLUMNS and not hasattr(block.matrix, "iloc"):
        matrix = _finite(block.part(own), points, table)
        return replace(table, points=matrix, annotations=described)
    columns = dict(zip(points, read_places(places), strict=True))
    return replace(table, columns=columns | table.columns, annotations=described)


def _other_columns(
    blocks: list[Block], annotations: list[Block], selection: Selection, name: str
) -> RawTable:
    """Only the annotations count as unused columns, as thousands of sparse genes would not fit."""
    positions, count = selection.locate(header_of(blocks), name), len(header_of(annotations))
    positions = positions._replace(others={x: i for x, i in positions.others.items() if i < count})
    return positions.table(name, read_places(by_block(blocks, positions.all)))


def _matrix_named(data: "AnnData", points: Sequence[str], annotations: list[Block]) -> str | None:
    """Return the key of the one matrix that the points ask for, if they do."""
    variables = list(map(str, data.var_names))
    if points and all(is_pattern(point) and matching(point, variables) for point in points):
        return "X"
    if len(points) != 1 or points[0] in header_of(annotations):
        return None
    keys = {x: f"{part}/{x}" for part in ("obsm", "layers") for x in getattr(data, part) if x}
    keys |= {key: key for key in ["X", *keys.values()]}
    return None if points[0] in variables else keys.get(points[0])


def _wholes(
    selection: Selection, named: list[Block], embeddings: list[Block], annotations: list[Block]
) -> Expansions:
    """Return the columns for each of the points that is a matrix's name, and no column's."""
    columns = {*header_of(annotations), *header_of(named)}
    wholes = {
        alias: tuple(block.names)
        for block in [*embeddings, *named[:1]]
        for alias in (block.key, block.key.rpartition("/")[2])
    }
    return {x: wholes[x] for x in selection.points if x in wholes and x not in columns}


def _check_variables_differ(data: "AnnData", points: Sequence[str], name: str) -> None:
    """Refuse points whose names cannot be told apart, since they are matched by name."""
    repeated = set(map(str, data.var_names[data.var_names.duplicated()])).intersection(points)
    if repeated:
        raise ValueError(
            f"{name} has several variables of one name: {listed(sorted(repeated), 5)}. Rename "
            "them, as var_names_make_unique() does."
        )


def _finite(matrix: Matrix, names: Sequence[str], table: RawTable) -> Matrix:
    """Return a matrix in floating point, or name the first cell that is not a finite number."""
    if matrix.dtype not in (np.float32, np.float64):
        matrix = matrix.astype(np.promote_types(matrix.dtype, np.float32))
    if np.isfinite(stored_values(matrix)).all():
        return matrix
    with np.errstate(invalid="ignore"):
        row = int(np.isfinite(matrix.sum(1)).argmin())
    column = int(np.isfinite(dense(matrix[[row]])).argmin())
    raise table.error(
        row, names[column], "the cell is NaN or infinite. Fill it, or remove the row."
    )
