"""Populations that are seen at several times, as unpaired samples, and data sets of them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from mtt._util import describe, real_array
from mtt.measure import Measure
from mtt.tasks._columns import one_each
from mtt.tasks._dataset import Dataset, PerMeasure


class Snapshot(NamedTuple):
    """A later sample of a population, as the target `y` of an example whose `mu` is an earlier one.

    `mtt.snapshots` makes these from your data. A task's sampler may return them too.

    Attributes:
        measure: The later sample.
        start: The time of the earlier one.
        duration: The time between the two.
        log_mass: The logarithm of the factor by which the total mass grew, if that is known.

    >>> import mtt
    >>> example = mtt.Example(mtt.Measure([[0]]), y=mtt.Snapshot(mtt.Measure([[1]]), 2.0, 0.5))
    >>> example.y.start + example.y.duration
    2.5
    """

    measure: Measure
    start: ArrayLike = 0.0
    duration: ArrayLike = 1.0
    log_mass: ArrayLike | None = None


class TimeCourse(NamedTuple):
    """One population's samples, in the order of their times."""

    times: Float[np.ndarray, " times"]
    samples: list[Any]
    log_masses: Float[np.ndarray, " times"] | None

    @classmethod
    def of(cls, name: str, samples: list[Any], times: Any, masses: Any) -> "TimeCourse":
        """Check and sort the samples of the population that messages call by this name."""
        subject = name[0].upper() + name[1:]
        clock = np.asarray(real_array(list(times), "times"), float)
        if clock.shape != (len(samples),):
            raise ValueError(
                f"{subject} has {len(samples)} samples, and there are {clock.size} times."
            )
        seen = [i for i in np.argsort(clock) if samples[i] is not None]
        if not np.isfinite(clock[seen]).all():
            raise ValueError(f"The times must be finite, got {describe(times)}.")
        if len(seen) < 2:
            raise ValueError(
                f"{subject} is seen at {'a single time' if seen else 'no time'}, which shows "
                "nothing of how it changes. Give it samples at two times or more, or leave it out. "
                "If each dish or animal was measured once, let them form one population."
            )
        if not (gaps := np.diff(clock[seen])).all():
            raise ValueError(
                f"{subject} has two samples at the time {clock[seen][gaps.argmin()]:g}. Join "
                "them, or give replicates as populations of their own."
            )
        course = cls(clock, samples, None).at(seen)
        if masses is None:
            return course
        if len(masses := list(masses)) != len(samples):
            raise ValueError(f"{subject} has {len(samples)} samples, and {len(masses)} masses.")
        totals = np.asarray(real_array([masses[i] for i in seen], "masses"), float)
        if not (is_valid := np.isfinite(totals) & (totals > 0)).all():
            bad = is_valid.argmin()
            raise ValueError(
                f"A mass must be positive and finite, but {name} has {totals[bad]:g} at the "
                f"time {course.times[bad]:g}. If it has died out by then, leave that time out."
            )
        return course._replace(log_masses=np.log(totals))

    def at(self, indices: Sequence[int] | np.ndarray) -> "TimeCourse":
        """Select some of its times."""
        log_masses = None if self.log_masses is None else self.log_masses[indices]
        return TimeCourse(self.times[indices], [self.samples[i] for i in indices], log_masses)


def snapshots(
    series: Iterable[Any],
    times: Any,
    masses: Any = None,
    *,
    given: PerMeasure | None = None,
    max_atoms: int | None = 256,
    holdout: Sequence[int] = (),
) -> Dataset:
    """Make a data set for `SnapshotMatching` or `FlowMatching`, from populations at several times.

    Each sample and the next one of its population make an example, whose target is a `Snapshot`.
    No atom needs a partner, and the samples may have any sizes.

    Args:
        series: `series[i][t]` is a sample of population i at `times[t]`: a `Measure`, an array
            (n, d), or `None` if it is missing. For one population, a list of its samples will do.
        times: The times, in any order and at any distances. Or a list of them for each population.
            JAX holds them in 32 bits, so count them from about 0.
        masses: `masses[i][t]` is that population's total mass, such as its number of cells. Without
            them, nothing is assumed of the mass, since a sample's size often means nothing.
        given: A condition for each population.
        max_atoms: The most atoms that a sample has in a batch.
        holdout: The indices of the populations to hold out, for `fit`'s `validation`.

    >>> import numpy as np
    >>> import mtt
    >>> mtt.snapshots([np.zeros((5, 2)), np.ones((9, 2)), np.ones((7, 2))], times=[0, 1, 4])
    Dataset(2 to train on, 0 held out, of up to 9 atoms in dimension 2)
    """
    courses = time_courses(series, times, masses)
    if not set(holdout) <= set(range(len(courses))):
        raise ValueError(
            f"holdout lists populations by their indices, from 0 to {len(courses) - 1}, got "
            f"{describe(holdout)}."
        )
    earlier, later, owners = [], [], []
    for owner, (clock, samples, log_masses) in enumerate(courses):
        measures = [x if isinstance(x, Measure) else Measure(x) for x in samples]
        for i, j in itertools.pairwise(range(len(clock))):
            gain = None if log_masses is None else log_masses[j] - log_masses[i]
            earlier.append(measures[i])
            later.append(Snapshot(measures[j], clock[i], clock[j] - clock[i], gain))
            owners.append(owner)
    if given is not None:
        conditions = one_each(given, len(courses), "given")
        given = [conditions[owner] for owner in owners]
    held_out = np.flatnonzero(np.isin(owners, holdout))
    return Dataset(earlier, later, given, max_atoms, holdout=held_out)


def time_courses(series: Iterable[Any], times: Any, masses: Any) -> list[TimeCourse]:
    """Check the arguments of `snapshots`, and return each population's samples as they are."""
    if not np.iterable(series) or _is_sample(series) or not (populations := list(series)):
        raise ValueError(
            "series must be a list of populations, each a list with a sample for each time, got "
            f"{describe(series)}."
        )
    if any(map(_is_sample, populations)):
        populations = [populations]
    populations = [list(x) if np.iterable(x) else x for x in populations]
    for samples in populations:
        if not np.iterable(samples) or any(map(np.isscalar, samples)):
            raise ValueError(
                "series must hold samples of the shape (atoms, features), in a list for each "
                f"population, but it holds {describe(samples)}. One feature has the shape (n, 1)."
            )
    clocks = _for_each_population(times, len(populations), "times")
    if masses is None:
        totals = [None] * len(populations)
    else:
        totals = _for_each_population(masses, len(populations), "masses", shared=False)
    rows = enumerate(zip(populations, clocks, totals, strict=True))
    return [TimeCourse.of(f"population {i}", samples, *rest) for i, (samples, *rest) in rows]


def _is_sample(value: object) -> bool:
    """Tell one sample, which is a measure, a matrix or a frame, from a list of them."""
    if isinstance(value, Measure):
        return not value.batch_shape
    holds_objects = isinstance(value, np.ndarray) and value.dtype.kind == "O"
    return len(getattr(value, "shape", ())) == 2 and not holds_objects


def _for_each_population(values: Any, count: int, name: str, shared: bool = True) -> list[Any]:
    if not np.iterable(values):
        raise ValueError(f"{name} must have a number for each time, got {describe(values)}.")
    entries = list(values)
    if any(isinstance(entry, str) for entry in entries):
        raise ValueError(f"{name} must be numbers, and not text, got {describe(values)}.")
    if not any(map(np.iterable, entries)) and (shared or count == 1):
        return [entries] * count
    if len(entries) != count or not all(map(np.iterable, entries)):
        raise ValueError(
            f"There are {count} populations, so {name} needs a list of numbers for each, got "
            f"{describe(values)}."
        )
    return entries
