"""The names under which this package's classes are pickled. They must never change."""

from mtt.saving import add_pickled
from mtt.training._flow_matching import FlowMatching
from mtt.training._objectives import Supervised
from mtt.training._result import FitResult
from mtt.training._snapshot_matching import SnapshotMatching

# Without the optimiser's state, whose functions would not pickle.
add_pickled("FitResult", FitResult, "model history stopped best")
add_pickled("Supervised", Supervised)
add_pickled("FlowMatching", FlowMatching, version=2)  # 1 had no unbalanced, and takes its default
add_pickled("SnapshotMatching", SnapshotMatching)
