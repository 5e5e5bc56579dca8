"""The names under which this package's classes are pickled. They must never change."""

from mtt.saving import add_pickled
from mtt.tables._groups import Columns, Groups

add_pickled("Groups", Groups)
add_pickled("Columns", Columns, version=3)  # 1 had no space and 2 no matrix, which have defaults
