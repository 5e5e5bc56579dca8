"""The names under which this package's classes are pickled. They must never change."""

from mtt.saving import add_pickled
from mtt.tasks._causal import Causal
from mtt.tasks._dataset import Dataset
from mtt.tasks._example import Example
from mtt.tasks._moving import Moving
from mtt.tasks._samplers import GaussianMixtures, UniformBoxes
from mtt.tasks._snapshots import Snapshot, TimeCourse
from mtt.tasks._storage import StoredExamples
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

add_pickled("Dataset", Dataset, version=2)
add_pickled("StoredExamples", StoredExamples)
add_pickled("Example", Example)
add_pickled("Snapshot", Snapshot)
add_pickled("Task", Task)
add_pickled("Causal", Causal)
add_pickled("Moving", Moving)
add_pickled("GaussianMixtures", GaussianMixtures)
add_pickled("UniformBoxes", UniformBoxes)
add_pickled("CDF", CDF)
add_pickled("Density", Density)
add_pickled("EntropicMap", EntropicMap)
add_pickled("KernelIntegral", KernelIntegral)
add_pickled("MeanShift", MeanShift)
add_pickled("Quantile", Quantile)
add_pickled("Standardize", Standardize)
add_pickled("Whiten", Whiten)
add_pickled("TimeCourse", TimeCourse)
