"""An analysis step that is learnt: a Kalman update between two maps on measures.

The members of an ensemble are the atoms of a measure, so one model serves ensembles of any size.
It sees one block of the ring at a time, with the blocks beside it, and all blocks share it.
"""

import functools
import itertools

import filtering
import jax
import jax.numpy as jnp
import numpy as np
import optax
from filtering import Ensemble, Observation, System
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

import mtt

ByBlock = Float[Array, "members blocks _"]
Runs = tuple[Float[Array, "runs d"], Float[Array, "runs members d"]]  # the truths and the ensembles

POOL = 16  # batches of runs, which training carries on in turn


class LearntFilter(mtt.Model):
    """One network prepares the ensemble for a localised Kalman update, and one corrects that."""

    def __init__(self, system: System, width: int, depth: int, rngs: nnx.Rngs) -> None:
        self.system = system
        self.neighbours = (-1, 0, 1) if system.blocks > 2 else (0,)
        sites = system.sites

        def network(fields: int) -> mtt.Transformer:
            inputs = len(self.neighbours) * (fields * sites + 1)
            return mtt.Transformer(
                inputs, 3 * sites, width=width, depth=depth, heads=2, covariates=1, rngs=rngs
            )

        self.before = network(fields=4)
        self.after = network(fields=6)
        # The logarithm of the radius of localisation, and its slope in 3 / √members.
        self.log_radius = nnx.Param(jnp.array([np.log(4), 0], "float32"))

    def __call__(self, x: Ensemble, y: Observation, key: PRNGKeyArray) -> Ensemble:
        """Return the analysis of the forecast ensemble x. It is not random."""
        x = self._corrected(self.before, x, y, [])
        update = self._kalman_update(x, y)
        return self._corrected(self.after, x + update, y, [update, update - update.mean(0)])

    def _kalman_update(self, x: Ensemble, y: Observation) -> Ensemble:
        """Return each member's move under the deterministic filter of Sakov and Oke (2008)."""
        system, members = self.system, len(x)
        anomalies = x - x.mean(0)
        covariance = anomalies.T @ system.observed(anomalies) / (members - 1)
        if system.blocks > 1:
            radius = jnp.exp(self.log_radius[0] + self.log_radius[1] * 3 / members**0.5)
            # A Gaussian of the chord, unlike one of the arc, keeps the covariance positive.
            chords = system.dim / np.pi * np.sin(np.pi * system.distances() / system.dim)
            covariance *= jnp.exp(-jnp.square(chords / radius) / 2)
        of_observed = covariance[:: system.sites] + jnp.eye(system.blocks)
        innovations = y - system.observed(x.mean(0) + anomalies / 2)
        return (covariance @ jnp.linalg.solve(of_observed, innovations.T)).T

    def _corrected(
        self, network: mtt.Transformer, x: Ensemble, y: Observation, moves: list[Ensemble]
    ) -> Ensemble:
        """Push the ensemble forward by a network, in each block of the ring."""
        system, members = self.system, len(x)
        mean, spread = x.mean(0), jnp.sqrt(x.var(0, ddof=1) + 1e-4)
        anomalies = x - mean
        fields = [  # each has a value for every site, and most for every member
            (mean - system.climate) / system.deviation,
            jnp.log(spread),
            anomalies / spread,
            jnp.arcsinh(anomalies),
            *(jnp.arcsinh(move / spread) for move in moves),
        ]
        blocks = [self._by_block(jnp.broadcast_to(field, x.shape)) for field in fields]
        misfits = jnp.arcsinh(y - system.observed(x))[..., None]
        own = jnp.concatenate([*blocks, misfits], axis=-1)
        tokens = jnp.concatenate([jnp.roll(own, shift, 1) for shift in self.neighbours], axis=-1)

        gamma = network.given([3 / members**0.5 - 1])
        outputs = jax.vmap(lambda z: gamma.push(mtt.Measure(z)).points, 1, 1)(tokens)
        shift, move, stretch = (part.reshape(x.shape) for part in jnp.split(outputs, 3, axis=-1))
        moved = anomalies * stretch + spread * move
        return x + 0.2 * (spread * shift.mean(0) + moved - moved.mean(0))

    def _by_block(self, x: Ensemble) -> ByBlock:
        return x.reshape(len(x), self.system.blocks, self.system.sites)


def loss_of(truth: Float[Array, "cycles d"], ensembles: Float[Array, "cycles members d"]) -> Array:
    """The error of the mean, plus the energy score, which is least for an honest spread."""

    def length(x: Array) -> Array:
        return jnp.sqrt(jnp.square(x).mean(-1) + 1e-8)

    to_truth = length(ensembles - truth[:, None]).mean()
    to_others = length(ensembles - jnp.roll(ensembles, 1, axis=1)).mean()
    return length(ensembles.mean(1) - truth).mean() + (to_truth - to_others / 2) / 2


def trained(
    model: LearntFilter,
    sizes: tuple[int, ...],
    steps: int,
    members_in_batch: int,
    window: int,
    key: PRNGKeyArray,
) -> LearntFilter:
    """Train through windows of cycles. Each goes on from where an earlier window ended.

    So the filter meets the ensembles that it makes itself. `mtt.fit` draws independent examples,
    and this needs a loop of its own.
    """
    system = model.system
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)
    optimizer = mtt.soap(optax.warmup_cosine_decay_schedule(0, 6e-3, steps // 20, steps))

    def loss(parameters: nnx.State, runs: Runs, key: PRNGKeyArray) -> tuple[Array, Runs]:
        cycles = functools.partial(filtering.cycles, system, nnx.merge(graph, parameters, rest))
        truths, ensembles = jax.vmap(cycles)(runs, jax.random.split(key, (len(runs[0]), window)))
        return jax.vmap(loss_of)(truths, ensembles).mean(), (truths[:, -1], ensembles[:, -1])

    gradient_of = jax.jit(jax.grad(loss, has_aux=True))

    @jax.jit
    def update(parameters: nnx.State, state: optax.OptState, gradient: nnx.State) -> tuple:
        changes, state = optimizer.update(gradient, state, parameters)
        return optax.apply_updates(parameters, changes), state  # pyright: ignore

    @jax.jit(static_argnums=0)
    def fresh(members: int, key: PRNGKeyArray) -> Runs:
        keys = jax.random.split(key, max(members_in_batch // members, 1))
        return jax.vmap(functools.partial(system.start, members=members))(keys)

    pool_key, key = jax.random.split(key)
    pool_sizes = list(itertools.islice(itertools.cycle(sizes), POOL))
    pool = list(map(fresh, pool_sizes, jax.random.split(pool_key, POOL)))
    state = optimizer.init(parameters)  # pyright: ignore
    for step, step_key in enumerate(jax.random.split(key, steps)):
        gradient, pool[step % POOL] = gradient_of(parameters, pool[step % POOL], step_key)
        parameters, state = update(parameters, state, gradient)
    return nnx.merge(graph, parameters, rest)
