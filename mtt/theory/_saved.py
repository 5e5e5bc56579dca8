"""The names under which this package's classes are saved and pickled. They must never change."""

from mtt.saving import add_pickled, add_saved
from mtt.theory._algebra import Expression
from mtt.theory._bounds import Verdict
from mtt.theory._circuit import squared_relu
from mtt.theory._compiled import Compiled
from mtt.theory._gaussian import Gaussian
from mtt.theory._inversion import Probe, Recovered
from mtt.theory._lipschitz_search import Steepest

add_saved("Compiled", Compiled, "layers grid_error")
add_saved("Expression", Expression, "in_dim out_dim terms factors")
add_saved("mtt.squared_relu", squared_relu)

add_pickled("Gaussian", Gaussian)
add_pickled("Probe", Probe)
add_pickled("Recovered", Recovered)
add_pickled("Steepest", Steepest)
add_pickled("Verdict", Verdict)
