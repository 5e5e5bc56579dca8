"""Measure-theoretic transformers in JAX.

The public interface is the names listed here, and those in the `__all__` of `mtt.discrete`,
`mtt.distributed`, `mtt.kernels`, `mtt.mixers`, `mtt.plot`, `mtt.sequence`, `mtt.sklearn`,
`mtt.tasks`, `mtt.testing` and `mtt.theory`.
"""

import importlib
from typing import TYPE_CHECKING

from mtt import discrete, distributed, kernels, mixers, plot, sequence, tasks, testing, theory
from mtt._util.version import __version__ as __version__
from mtt.evaluation import Report, evaluate
from mtt.kernels import attend
from mtt.maps import (
    MLP,
    Attention,
    Chain,
    Dropout,
    Flow,
    InContextMap,
    Mixer,
    Model,
    Pointwise,
    push_by_coreset,
)
from mtt.measure import Measure, mixture, stack
from mtt.models import (
    ContextFree,
    DeepSets,
    ErrorBars,
    FitDefaults,
    GeometricTransformer,
    Normal,
    Pushforward,
    Readout,
    Reweighting,
    Transformer,
)
from mtt.runs import Comparison, evaluate_table, fit_table, predict_table
from mtt.saving import load, register, save
from mtt.tables import read_table, write_table
from mtt.tasks import Dataset, Example, Task
from mtt.training import FitResult, FlowMatching, Progress, Supervised, fit, soap
from mtt.transport import (
    ConvergenceWarning,
    Coupling,
    compress,
    energy_distance,
    optimal_transport,
    sinkhorn_divergence,
    sliced_wasserstein,
    wasserstein,
)

__all__ = [
    "MLP",
    "Attention",
    "Chain",
    "Comparison",
    "ContextFree",
    "ConvergenceWarning",
    "Coupling",
    "Dataset",
    "DeepSets",
    "Dropout",
    "ErrorBars",
    "Example",
    "FitDefaults",
    "FitResult",
    "Flow",
    "FlowMatching",
    "GeometricTransformer",
    "InContextMap",
    "Measure",
    "Mixer",
    "Model",
    "Normal",
    "Pointwise",
    "Progress",
    "Pushforward",
    "Readout",
    "Report",
    "Reweighting",
    "Supervised",
    "Task",
    "Transformer",
    "attend",
    "compress",
    "discrete",
    "distributed",
    "energy_distance",
    "evaluate",
    "evaluate_table",
    "fit",
    "fit_table",
    "kernels",
    "load",
    "mixers",
    "mixture",
    "optimal_transport",
    "plot",
    "predict_table",
    "push_by_coreset",
    "read_table",
    "register",
    "save",
    "sequence",
    "sinkhorn_divergence",
    "sliced_wasserstein",
    "soap",
    "stack",
    "tasks",
    "testing",
    "theory",
    "wasserstein",
    "write_table",
]

# It is slow to load. And in `__all__`, it would replace a user's `sklearn` on `from mtt import *`.
if TYPE_CHECKING:
    from mtt import sklearn as sklearn
else:

    def __getattr__(name: str) -> object:
        if name != "sklearn":
            raise AttributeError(f"module 'mtt' has no attribute {name!r}")
        return importlib.import_module("mtt.sklearn")
