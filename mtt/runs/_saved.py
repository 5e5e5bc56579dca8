"""The names under which this package's classes are pickled. They must never change."""

from mtt.runs._comparison import Comparison
from mtt.runs._plan import Plan
from mtt.runs._scale import Scale
from mtt.saving import add_pickled

add_pickled("Comparison", Comparison)
add_pickled("Plan", Plan)
add_pickled("Scale", Scale)
