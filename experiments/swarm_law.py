"""Claim: unpaired samples are enough to recover a population's interaction, noise and growth.

The model knows only that space has no origin and no preferred direction. Beside it stands the same
model, trained on the atoms of its own context in place of atoms that ride along.
"""

from dataclasses import dataclass

import jax
import numpy as np
import protocol
import swarms
from jaxtyping import Array, PRNGKeyArray
from matplotlib.figure import Figure

import mtt


@dataclass(frozen=True, kw_only=True)
class Config(swarms.Settings):
    """Recover the law of a swarm from snapshots."""

    seeds: int = 2


def on_own_context(flow: mtt.Flow, example: mtt.Example, key: PRNGKeyArray) -> Array:
    """A loss like `SnapshotMatching`, in which the atoms that are scored see each other."""
    nu, start, duration, log_mass = example.y
    context = mtt.Measure(example.mu.points[: swarms.SEEN // 2])  # as many atoms as riders see
    later = flow.advance(context, start, duration, key=key)
    energy = mtt.energy_distance(later.measure, nu, unbiased=True)
    return energy + swarms.ON_RIDERS.mass_weight * (later.log_mass - log_mass) ** 2


def on_fresh_samples(flow: mtt.Flow, samples: mtt.Measure) -> tuple[np.ndarray, np.ndarray]:
    """The velocity and the growth rate at each atom of each sample."""
    velocities = protocol.each(flow.field, samples, samples.points)
    return np.asarray(velocities), np.asarray(protocol.each(flow.growth, samples, samples.points))


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """The noise, and the errors of the drift and the growth at the first three times."""
    fresh, _ = swarms.observed(config.key, config.scored)
    samples = mtt.Measure(fresh[:, :3].reshape(-1, swarms.SEEN, 2))
    true_drift, true_growth = on_fresh_samples(swarms.TRUTH, samples)
    table: protocol.Table = {}
    flows = {}
    for name, objective in (("Riders", swarms.ON_RIDERS), ("Own context", on_own_context)):
        for seed in range(config.seeds):
            flow = flows[name, seed] = swarms.learnt(config, seed, objective=objective)
            drift, growth = on_fresh_samples(flow, samples)
            drift_error = np.linalg.norm(drift - true_drift) / np.linalg.norm(true_drift)
            figures = {
                f"Noise, truly {swarms.NOISE}": flow.noise_level(),
                "Drift, relative error": drift_error,
                "Growth, correlation": np.corrcoef(growth.ravel(), true_growth.ravel())[0, 1],
            }
            protocol.record(table, name, figures)
    return table, draw(flows["Riders", 0], samples[1])


def draw(flow: mtt.Flow, mu: mtt.Measure) -> Figure:
    """The true and the learnt law on one fresh sample."""
    figure, axes = protocol.panels(2, width=4.6, height=3.8)
    x = np.asarray(mu.points)
    limit = float(np.abs(swarms.TRUTH.growth_rate(mu)).max())
    for ax, title, model in zip(axes, ("True", "Learnt"), (swarms.TRUTH, flow), strict=True):
        rates, velocities = jax.device_get((model.growth_rate(mu), model.velocity(mu)))
        dots = ax.scatter(*x.T, c=rates, s=14, cmap="coolwarm", vmin=-limit, vmax=limit)
        ax.quiver(*x[::2].T, *velocities[::2].T, angles="xy", scale_units="xy", scale=2, width=3e-3)
        ax.set(title=title, aspect="equal", xticks=[], yticks=[])
        ax.margins(0.1)
    figure.colorbar(dots, ax=axes, label="growth rate")  # pyright: ignore
    return figure


if __name__ == "__main__":
    protocol.run("swarm_law", Config, main)
