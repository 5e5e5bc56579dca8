"""Long tables, with a row for each atom, as measures."""

from mtt.tables import _saved as _saved
from mtt.tables._arcsinh import checked_cofactor, compressed, expanded
from mtt.tables._cells import Cells
from mtt.tables._compensation import Compensation, checked_compensation
from mtt.tables._grouping import grouped
from mtt.tables._groups import Columns, Groups, Key
from mtt.tables._keys import likenesses, standard_spelling
from mtt.tables._names import (
    NUMBER,
    Names,
    check_distinct,
    folded,
    free_name,
    listed,
    locate,
    names_of,
)
from mtt.tables._numbers import are_numbers, numbers
from mtt.tables._output import check_path, frame_of, key_columns, long_frame, write_frame
from mtt.tables._sources import files_of, read_cells
from mtt.tables._table import read_table, write_table

__all__ = [
    "NUMBER",
    "Cells",
    "Columns",
    "Compensation",
    "Groups",
    "Key",
    "Names",
    "are_numbers",
    "check_distinct",
    "check_path",
    "checked_cofactor",
    "checked_compensation",
    "compressed",
    "expanded",
    "files_of",
    "folded",
    "frame_of",
    "free_name",
    "grouped",
    "key_columns",
    "likenesses",
    "listed",
    "locate",
    "long_frame",
    "names_of",
    "numbers",
    "read_cells",
    "read_table",
    "standard_spelling",
    "write_frame",
    "write_table",
]
