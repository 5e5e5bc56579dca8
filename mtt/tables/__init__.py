"""Long tables, with a row for each atom, as measures."""

from mtt.tables._table import read_table, write_table

__all__ = ["read_table", "write_table"]
