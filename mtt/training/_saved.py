"""The names under which this package's classes are pickled. They must never change."""

from mtt.saving import add_pickled
from mtt.training._flow_matching import FlowMatching
from mtt.training._objectives import Supervised
from mtt.training._result import FitResult

# Without the optimiser's state, whose functions would not pickle.
add_pickled("FitResult", FitResult, "model history stopped best")
add_pickled("Supervised", Supervised)
add_pickled("FlowMatching", FlowMatching)
