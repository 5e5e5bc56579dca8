"""The populations that `MeasureDynamics` learns from, and the form of a prediction."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from mtt.sklearn._data._arguments import samples_of, with_columns
from mtt.sklearn._data._samples import Atoms, Samples
from mtt.tasks import TimeCourse, time_courses

Times = Float[np.ndarray, " times"]

_MOST_COLUMNS = 499
_COLLAPSED = 0.99  # the share of the weight on one atom


class Courses(NamedTuple):
    """Populations at several times.

    Attributes:
        each: A time course for each population, whose samples are `Atoms`.
        names: What a message or a figure calls each.
        families: Equal numbers for those that must be held out together.
        columns: The names of the columns, if they have any.
    """

    each: list[TimeCourse]
    names: list[str]
    families: np.ndarray
    columns: tuple[str, ...] | None

    @property
    def samples(self) -> Samples:
        """All the snapshots, one population after another."""
        pairs = zip(self.names, self.each, strict=True)
        keys = [title(name, t) for name, course in pairs for t in course.times]
        return Samples([x for course in self.each for x in course.samples], keys, self.columns)

    @property
    def has_masses(self) -> bool:
        """Whether the total masses are known."""
        return self.each[0].log_masses is not None

    def checked(self) -> "Courses":
        """Refuse a snapshot of many atoms of which only one counts."""
        samples = self.samples
        for key, atoms in zip(samples.keys, samples.groups, strict=True):
            if is_collapsed(atoms.weights):
                raise ValueError(
                    f"In the sample of {key}, the weights have collapsed onto one atom, which "
                    f"holds {atoms.weights.max():.1%} of the mass. Are they all in one unit?"
                )
        return self

    def with_samples(self, samples: Iterable[Atoms]) -> "Courses":
        """Replace the snapshots, which come in the order of `samples`."""
        rest = iter(samples)
        each = [x._replace(samples=list(itertools.islice(rest, len(x.times)))) for x in self.each]
        return self._replace(each=each)


class Outlook(NamedTuple):
    """What becomes of each atom of a sample, and of the total mass, at some times."""

    points: Float[np.ndarray, "times n d"]
    weights: Float[np.ndarray, "times n"]  # which sum to 1 at each time
    log_masses: Times

    @classmethod
    def unchanged(cls, x: Atoms, count: int) -> "Outlook":
        """Return the outlook in which nothing happens, at so many times."""
        points, weights = (np.repeat(part[None], count, 0) for part in x)
        return cls(points, weights, np.zeros(count))

    @property
    def samples(self) -> list[Atoms]:
        """The measure at each time."""
        return list(map(Atoms, self.points, self.weights))

    def continue_with(self, later: "Outlook", is_later: np.ndarray) -> None:
        """At the later times, which so far hold a handover, put what becomes of that."""
        self.points[is_later], self.weights[is_later] = later.points, later.weights
        self.log_masses[is_later] += later.log_masses


def title(population: str, time: float) -> str:
    """Name a snapshot."""
    return f"{population} at {time:.12g}" if population else f"time {time:.12g}"


def courses_of(series: Any, times: Any, masses: Any, groups: Any) -> Courses:
    """Check the arguments of `MeasureDynamics.fit`."""
    each = time_courses(series, times, masses)
    if groups is not None and np.shape(groups) != (len(each),):
        raise ValueError(
            f"There are {len(each)} populations, but groups= has the shape {np.shape(groups)}."
        )
    first = one_sample(each[0].samples[0], "The first sample")
    names = [f"population {i}" for i in range(len(each))] if len(each) > 1 else [""]
    labels = np.arange(len(each)) if groups is None else np.asarray(groups).astype(str)
    courses = Courses(each, names, np.unique(labels, return_inverse=True)[1], first.columns)

    def atoms_of(sample: object, key: object) -> Atoms:
        name = f"The sample of {key}"
        own = one_sample(sample, name)
        return with_columns(own, first.dim, first.columns, name, "the first has").groups[0]

    unchecked = courses.samples
    return courses.with_samples(map(atoms_of, unchecked.groups, unchecked.keys)).checked()


def one_sample(sample: Any, name: str) -> Samples:
    """Check a measure, an array or a frame."""
    try:
        samples = samples_of([sample], "sample")
    except ValueError as error:
        cause = str(error).rpartition(", but ")[2].replace("sample[0]", "it")
        raise ValueError(
            f"{name} must be finite numbers of the shape (atoms, features), or a Measure: {cause}"
        ) from None
    check_width(samples.dim)
    return replace(samples.dense(), keys=[name])


def check_width(dim: int) -> None:
    """Refuse so many columns that a flow would only learn their noise."""
    if dim > _MOST_COLUMNS:
        raise ValueError(
            f"A time course may have up to {_MOST_COLUMNS} columns, got {dim:,}. Give it their "
            "first principal components, such as the X_pca of an AnnData."
        )


def is_collapsed(weights: Float[np.ndarray, " n"]) -> bool:
    """Tell whether one of several atoms has nearly all the weight."""
    return len(weights) > 2 and weights.max() >= _COLLAPSED
