"""The two learnt methods: flows with noise and growth, whose fields see the measure or do not."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import PRNGKeyArray

from mtt.maps import Flow, InContextMap, LearntNoise, Model, Population
from mtt.measure import Measure
from mtt.models import ContextFree, GeometricTransformer
from mtt.sklearn._data._samples import Atoms
from mtt.sklearn._dynamics._courses import Outlook, Times
from mtt.sklearn._learning._training import Workspace, on_one_device, resumed
from mtt.sklearn._scores._verdict import TRANSFORMER
from mtt.sklearn._settings import Settings
from mtt.tasks import Example, TimeCourse, snapshots
from mtt.training import History, SnapshotMatching, checkpoint_period

FIELD = "context-free field"
FLOWS: tuple[str, str] = TRANSFORMER, FIELD

_STEPS_IN_GAP = 3
_CONTEXT_ATOMS = 512
_BATCH_SIZE = 2
_RATE = 1e-2


class Clock(NamedTuple):
    """The times of training, and the steps that a flow takes through them."""

    grid: list[float]  # from the first time to the last
    gap: float  # the mean time between two snapshots, which is the flows' unit
    longest_gap: float

    @classmethod
    def of(cls, courses: list[TimeCourse]) -> "Clock":
        """Divide each gap as training does. Where the populations' times differ, come close."""
        gaps = np.concatenate([np.diff(course.times) for course in courses])
        times = np.unique(np.concatenate([course.times for course in courses]))
        steps = _STEPS_IN_GAP * (max(len(course.times) for course in courses) - 1)
        grid = np.quantile(times, np.linspace(0, 1, steps + 1))
        return cls(grid.tolist(), float(gaps.mean()), float(gaps.max()))

    def stops(self, start: float, end: float) -> Times:
        """Return the times at which a flow's steps begin, from `start` until past `end`."""
        last, step = self.grid[-1], self.gap / _STEPS_IN_GAP
        later = last + step * np.arange(1, max(end - last, 0) // step + 2)
        knots = [start, *(t for t in (*self.grid, *later) if t > start)]
        longest = 1.01 * self.longest_gap / _STEPS_IN_GAP
        pieces = [
            np.linspace(a, b, math.ceil((b - a) / longest), endpoint=False)
            for a, b in itertools.pairwise(knots)
        ]
        return np.concatenate([*pieces, knots[-1:]])


class Recipe(NamedTuple):
    """How the flows are built and trained."""

    steps: int
    width: int
    depth: int
    heads: int
    max_atoms: int

    @classmethod
    def of(cls, settings: Settings, courses: list[TimeCourse]) -> "Recipe":
        """Choose what the settings leave open. More pairs of snapshots get more steps."""
        pairs = sum(len(course.times) - 1 for course in courses)
        return cls(
            steps=settings.steps or 50 * round(7 * min(pairs, 1000) ** 0.2),
            width=settings.width or 32,
            depth=settings.depth or 1,
            heads=settings.heads,
            max_atoms=settings.max_atoms or 256,
        )

    def untrained(self, method: str, dim: int, grows: bool, seed: int) -> Flow:
        """Build a method's flow."""
        rngs = nnx.Rngs(seed)

        def network(outputs: int) -> InContextMap:
            if method == FIELD:
                return ContextFree(dim, outputs, width=self.width, depth=self.depth + 1, rngs=rngs)
            return GeometricTransformer(
                dim, outputs, width=self.width, depth=self.depth, heads=self.heads, rngs=rngs
            )

        growth = network(1) if grows else None
        return Flow(network(dim), steps=_STEPS_IN_GAP, noise=LearntNoise(dim), growth=growth)


@dataclass(frozen=True)
class _Objective:
    """`SnapshotMatching`, with the promise that lets all folds share one compiled step."""

    is_pure: ClassVar[bool] = True

    def __call__(self, model: Model, example: Example, key: PRNGKeyArray) -> jax.Array:
        return SnapshotMatching()(model, example, key)[0]


def trained(
    flow: Flow,
    courses: list[TimeCourse],
    clock: Clock,
    recipe: Recipe,
    seed: int,
    workspace: Workspace,
    notes: list[str],
    report: Callable[[History], None],
) -> Flow:
    """Train a flow on scaled courses. Its checkpoints go to the workspace's folder itself."""
    data = snapshots(
        [[Measure(*atoms) for atoms in course.samples] for course in courses],
        [(course.times - clock.grid[0]) / clock.gap for course in courses],
        None if flow.growth is None else list(map(_relative_masses, courses)),
        max_atoms=recipe.max_atoms,
    )
    data.fingerprint = workspace.fingerprint
    result = resumed(
        flow,
        data,
        recipe.steps,
        notes,
        objective=_Objective(),
        batch_size=_BATCH_SIZE,
        learning_rate=_RATE,
        every=checkpoint_period(recipe.steps),
        callback=lambda now: report(now.history),
        seed=seed,
        checkpoints=workspace.folder,
        mesh=workspace.mesh,
    )
    report(result.history)
    model = on_one_device(result.model)
    assert isinstance(model, Flow)
    return model


def _relative_masses(course: TimeCourse) -> Times:
    assert course.log_masses is not None
    return np.exp(course.log_masses - course.log_masses.mean())


def carried(
    flow: Flow, clock: Clock, x: Atoms, start: float, times: Times, rng: np.random.Generator
) -> Outlook:
    """Let all atoms of x ride in the field of some of them.

    A time between two stops gets a shorter step from the earlier one, with the same noise. So the
    prediction for one time does not depend on which others are asked for.
    """
    one_step = Flow(flow.field, steps=1, noise=flow.noise, growth=flow.growth)
    key = jax.random.key(rng.integers(2**31))
    rows, weights = x.some(_CONTEXT_ATOMS, rng)
    context, riders, log_mass = Measure(x.points[rows], weights), Measure(*x), 0.0
    stops = clock.stops(start, times.max())
    last_stops = np.searchsorted(stops, times, "right") - 1
    outlook = Outlook.unchanged(x, len(times))

    def step(stop: int, until: float) -> tuple[Population, Population]:
        duration = float(until - stops[stop]) / clock.gap
        return one_step.carry(context, riders, 0.0, duration, key=jax.random.fold_in(key, stop))

    for stop in range(last_stops.max() + 1):
        for i in np.flatnonzero((last_stops == stop) & (times > start)):
            measure, gain = step(stop, times[i])[1]
            outlook.points[i], outlook.weights[i] = measure.points, measure.weights
            outlook.log_masses[i] = log_mass + float(gain)
        if stop < last_stops.max():
            (context, _), (riders, gain) = step(stop, stops[stop + 1])
            log_mass += float(gain)
    return outlook._replace(weights=outlook.weights / outlook.weights.sum(1, keepdims=True))
