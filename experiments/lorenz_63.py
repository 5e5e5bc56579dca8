"""Claim: with ten members, a learnt analysis step beats the square-root and the iterated filter.

The first coordinate of the Lorenz-63 system is observed every 0.15 time units, with noise of
deviation 1. The figures of the iterated filter are published ones, and stand in the manual.
"""

from dataclasses import dataclass

import filtering
import jax
import jax.numpy as jnp
import learnt_filter
import protocol
from flax import nnx
from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class Config(protocol.Settings):
    """Learn an ensemble filter for the Lorenz-63 system."""

    members: int = 10
    steps: int = 4000
    width: int = 32
    runs: int = 64
    """How many runs to score on."""
    cycles: int = 1500
    """The length of each."""


def velocity(state: filtering.States) -> filtering.States:
    """The equations of Lorenz (1963), with his parameters."""
    x, y, z = jnp.moveaxis(state, -1, 0)
    return jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], axis=-1)


SYSTEM = filtering.System(velocity, blocks=1, sites=3, mean=(0, 0, 23.5), deviation=9)


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """The error and the spread of the tuned square-root filter, and of the learnt one."""
    table: protocol.Table = {}
    figure, axes = protocol.panels(2, width=5.5, height=3)

    def score(name: str, analysis: filtering.Analysis) -> None:
        error, _, spread = filtering.scores(
            SYSTEM, analysis, config.members, config.key, config.runs, config.cycles
        )
        protocol.record(table, name, {"RMSE": error, "Spread over error": spread})

    classical = filtering.tuned_transform_filter(SYSTEM, config.members, config.runs, config.cycles)
    score("Square-root filter", classical)
    models = []
    for seed in range(config.seeds):
        model = learnt_filter.LearntFilter(SYSTEM, config.width, 1, nnx.Rngs(seed))
        sizes, key = (config.members,), jax.random.key(seed)
        models.append(learnt_filter.trained(model, sizes, config.steps, 160, 12, key))
        score("Learnt filter", models[-1])
    for ax, name, analysis in zip(axes, table, (classical, models[0]), strict=True):
        filtering.draw_run(ax, SYSTEM, analysis, 2, config.key)
        ax.set(title=name, ylabel="z, which is never observed")
    return table, figure


if __name__ == "__main__":
    protocol.run("lorenz_63", Config, main)
