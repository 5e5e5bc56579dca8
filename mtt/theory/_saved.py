"""The names under which this package's classes are saved and pickled. They must never change."""

from mtt.saving import add_saved
from mtt.theory._algebra import Expression
from mtt.theory._circuit import squared_relu
from mtt.theory._compiled import Compiled

add_saved("Compiled", Compiled, "layers grid_error")
add_saved("Expression", Expression, "in_dim out_dim terms factors")
add_saved("mtt.squared_relu", squared_relu)
