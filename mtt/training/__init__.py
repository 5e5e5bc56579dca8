"""`fit`, its objectives and optimisers, and resuming."""

from mtt.training import _saved as _saved
from mtt.training._checkpoints import ForeignCheckpoint
from mtt.training._fit import fit
from mtt.training._flow_matching import FlowMatching
from mtt.training._history import History, validation_losses
from mtt.training._loop import checkpoint_period
from mtt.training._measure_losses import Scalar, sample_loss, squared_wasserstein
from mtt.training._objectives import Supervised
from mtt.training._result import FitResult, Progress
from mtt.training._snapshot_matching import SnapshotMatching
from mtt.training._soap import soap

__all__ = [
    "FitResult",
    "FlowMatching",
    "ForeignCheckpoint",
    "History",
    "Progress",
    "Scalar",
    "SnapshotMatching",
    "Supervised",
    "checkpoint_period",
    "fit",
    "sample_loss",
    "soap",
    "squared_wasserstein",
    "validation_losses",
]
