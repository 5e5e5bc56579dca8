"""The checksum by which a run recognises its data, on any machine."""

import numpy as np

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
    arrays = [_as_bytes(repr(data.inputs.spellings))]
    for column, table in ((data.inputs, input_table), (data.y, target_table)):
        if table is not None and table.checksum is not None:
            arrays.append(_as_bytes(table.checksum()))
        elif isinstance(column, Groups):
            arrays += [column.starts, column.points, column.shares]
        else:
            arrays.append(column)
    if data.question.given or data.question.related:
        arrays += [data.given, data.families]
    return digest(arrays)


def _as_bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)
