"""`Forecaster`: the fitted methods and the choice among them, in the user's units."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, final

import numpy as np
from flax import nnx
from jaxtyping import Float

from mtt._util import Json, listed, warn
from mtt.maps import Chain, Flow, InContextMap, Pointwise
from mtt.sklearn._data._ranges import Codes, Ranges, warn_of_strays
from mtt.sklearn._data._samples import Atoms, Samples
from mtt.sklearn._data._scale import Rescale, Scale
from mtt.sklearn._dynamics._choice import Choice, Pair
from mtt.sklearn._dynamics._courses import Outlook, Times, is_collapsed
from mtt.sklearn._dynamics._flows import FLOWS, Clock
from mtt.sklearn._dynamics._methods import METHODS, Methods
from mtt.sklearn._learning._columns import without_codes
from mtt.sklearn._scores._verdict import BLEND
from mtt.tasks import TimeCourse

_FARTHEST = 100  # spans of the training times
_ROUNDING = 1e-9  # of that span


class Units(NamedTuple):
    """The scale of the columns, and what is known of their values."""

    scale: Scale
    ranges: Ranges
    codes: Codes

    def scaled(self, samples: Samples) -> list[Atoms]:
        """Convert samples for the methods. A row with a code for a missing value has no weight."""
        return list(replace(without_codes(samples, self.codes), scale=self.scale))

    def restored(self, outlook: Outlook, x: Atoms, is_later: np.ndarray) -> Outlook:
        """Return to the user's units, and undo what only noise has done to a column.

        A constant column stays as it is in x. One that was never negative does not become so,
        unless it may have been heading there: it had not reached 0, and the time is a later one.
        """
        low, high = map(np.array, self.ranges)
        points = self.scale.undo(outlook.points)
        has_floor = np.where(is_later[:, None, None], low == 0, low >= 0) & (x.points >= 0)
        points = np.where(has_floor, np.maximum(points, 0), points)
        return outlook._replace(points=np.where(low == high, x.points, points))


class Forecaster(NamedTuple):
    """All that it takes to predict."""

    units: Units
    methods: Methods
    choice: Choice
    seed: int

    @property
    def span(self) -> tuple[float, float]:
        """The first and the last time of training."""
        grid = self.methods.clock.grid
        return grid[0], grid[-1]

    @property
    def has_masses(self) -> bool:
        """Whether training saw any."""
        return self.methods.courses[0].log_masses is not None

    def check(self, samples: Samples, starts: Sequence[float], times: Times) -> None:
        """Refuse times that cannot be predicted, and warn of what training never saw."""
        first, last = self.span
        if times.min() < max(starts):
            whose = f" of {samples.titles[np.argmax(starts)]}" if len(starts) > 1 else ""
            raise ValueError(
                f"The sample{whose} is from the time {max(starts):.12g}, and a population is only "
                f"followed forwards, but a prediction is wanted at {times.min():.12g}."
            )
        earliest, latest = min(starts), times.max()
        if max(first - earliest, latest - last) > _FARTHEST * (last - first):
            raise ValueError(
                f"Training saw the times from {first:.12g} to {last:.12g}, and those from "
                f"{earliest:.12g} to {latest:.12g} reach more than {_FARTHEST} times as far. Are "
                "they in the same unit?"
            )
        if earliest < first - _ROUNDING * (last - first):
            warn(f"The start {earliest:.12g} is before the first time of training, {first:.12g}.")
        if self._is_later(times).any():
            warn(
                f"The time {latest:.12g} is beyond the last time of training, {last:.12g}. No "
                "snapshot has checked such an extrapolation, so it may be far off."
            )
        warn_of_strays(samples, self.units.ranges, self.units.codes, self.units.scale)

    def outlook(self, x: Atoms, start: float, times: Times, method: str | None = None) -> Outlook:
        """Predict by the method of this name, or by the chosen ones. The result may hold NaN."""
        if method not in (None, BLEND, *METHODS):
            raise ValueError(f"method is one of {listed([*METHODS, BLEND], 10)}, got {method!r}.")
        (scaled,) = self.units.scaled(Samples([x], [0]))
        if method in METHODS:
            outlook = self.methods.outlooks([method], scaled, start, times, self.seed)[method]
        else:
            outlook = self._of_choice(scaled, start, times)
        outlook = self.units.restored(outlook, x, self._is_later(times))
        outlook.points[times == start] = x.points
        return outlook

    def sound_outlook(self, x: Atoms, start: float, times: Times, method: str | None) -> Outlook:
        """Do as `outlook` does, but say so if the prediction has broken down."""
        outlook = self.outlook(x, start, times, method)
        for i in np.argsort(times):
            if not all(np.isfinite(part[i]).all() for part in outlook):
                raise ValueError(
                    f"The learnt flow has no finite prediction at the time {times[i]:.12g}. Ask "
                    "for an earlier one, and check that the sample is in the units of training."
                )
            if is_collapsed(outlook.weights[i]) and not is_collapsed(x.weights):
                warn(
                    f"By the time {times[i]:.12g}, the weights have collapsed onto one atom, as "
                    "the atoms grow at such different rates. Give more atoms, or an earlier time."
                )
                break
        return outlook

    def _is_later(self, times: Times) -> np.ndarray:
        first, last = self.span
        return times > last + _ROUNDING * (last - first)

    def _of_choice(self, x: Atoms, start: float, times: Times) -> Outlook:
        """Where the snapshots end, a method that has a law takes over."""

        def stage(pair: Pair, x: Atoms, start: float, times: Times, seed: int) -> Outlook:
            outlooks = self.methods.outlooks(pair, x, start, times, seed)
            return outlooks[pair.measure]._replace(log_masses=outlooks[pair.mass].log_masses)

        handover = max(start, self.span[1])
        is_later = self._is_later(times)
        until_handover = np.where(is_later, handover, times)
        outlook = stage(self.choice.within, x, start, until_handover, self.seed)
        if is_later.any():
            handed = outlook.samples[is_later.argmax()]
            later = stage(self.choice.later, handed, handover, times[is_later], self.seed + 1)
            outlook.continue_with(later, is_later)
        return outlook

    def flow_in_users_units(self) -> Flow:
        """Return the better flow, with the user's points and times."""
        flow = self.methods.flows[self.choice.flow]
        scale, gap = self.units.scale, self.methods.clock.gap
        first, last = self.span
        low, high = map(np.array, self.units.ranges)
        lengths = np.where(low < high, scale.spread, 0)

        def converted(gamma: InContextMap, output: nnx.Module) -> InContextMap:
            return Chain(Pointwise(scale.layer()), gamma, Pointwise(output))

        speeds = Scale([0.0] * len(lengths), (lengths / gap).tolist()).layer(undo=True)
        return Flow(
            converted(flow.field, speeds),
            last - first,
            noise=(np.asarray(flow.noise_level()) * lengths / gap**0.5).tolist(),
            growth=None if flow.growth is None else converted(flow.growth, Rescale(1 / gap)),
        )

    def taken_apart(self) -> tuple["StoredMethods", Json]:
        """Return the arrays as a model that can be saved, and all else as JSON."""
        flows, courses, clock = self.methods
        points, weights = zip(*(x for course in courses for x in course.samples), strict=True)
        stored = StoredMethods(*map(flows.get, FLOWS), *map(np.concatenate, (points, weights)))  # pyright: ignore
        return stored, {
            "units": self.units,
            "clock": clock,
            "choice": self.choice,
            "seed": self.seed,
            "courses": [
                {
                    "times": times.tolist(),
                    "sizes": [len(atoms.weights) for atoms in samples],
                    "log_masses": None if log_masses is None else log_masses.tolist(),
                }
                for times, samples, log_masses in courses
            ],
        }

    @classmethod
    def put_together(cls, stored: "StoredMethods", saved: Json) -> "Forecaster":
        """Join what `taken_apart` returned."""
        ends = np.cumsum([size for course in saved["courses"] for size in course["sizes"]])[:-1]
        parts = (np.split(np.asarray(x), ends) for x in (stored.points, stored.weights))
        samples = map(Atoms, *parts)
        courses = [
            TimeCourse(
                np.array(course["times"]),
                [next(samples) for _ in course["sizes"]],
                course["log_masses"] and np.array(course["log_masses"]),
            )
            for course in saved["courses"]
        ]
        flows = dict(zip(FLOWS, (stored.transformer, stored.field), strict=True))
        scale, ranges, codes = saved["units"]
        within, later, flow = saved["choice"]
        return cls(
            Units(Scale(*scale), Ranges(*ranges), codes),
            Methods(flows, courses, Clock(*saved["clock"])),
            Choice(Pair(*within), Pair(*later), flow),
            saved["seed"],
        )


@final
class StoredMethods(nnx.Module):
    """The two flows, and the atoms of all the snapshots that the simple methods follow."""

    def __init__(
        self,
        transformer: Flow,
        field: Flow,
        points: Float[np.ndarray, "n d"],
        weights: Float[np.ndarray, " n"],
    ) -> None:
        self.transformer = transformer
        self.field = field
        self.points = points
        self.weights = weights
