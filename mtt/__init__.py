"""Measure-theoretic transformers in JAX.

The public interface is the names listed here, and those in the `__all__` of `mtt.discrete`,
`mtt.distributed`, `mtt.kernels`, `mtt.mixers`, `mtt.plot`, `mtt.sequence`, `mtt.sklearn`,
`mtt.tasks`, `mtt.testing` and `mtt.theory`.
"""

import importlib
from typing import TYPE_CHECKING

from mtt import discrete, distributed, kernels, mixers, plot, sequence, tasks, testing, theory
from mtt._util import __version__ as __version__
from mtt.estimation import Density, DensityNetwork, density, mutual_information
from mtt.evaluation import Prediction, Report, evaluate, relative_l2
from mtt.kernels import attend
from mtt.maps import (
    MLP,
    Attention,
    Chain,
    Dropout,
    FitDefaults,
    Flow,
    InContextMap,
    LearntNoise,
    Mixer,
    Model,
    Pointwise,
    Population,
    Reweighting,
    Split,
    Units,
    attention_weights,
    push_by_coreset,
)
from mtt.measure import Geometry, Measure, jit, mixture, quadrature, stack
from mtt.models import (
    Block,
    ContextFree,
    DeepSets,
    EquivariantTransformer,
    ErrorBars,
    GeometricTransformer,
    Head,
    Normal,
    Pushforward,
    Readout,
    Residual,
    Transformer,
)
from mtt.saving import load, register, save, upgrade_pickle
from mtt.tasks import Dataset, Example, Snapshot, Task, snapshots
from mtt.training import FitResult, FlowMatching, Progress, SnapshotMatching, Supervised, fit, soap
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
    "Block",
    "Chain",
    "Comparison",
    "ContextFree",
    "ConvergenceWarning",
    "Coupling",
    "Dataset",
    "DeepSets",
    "Density",
    "DensityNetwork",
    "Dropout",
    "EquivariantTransformer",
    "ErrorBars",
    "Example",
    "FitDefaults",
    "FitResult",
    "Flow",
    "FlowMatching",
    "GeometricTransformer",
    "Geometry",
    "Head",
    "InContextMap",
    "LearntNoise",
    "Measure",
    "Mixer",
    "Model",
    "Normal",
    "Pointwise",
    "Population",
    "Prediction",
    "Progress",
    "Pushforward",
    "Readout",
    "Report",
    "Residual",
    "Reweighting",
    "Snapshot",
    "SnapshotMatching",
    "Split",
    "Supervised",
    "Task",
    "Transformer",
    "Units",
    "attend",
    "attention_weights",
    "compress",
    "density",
    "discrete",
    "distributed",
    "energy_distance",
    "evaluate",
    "evaluate_table",
    "fit",
    "fit_table",
    "jit",
    "kernels",
    "load",
    "mixers",
    "mixture",
    "mutual_information",
    "optimal_transport",
    "plot",
    "predict_table",
    "push_by_coreset",
    "quadrature",
    "read_table",
    "register",
    "relative_l2",
    "save",
    "sequence",
    "sinkhorn_divergence",
    "sliced_wasserstein",
    "snapshots",
    "soap",
    "stack",
    "tasks",
    "testing",
    "theory",
    "upgrade_pickle",
    "wasserstein",
    "write_table",
]

# These need polars or scikit-learn, which are slow to import, so they load on first use.
# `sklearn` is not in `__all__`, where it would replace a user's own on `from mtt import *`.
_PACKAGE_OF = {
    "Comparison": "sklearn",
    "evaluate_table": "runs",
    "fit_table": "runs",
    "predict_table": "runs",
    "read_table": "tables",
    "write_table": "tables",
}

if TYPE_CHECKING:
    from mtt import sklearn as sklearn
    from mtt.runs import evaluate_table, fit_table, predict_table
    from mtt.sklearn import Comparison
    from mtt.tables import read_table, write_table
else:

    def __getattr__(name: str) -> object:
        if name == "sklearn":
            return importlib.import_module("mtt.sklearn")
        if name in _PACKAGE_OF:
            return getattr(importlib.import_module(f"mtt.{_PACKAGE_OF[name]}"), name)
        raise AttributeError(f"module 'mtt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
