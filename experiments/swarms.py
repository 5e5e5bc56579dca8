"""A made-up population that attracts, repels, diffuses and grows, and how to learn it from samples.

    dX = ∫ (5 exp(−4r²) − 0.8) (X − y) dμₜ(y) dt + 0.25 dW        with r = |X − y|
    d log m = (1 − 3 ∫ exp(−2r²) dμₜ(y)) dt

So particles gather from afar and push each other away nearby, and a crowded one dies.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import protocol
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

import mtt

NOISE, GAP, TIMES = 0.25, 0.5, 5
PARTICLES, SEEN = 768, 256  # in a simulation, and in each sample of it
ON_RIDERS = mtt.SnapshotMatching(mass_weight=10)

Points = Float[Array, "m 2"]


@dataclass(frozen=True, kw_only=True)
class Settings(protocol.Settings):
    """Those that the experiments on swarms share."""

    seeds: int = 1
    populations: int = 50
    """How many to train on."""
    steps: int = 3000
    width: int = 2
    heads: int = 6
    batch: int = 2
    scored: int = 10
    """How many fresh populations to score on."""


class OverPairs(mtt.Mixer):
    """The map x ↦ ∫ kernel(x − y) dμ(y)."""

    def __init__(self, kernel: Callable[[Array], Array]) -> None:
        self.kernel_of = kernel

    def summarize(self, mu: mtt.Measure) -> mtt.Measure:
        """Keep the whole measure."""
        return mu

    def answer(self, summary: mtt.Measure, x: Points, times: Array | None = None) -> Array:
        """Integrate over its atoms."""
        terms = self.kernel_of(x[:, None] - summary.points)
        return jnp.einsum("mnd,n->md", terms, summary.weights)


def force(away: Float[Array, "*pairs 2"]) -> Float[Array, "*pairs 2"]:
    """What one particle adds to the velocity of another."""
    return (5 * jnp.exp(-4 * jnp.square(away).sum(-1, keepdims=True)) - 0.8) * away


def crowding(away: Float[Array, "*pairs 2"]) -> Float[Array, "*pairs 1"]:
    """What it adds to the other's rate of growth."""
    return 1 - 3 * jnp.exp(-2 * jnp.square(away).sum(-1, keepdims=True))


TRUTH = mtt.Flow(OverPairs(force), GAP, steps=8, noise=NOISE, growth=OverPairs(crowding))


class Course(NamedTuple):
    """A population after each gap."""

    measures: mtt.Measure
    log_masses: Float[Array, " times"]


def start(key: PRNGKeyArray) -> mtt.Measure:
    """Draw particles around three random centres."""
    centres_key, members_key, width_key, offsets_key = jax.random.split(key, 4)
    centres = jax.random.uniform(centres_key, (3, 2), minval=-1, maxval=1)
    width = jax.random.uniform(width_key, minval=0.08, maxval=0.25)
    members = jax.random.choice(members_key, centres, (PARTICLES,))
    return mtt.Measure(members + width * jax.random.normal(offsets_key, (PARTICLES, 2)))


@jax.jit(static_argnums=2)
def run(flow: mtt.Flow, mu: mtt.Measure, times: int, key: PRNGKeyArray) -> Course:
    """Follow a population from the time 0, for so many times in all."""

    def over_a_gap(now: mtt.Population, key: PRNGKeyArray) -> tuple[mtt.Population, mtt.Population]:
        measure, gain = flow.advance(now.measure, 0, GAP, key=key)
        later = mtt.Population(measure, now.log_mass + gain)
        return later, later

    first = mtt.Population(mu, jnp.zeros(()))
    _, others = jax.lax.scan(over_a_gap, first, jax.random.split(key, times - 1))
    return Course(*jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, others))


def observed(key: PRNGKeyArray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Simulate populations. Return a sample of each at each time, and their masses."""

    def one(key: PRNGKeyArray) -> tuple[Array, Array]:
        start_key, run_key, sample_key = jax.random.split(key, 3)
        measures, log_masses = run(TRUTH, start(start_key), TIMES, run_key)
        return measures.sample(sample_key, SEEN), jnp.exp(log_masses)

    samples, masses = jax.lax.map(one, jax.random.split(key, count))
    return np.asarray(samples), np.asarray(masses)


def learnt(
    config: Settings, seed: int, sees_the_measure: bool = True, objective: Callable = ON_RIDERS
) -> mtt.Flow:
    """Train a field, a growth rate and the noise on samples alone."""
    rngs = nnx.Rngs(seed)
    if sees_the_measure:
        sizes: dict[str, Any] = {"width": config.width, "depth": 1, "heads": config.heads}
        field = mtt.EquivariantTransformer(**sizes, rngs=rngs)
        growth = mtt.EquivariantTransformer(scalars=1, vectors=0, **sizes, rngs=rngs)
    else:
        field, growth = (mtt.ContextFree(2, n, width=32, depth=2, rngs=rngs) for n in (2, 1))
    flow = mtt.Flow(field, GAP, steps=3, noise="learn", growth=growth)
    samples, masses = observed(jax.random.key(seed), config.populations)
    data = mtt.snapshots(samples, GAP * np.arange(TIMES), masses, max_atoms=SEEN)
    options = {"objective": objective, "learning_rate": 0.01, "batch_size": config.batch}
    return protocol.trained(flow, data, config.steps, seed, **options)
