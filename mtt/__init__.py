"""Measure-theoretic transformers in JAX.

The public interface is the names listed here, and those in the `__all__` of `mtt.discrete`,
`mtt.distributed`, `mtt.kernels`, `mtt.plot`, `mtt.sequence`, `mtt.tasks` and `mtt.theory`.
"""

import importlib.metadata

from mtt import discrete, distributed, kernels, plot, sequence, tasks, theory
from mtt.evaluation import Report, evaluate
from mtt.kernels import attend
from mtt.maps import MLP, Attention, Chain, Dropout, InContextMap, Model, Pointwise
from mtt.measure import Measure, mixture, stack
from mtt.models import ContextFree, DeepSets, Pushforward, Readout, Reweighting, Transformer
from mtt.runs import Comparison, evaluate_table, fit_table, predict_table
from mtt.saving import load, save
from mtt.tables import read_table, write_table
from mtt.tasks import Dataset, Task
from mtt.training import FitResult, fit
from mtt.transport import (
    ConvergenceWarning,
    compress,
    sinkhorn_divergence,
    sliced_wasserstein,
    wasserstein,
)

__version__ = importlib.metadata.version("mtt")

__all__ = [
    "MLP",
    "Attention",
    "Chain",
    "Comparison",
    "ContextFree",
    "ConvergenceWarning",
    "Dataset",
    "DeepSets",
    "Dropout",
    "FitResult",
    "InContextMap",
    "Measure",
    "Model",
    "Pointwise",
    "Pushforward",
    "Readout",
    "Report",
    "Reweighting",
    "Task",
    "Transformer",
    "attend",
    "compress",
    "discrete",
    "distributed",
    "evaluate",
    "evaluate_table",
    "fit",
    "fit_table",
    "kernels",
    "load",
    "mixture",
    "plot",
    "predict_table",
    "read_table",
    "save",
    "sequence",
    "sinkhorn_divergence",
    "sliced_wasserstein",
    "stack",
    "tasks",
    "theory",
    "wasserstein",
    "write_table",
]
