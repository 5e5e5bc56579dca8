"""What to learn: tasks, samplers of random measures, target functionals and data sets."""

from mtt.tasks._dataset import Dataset
from mtt.tasks._digits import digits
from mtt.tasks._samplers import GaussianMixtures, UniformBoxes
from mtt.tasks._sequences import teacher_forcing
from mtt.tasks._targets import (
    CDF,
    Density,
    EntropicMap,
    KernelIntegral,
    MeanShift,
    Quantile,
    Standardize,
    Whiten,
)
from mtt.tasks._task import Task

__all__ = [
    "CDF",
    "Dataset",
    "Density",
    "EntropicMap",
    "GaussianMixtures",
    "KernelIntegral",
    "MeanShift",
    "Quantile",
    "Standardize",
    "Task",
    "UniformBoxes",
    "Whiten",
    "digits",
    "teacher_forcing",
]
