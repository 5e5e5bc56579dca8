"""The checksum by which a run recognises its data, on any machine."""

import numpy as np

from mtt._util import Matrix, is_sparse
from mtt.runs._data import Data
from mtt.saving import digest
from mtt.tables import Groups, RawTable


def checksum_of(
    data: Data, input_table: RawTable | None = None, target_table: RawTable | None = None
) -> str:
    """Return a checksum of the examples.

    Take it before `arcsinh`, whose last bits depend on the processor. So do those of an FCS file's
    values, and therefore such a table's own checksum stands for its numbers.
    """
    # A group is listed once for each of its targets, unless that would copy a sparse matrix.
    is_repeated = len(data.owners) > len(data.groups) and not is_sparse(data.groups.points)
    inputs = data.groups.take(data.owners) if is_repeated else data.groups
    arrays = [_as_bytes(repr(inputs.spellings))]
    for column, table in ((inputs, input_table), (data.y, target_table)):
        if table is not None and table.checksum is not None:
            arrays.append(_as_bytes(table.checksum()))
        elif isinstance(column, Groups):
            arrays += [column.starts, *_parts(column.points), column.shares]
        else:
            arrays.append(column)
    if data.question.given or data.question.related:
        arrays += [data.given, data.families]
    return digest(arrays)


def _parts(points: Matrix) -> list[np.ndarray]:
    return [points.data, points.indices, points.indptr] if is_sparse(points) else [points]


def _as_bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)
