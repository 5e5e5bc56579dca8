"""Claim: one learnt analysis step beats the tuned LETKF with any number of members from 5 to 40.

Every fourth of the 40 coordinates of the Lorenz-96 system is observed every 0.15 time units, with
noise of deviation 1. The error is the RMSE of the mean, over the root mean square of the state.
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
    """Learn one ensemble filter for the Lorenz-96 system, for ensembles of any size."""

    seeds: int = 1
    members: tuple[int, ...] = (5, 10, 20, 40)
    """The sizes to train and to score on."""
    steps: int = 2000
    width: int = 48
    runs: int = 64
    """How many runs to score on."""
    cycles: int = 1500
    """The length of each."""


def velocity(x: filtering.States) -> filtering.States:
    """The equations of Lorenz (1996), with a forcing of 8."""
    return (jnp.roll(x, -1, -1) - jnp.roll(x, 2, -1)) * jnp.roll(x, 1, -1) - x + 8


SYSTEM = filtering.System(velocity, blocks=10, sites=4, mean=(2.3,) * 4, deviation=3.7)


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """The error at each size, of an LETKF that is tuned for that size and of one learnt filter."""
    table: protocol.Table = {}

    def score(name: str, analysis: filtering.Analysis, members: int) -> None:
        _, error, spread = filtering.scores(
            SYSTEM, analysis, members, config.key, config.runs, config.cycles
        )
        protocol.record(table, name, {f"{members} members": error})
        protocol.record(table, f"{name}, spread over error", {f"{members} members": spread})

    for members in config.members:
        runs, cycles = max(config.runs // 8, 1), max(config.cycles // 2, 1)
        score("LETKF", filtering.tuned_transform_filter(SYSTEM, members, runs, cycles), members)
    models = []
    for seed in range(config.seeds):
        model = learnt_filter.LearntFilter(SYSTEM, config.width, 1, nnx.Rngs(seed))
        key = jax.random.key(seed)
        models.append(learnt_filter.trained(model, config.members, config.steps, 40, 8, key))
        for members in config.members:
            score("Learnt filter", models[-1], members)

    figure, (errors, run) = protocol.panels(2, width=5.5, height=3.2)
    for name, colour in (("LETKF", "C0"), ("Learnt filter", "C3")):
        protocol.curve(errors, config.members, table[name].values(), name, color=colour)
    errors.set(xlabel="members", ylabel="relative RMSE", ylim=(0, None), xticks=config.members)
    errors.legend()
    filtering.draw_run(run, SYSTEM, models[0], 2, config.key)
    run.set(title="Ten members of the learnt filter", ylabel="a site that is never observed")
    return table, figure


if __name__ == "__main__":
    protocol.run("lorenz_96", Config, main)
