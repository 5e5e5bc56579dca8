"""Deals the populations and the inner times into folds."""

from typing import NamedTuple

import numpy as np

from mtt.measure import Indices
from mtt.sklearn._dynamics._courses import Courses
from mtt.tasks import TimeCourse

_FOLDS = 3
_MOST_SCORED = 40  # snapshots in a fold


class Fold(NamedTuple):
    """What one fold holds out: some populations whole, and some inner times of all the others."""

    populations: Indices
    times: Indices  # their places in a course, which keeps its first and its last in any case

    def training(self, courses: list[TimeCourse]) -> list[TimeCourse]:
        """Return what is left to train on."""
        others = [x for i, x in enumerate(courses) if i not in self.populations]
        return [x.at(np.setdiff1d(np.arange(len(x.times)), self._inner(x))) for x in others]

    def scored(self, courses: list[TimeCourse]) -> dict[int, Indices]:
        """Return the snapshots to predict, by population. Each is predicted from its first."""
        if len(self.populations):
            wanted = {i: np.arange(1, len(courses[i].times)) for i in self.populations}
        else:
            wanted = {i: self._inner(x) for i, x in enumerate(courses)}
        scored, count = {}, 0
        for i, times in wanted.items():
            if len(times) and count < _MOST_SCORED:
                spaced = np.linspace(0, len(times) - 1, min(len(times), _MOST_SCORED))
                scored[i] = times[spaced.round().astype(int)]
                count += len(scored[i])
        return scored

    def _inner(self, course: TimeCourse) -> Indices:
        return self.times[self.times < len(course.times) - 1]


def folds_of(courses: Courses, wanted: int | None, seed: int) -> list[Fold]:
    """Hold out populations if there are enough, and inner times as well if there are any."""
    families = courses.families.max() + 1
    inner = np.arange(1, max(len(course.times) for course in courses.each) - 1)
    by_population = families >= (3 if len(inner) else 2)
    most = families if by_population else len(inner)
    if wanted is not None and wanted > most:
        raise ValueError(
            f"With {families} unrelated populations and {len(inner)} inner times, there cannot be "
            f"{wanted} folds. Lower folds, or leave it out."
        )
    count = wanted or min(_FOLDS, most)
    rng = np.random.default_rng(seed)
    ranks = rng.permutation(families)[courses.families]
    shuffled = rng.permutation(len(ranks))
    return [
        Fold(shuffled[by_population & (ranks[shuffled] % count == fold)], inner[fold::count])
        for fold in range(count)
    ]


def in_words(folds: list[Fold]) -> str:
    """Say how the methods are checked."""
    if not folds:
        return "Checks: none, as that takes a third time or a second, unrelated population."
    held_out = ["populations"] * bool(len(folds[0].populations))
    held_out += ["inner times"] * bool(len(folds[0].times))
    count = "One fold holds" if len(folds) == 1 else f"{len(folds)} folds hold"
    return (
        f"Checks: {count} out {' and '.join(held_out)}. Each held-out snapshot is predicted from "
        "the first of its population. The methods are then trained again on all the data."
    )
