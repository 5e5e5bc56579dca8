"""What to learn: tasks, samplers of random measures, target functions and data sets."""

from mtt.tasks import _saved as _saved
from mtt.tasks._causal import Causal
from mtt.tasks._columns import column_of as column_of
from mtt.tasks._columns import one_each as one_each
from mtt.tasks._columns import rows_of as rows_of
from mtt.tasks._dataset import Dataset
from mtt.tasks._digits import digits
from mtt.tasks._example import Example
from mtt.tasks._example import by_atoms as by_atoms
from mtt.tasks._example import is_measure as is_measure
from mtt.tasks._example import with_harmless_padding as with_harmless_padding
from mtt.tasks._exploring import corners as corners
from mtt.tasks._functions import MeasureFunction as MeasureFunction
from mtt.tasks._functions import under_condition as under_condition
from mtt.tasks._labelling import label as label
from mtt.tasks._moving import Moving
from mtt.tasks._samplers import GaussianMixtures, UniformBoxes
from mtt.tasks._sequences import teacher_forcing
from mtt.tasks._snapshots import Snapshot as Snapshot
from mtt.tasks._snapshots import TimeCourse as TimeCourse
from mtt.tasks._snapshots import snapshots as snapshots
from mtt.tasks._snapshots import time_courses as time_courses
from mtt.tasks._storage import generator_for as generator_for
from mtt.tasks._targets import (
    CDF,
    Density,
    EntropicMap,
    KernelIntegral,
    MeanShift,
    Quantile,
    Standardize,
    Target,
    Whiten,
)
from mtt.tasks._task import Task

__all__ = [
    "CDF",
    "Causal",
    "Dataset",
    "Density",
    "EntropicMap",
    "Example",
    "GaussianMixtures",
    "KernelIntegral",
    "MeanShift",
    "Moving",
    "Quantile",
    "Standardize",
    "Target",
    "Task",
    "UniformBoxes",
    "Whiten",
    "digits",
    "teacher_forcing",
]
