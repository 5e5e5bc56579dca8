"""Claim: the learnt law forecasts a new swarm, for twice the trained time, as the true law does.

Two simulations of the true law differ by their noise, so a second one sets the floor. Beside the
model stands a field that ignores the measure, with the same data and the same objective.
"""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import protocol
import swarms
from matplotlib.figure import Figure

import mtt

LAST_TRAINED = swarms.TIMES - 1  # in gaps
LAST = 2 * LAST_TRAINED
FLOOR = "A second true simulation"


@dataclass(frozen=True, kw_only=True)
class Config(swarms.Settings):
    """Forecast swarms from starts that training never saw."""

    scored: int = 20


def forecasts(flow: mtt.Flow, starts: list[mtt.Measure], key: jax.Array) -> list[swarms.Course]:
    """Run each start on, with noise of its own."""
    keys = jax.random.split(key, len(starts))
    return [swarms.run(flow, mu, LAST + 1, key) for mu, key in zip(starts, keys, strict=True)]


def figures_of(courses: list[swarms.Course], truths: list[swarms.Course]) -> dict[str, Any]:
    """The mean W₂ at the last trained time and at twice that, and the final error of the mass."""
    pairs = list(zip(courses, truths, strict=True))
    figures = {
        f"W₂, t = {swarms.GAP * i:g}": np.mean(
            [mtt.wasserstein(a.measures[i], b.measures[i], exact=True) for a, b in pairs]
        )
        for i in (LAST_TRAINED, LAST)
    }
    errors = [np.expm1(a.log_masses[-1] - b.log_masses[-1]) for a, b in pairs]
    return figures | {"Mass error, %": 100 * np.abs(errors).mean()}


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """The distance of each method's forecasts to a true simulation from the same start."""
    starts_key, truth_key, key = jax.random.split(config.key, 3)
    starts = [swarms.start(key) for key in jax.random.split(starts_key, config.scored)]
    truths = forecasts(swarms.TRUTH, starts, truth_key)
    table: protocol.Table = {}
    protocol.record(table, FLOOR, figures_of(forecasts(swarms.TRUTH, starts, key), truths))
    shown = {"Start": starts[0], "True": truths[0].measures[LAST]}
    for name, sees_the_measure in (("Equivariant", True), ("Context-free", False)):
        for seed in range(config.seeds):
            courses = forecasts(swarms.learnt(config, seed, sees_the_measure), starts, key)
            protocol.record(table, name, figures_of(courses, truths))
            shown.setdefault(name, courses[0].measures[LAST])

    figure, axes = protocol.panels(len(shown), width=3, height=3.5)
    for ax, (name, mu) in zip(axes, shown.items(), strict=True):
        areas = 6 * mu.size * np.asarray(mu.weights)
        ax.scatter(*np.asarray(mu.points).T, s=areas, color="C3", alpha=0.6, linewidths=0)
        ax.set(title=name, aspect="equal", xlim=(-2, 2), ylim=(-2, 2), xticks=[], yticks=[])
    return table, figure


if __name__ == "__main__":
    protocol.run("swarm_forecast", Config, main)
