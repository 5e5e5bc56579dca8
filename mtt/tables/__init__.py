"""Reads a long table, which has a row for each atom, as measures, and writes measures back.

Reading has three steps, which `read_table` runs in order:

1. `read_columns` finds the named columns in a file or a frame, and returns a `RawTable`. Each
   format has its own reader: `_csv`, `_excel`, `_frames`, `_anndata` and `_fcs`.
2. `parse_numbers` turns columns into finite numbers.
3. `Groups.from_table` sorts the rows by their keys, which gives a measure for each group.
"""

from mtt.tables import _column_names as column_names
from mtt.tables import _saved as _saved
from mtt.tables._anndata import is_anndata
from mtt.tables._anndata_output import Cells
from mtt.tables._column_names import Names
from mtt.tables._cytometry import Compensation, check_cytometry_options
from mtt.tables._groups import Columns, Groups
from mtt.tables._keys import Key, canonical_spelling, fuzzy_keys
from mtt.tables._numbers import is_number, parse_numbers
from mtt.tables._raw_table import RawTable
from mtt.tables._read import read_columns, read_table, source_files
from mtt.tables._write import check_output_path, write_frame, write_table

__all__ = [
    "Cells",
    "Columns",
    "Compensation",
    "Groups",
    "Key",
    "Names",
    "RawTable",
    "canonical_spelling",
    "check_cytometry_options",
    "check_output_path",
    "column_names",
    "fuzzy_keys",
    "is_anndata",
    "is_number",
    "parse_numbers",
    "read_columns",
    "read_table",
    "source_files",
    "write_frame",
    "write_table",
]
