"""Claim: `MeasureDynamics` fills a gap in a time course at least as well as any simple method.

Each inner time is held out in turn. The estimator learns from the other snapshots, and predicts the
missing one from the first. The simple methods are written here with POT, and start from the two
snapshots on either side of the gap.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ot
import protocol
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import mtt

HAS_MASSES = {"growing_cells": True, "emt": False}  # whether a file's counts are masses
ESTIMATOR = "MeasureDynamics"


@dataclass(frozen=True, kw_only=True)
class Config(protocol.Settings):
    """Predict held-out snapshots of two time courses of cells."""

    data: Path = Path("data")
    """The folder that holds growing_cells.csv and emt.csv."""
    seeds: int = 2
    steps: int | None = None
    """The default is the estimator's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split != "test":
            raise ValueError("These data have no validation split. Choose settings on other data.")


class Guess(NamedTuple):
    """A prediction of one snapshot, and of its number of cells."""

    measure: mtt.Measure
    mass: float


Course = dict[float, np.ndarray]  # the cells at each time, in order


def read(path: Path) -> Course:
    """Read a file whose column `samples` is the time."""
    try:
        measures = mtt.read_table(path, group="samples", points="x*")
        return dict(sorted((float(t), np.asarray(mu.points)) for (t,), mu in measures.items()))
    except (OSError, ValueError) as error:
        sys.exit(f"time_courses: cannot read {path}: {error} See docs/dynamics.md.")


def simple_guesses(course: Course, time: float) -> dict[str, Guess]:
    """Interpolate between the snapshots before and after a time."""
    before, after = max(t for t in course if t < time), min(t for t in course if t > time)
    x, y, share = course[before], course[after], (time - before) / (after - before)
    mass = len(x) ** (1 - share) * len(y) ** share
    plan = np.asarray(ot.emd([], [], ot.dist(x.astype(float), y.astype(float)), 10**7))
    i, j = plan.nonzero()
    pooled = np.r_[np.full(len(x), (1 - share) / len(x)), np.full(len(y), share / len(y))]
    nearest = x if share <= 0.5 else y
    return {
        "Nearest snapshot": Guess(mtt.Measure(nearest), len(nearest)),
        "Neighbours pooled": Guess(mtt.Measure(np.r_[x, y], pooled), mass),
        "Transport": Guess(mtt.Measure((1 - share) * x[i] + share * y[j], plan[i, j]), mass),
    }


def learnt_guesses(
    course: Course, time: float, has_masses: bool, atoms: int, steps: int | None, seed: int
) -> dict[str, Guess]:
    """Fit the estimator, and predict with about so many atoms by default and by each flow."""
    samples = list(course.values())
    masses = list(map(len, samples)) if has_masses else None
    dynamics = mtt.sklearn.MeasureDynamics(steps=steps, random_state=seed)
    dynamics.fit(samples, list(course), masses)
    x = np.repeat(samples[0], max(round(atoms / len(samples[0])), 1), axis=0)
    methods = {ESTIMATOR: None, "Its transformer": "transformer", "Its field": "context-free field"}
    return {
        name: Guess(
            dynamics.predict(x, time, method=method)[0],
            len(samples[0]) * dynamics.predict_mass(x, time, method=method)[0],
        )
        for name, method in methods.items()
    }


def figures_of(guesses: dict[float, Guess], course: Course, has_masses: bool) -> dict[str, Any]:
    """Score one method at every inner time. W₁ favours a narrow guess, and the energy does not."""
    pairs = [(guess.measure, mtt.Measure(course[t])) for t, guess in guesses.items()]
    distances = [float(mtt.wasserstein(mu, nu, p=1, exact=True)) for mu, nu in pairs]
    figures: dict[str, Any] = {f"W₁, t = {t:g}": w for t, w in zip(guesses, distances, strict=True)}
    figures["Mean W₁"] = np.mean(distances)
    figures["Mean energy"] = np.mean([mtt.energy_distance(mu, nu) for mu, nu in pairs])
    if has_masses:
        errors = [abs(guess.mass / len(course[t]) - 1) for t, guess in guesses.items()]
        figures["Worst mass error, %"] = 100 * max(errors)
    return figures


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """The distances of each method's predictions to the held-out snapshots."""
    courses = {name: read(config.data / f"{name}.csv") for name in HAS_MASSES}
    table: protocol.Table = {}
    figure, axes = protocol.panels(6, width=2.7, height=2.9)
    panels = iter(axes)
    for name, course in courses.items():
        has_masses, inner = HAS_MASSES[name], list(course)[1:-1]
        rest = {t: {s: x for s, x in course.items() if s != t} for t in inner}
        simple = {t: simple_guesses(rest[t], t) for t in inner}
        # More atoms lower W₁, so the estimator gets as many as the interpolation has.
        atoms = {t: simple[t]["Transport"].measure.size for t in inner}
        learnt = [
            {t: learnt_guesses(rest[t], t, has_masses, atoms[t], config.steps, seed) for t in inner}
            for seed in range(config.seeds)
        ]
        for guesses in (simple, *learnt):
            for method in guesses[inner[0]]:
                own = {t: guesses[t][method] for t in inner}
                protocol.record(table, f"{name}, {method}", figures_of(own, course, has_masses))
        t = inner[len(inner) // 2]
        shown = simple[t] | learnt[0][t]
        for method in ("Transport", ESTIMATOR, "Its field"):
            draw(next(panels), shown[method].measure, course[t], f"{name}\n{method}")
    return table, figure


def draw(ax: Axes, predicted: mtt.Measure, true: np.ndarray, title: str) -> None:
    """Show a held-out snapshot in grey, and as many predicted cells in red."""
    ax.scatter(*true[:, :2].T, s=6, color="grey", alpha=0.6, linewidths=0)
    cells = np.asarray(predicted.sample(0, len(true)))
    ax.scatter(*cells[:, :2].T, s=6, color="C3", alpha=0.6, linewidths=0)
    ax.set(title=title, xticks=[], yticks=[])


if __name__ == "__main__":
    protocol.run("time_courses", Config, main)
