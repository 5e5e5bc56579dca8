"""The simple methods, which lead each atom through the snapshots of a training population.

Optimal transport gives an atom a partner in each later snapshot. The methods differ in how it gets
from one partner to the next: on a straight line, in a jump halfway, or in a jump at a random time.
"""

import itertools
from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from sklearn.metrics import pairwise_distances_argmin

from mtt.measure import Indices, Measure
from mtt.sklearn._data._samples import Atoms, concatenated
from mtt.sklearn._dynamics._courses import Outlook, Times
from mtt.sklearn._scores._populations import energy_distances
from mtt.tasks import TimeCourse
from mtt.transport import optimal_transport

INTERPOLATION = "transport interpolation"
NEAREST = "nearest snapshot"
Shares = Float[np.ndarray, " n"]

# How far an atom has come when a share s of a gap has passed. u is its own uniform draw.
PROGRESS: dict[str, Callable[[float, Shares], Shares]] = {
    INTERPOLATION: lambda s, u: np.full_like(u, s),
    "neighbours pooled": lambda s, u: 1.0 * (s > u),
    NEAREST: lambda s, u: np.full_like(u, s > 0.5),
}

_MOST_ATOMS = 1024  # of a snapshot that is kept
_MOST_POPULATIONS = 64
_COMPARED_ATOMS = 256
_ALIGNING_STEPS = 30


def remembered(courses: list[TimeCourse], rng: np.random.Generator) -> list[TimeCourse]:
    """Keep as much of the training data as these methods need, in the precision of a saved file."""

    def thinned(atoms: Atoms) -> Atoms:
        rows, weights = atoms.live().some(_MOST_ATOMS, rng)
        return Atoms(atoms.live().points[rows].astype(np.float32), weights.astype(np.float32))

    kept = [courses[i] for i in np.sort(rng.permutation(len(courses))[:_MOST_POPULATIONS])]
    return [course._replace(samples=list(map(thinned, course.samples))) for course in kept]


def followed(
    courses: list[TimeCourse], x: Atoms, start: float, times: Times, rng: np.random.Generator
) -> dict[str, Outlook]:
    """Predict by each of these methods.

    Where the population that they follow ends, they go on with one that was seen later. After the
    last snapshot of all, the atoms stay where they are.
    """
    unfinished = [course for course in courses if course.times[-1] > start]
    if not unfinished:
        return {name: Outlook.unchanged(x, len(times)) for name in PROGRESS}
    course = _most_alike(unfinished, x, start)
    end, is_later = course.times[-1], times > course.times[-1]
    outlooks = _along(course, x, start, np.minimum(times, end), rng)
    if is_later.any():
        at_end = outlooks[INTERPOLATION].samples[is_later.argmax()]  # where all methods agree
        for name, later in followed(courses, at_end, end, times[is_later], rng).items():
            outlooks[name].continue_with(later, is_later)
    return outlooks


def _along(
    course: TimeCourse, x: Atoms, start: float, times: Times, rng: np.random.Generator
) -> dict[str, Outlook]:
    """Lead x through the snapshots of one population that come after the start."""
    draws = rng.random(len(x.weights))  # first, as the later draws depend on the times
    here = _last_snapshot(course, start)
    knots = np.r_[start, course.times[here + 1 :]]
    needed = np.searchsorted(knots, times.max()) + 1
    snapshots = [_at(course, start, rng), *course.samples[here + 1 : here + needed]]
    stops = _partners(x, snapshots, rng)
    places = np.interp(times, knots, np.arange(len(knots)))  # a gap's number, plus the share of it
    log_masses = np.zeros(len(times) + 1)
    if course.log_masses is not None:
        log_masses = np.interp(np.r_[start, times], course.times, course.log_masses)

    def position(progress: Callable[[float, Shares], Shares], place: float) -> np.ndarray:
        before, after = stops[int(place)], stops[int(np.ceil(place))]
        return before + progress(place % 1, draws)[:, None] * (after - before)

    return {
        name: Outlook.unchanged(x, len(times))._replace(
            points=np.stack([position(progress, place) for place in places]),
            log_masses=log_masses[1:] - log_masses[0],
        )
        for name, progress in PROGRESS.items()
    }


def _at(course: TimeCourse, time: float, rng: np.random.Generator) -> Atoms:
    """Interpolate a population at a time before its last."""
    here = _last_snapshot(course, time)
    earlier, later = course.samples[here : here + 2]
    share = (time - course.times[here]) / (course.times[here + 1] - course.times[here])
    if share <= 0:
        return earlier
    partners = later.points[_moved(np.arange(len(earlier.weights)), earlier, later, rng)]
    return earlier._replace(points=earlier.points + float(share) * (partners - earlier.points))


def _last_snapshot(course: TimeCourse, time: float) -> int:
    """Return the last one up to this time, or else the first."""
    return max(int(np.searchsorted(course.times, time, "right")) - 1, 0)


def _most_alike(courses: list[TimeCourse], x: Atoms, start: float) -> TimeCourse:
    """Choose the population that was most like x at its time. Those seen by then come first."""
    courses = [one for one in courses if one.times[0] <= start] or courses
    if len(courses) == 1:
        return courses[0]

    def few(atoms: Atoms) -> Atoms:
        rows, weights = atoms.some(_COMPARED_ATOMS, np.random.default_rng(0))
        return Atoms(atoms.points[rows], weights)

    theirs = concatenated([few(one.samples[_last_snapshot(one, start)]) for one in courses])
    return courses[energy_distances(concatenated([few(x)] * len(courses)), theirs).argmin()]


def _partners(x: Atoms, snapshots: list[Atoms], rng: np.random.Generator) -> list[np.ndarray]:
    """Return the points of x, and their partners in each snapshot after the first."""
    first = snapshots[0].points.astype(float)
    offset = _offset(x, first)
    rows = pairwise_distances_argmin(x.points - offset, first)
    stops = [x.points]
    for earlier, later in itertools.pairwise(snapshots):
        rows = _moved(rows, earlier, later, rng)
        stops.append(later.points[rows] + offset)
    return stops


def _offset(x: Atoms, points: Float[np.ndarray, "m d"]) -> Float[np.ndarray, " d"]:
    """Return how far x lies beside these points. If it is a part of them, that is 0.

    Without it, all of a shifted sample would follow the few points at the nearest edge.
    """
    rows, weights = x.some(_MOST_ATOMS, np.random.default_rng(0))
    ours, offset = x.points[rows], np.zeros(points.shape[1])
    for _ in range(_ALIGNING_STEPS):
        nearest = points[pairwise_distances_argmin(ours - offset, points)]
        offset = np.average(ours - nearest, axis=0, weights=weights)
    return offset


def _moved(rows: Indices, earlier: Atoms, later: Atoms, rng: np.random.Generator) -> Indices:
    """Draw a partner in the later snapshot for each of these rows of the earlier one."""
    plan = optimal_transport(Measure(*earlier), Measure(*later), exact=True).plan
    return _drawn(np.asarray(plan), rows, rng)


def _drawn(plan: Float[np.ndarray, "n m"], rows: Indices, rng: np.random.Generator) -> Indices:
    """Draw a column for each of these rows of a plan. Equal rows spread evenly over theirs."""
    order = np.lexsort((rng.random(len(rows)), rows))
    counts = np.bincount(rows, minlength=len(plan))
    ranks = np.empty(len(rows))
    ranks[order] = np.arange(len(rows)) - (counts.cumsum() - counts)[rows[order]]
    levels = (ranks + rng.random(len(plan))[rows]) / counts[rows]
    # Row i of the plan fills the interval from i to i + 1.
    ends = (plan / plan.sum(1, keepdims=True)).cumsum()
    return np.searchsorted(ends, rows + levels.clip(1e-6, 1 - 1e-6)) % plan.shape[1]
