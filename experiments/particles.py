"""Claim: from 100 measures, the equivariant model errs a fifth as much as an augmented one.

The particles of a swarm move by ẋ = −∫ ∇W(x − y) dμ(y). W is a Morse potential, which repels at
short range and attracts at long range, as in D'Orsogna et al. (2006). Each model sees the
velocities of the particles of 100 swarms. The geometric models also see them randomly rotated and
reflected, afresh in each step.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import protocol
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure

import mtt

REPULSION, ATTRACTION = 0.25, 1.0  # their ranges; each is as strong at a distance of 0
CORE = 0.1  # softens the potential, whose gradient would otherwise jump at 0
KNOTS = np.linspace(0, 4, 101)  # of the radial kernel

Points = Float[Array, "m d"]
Field = Callable[[mtt.Measure, Points], Points]


@dataclass(frozen=True, kw_only=True)
class Config(protocol.Settings):
    """Learn the field of an interacting particle system from few examples."""

    dim: int = 3
    measures: int = 100
    """How many swarms to train on."""
    atoms: int = 64
    steps: int = 4000
    width: int = 8
    depth: int = 2
    heads: int = 8
    geometric: tuple[int, int, int] = (16, 2, 8)
    """The width, the depth and the heads of the geometric models."""
    scored: int = 100
    """How many fresh swarms to score on."""


def potential(z: Float[Array, " d"]) -> Array:
    """W(z)."""
    r = jnp.sqrt(z @ z + CORE**2)
    return jnp.exp(-r / REPULSION) - jnp.exp(-r / ATTRACTION)


def field(mu: mtt.Measure, x: Points) -> Points:
    """The true velocities."""
    return -jax.vmap(lambda x: mu.integrate(lambda y: jax.grad(potential)(x - y)))(x)


def swarms(key: PRNGKeyArray, count: int, dim: int, atoms: int) -> mtt.Dataset:
    """Samples of random Gaussian mixtures, with the velocity of each particle."""
    sample = functools.partial(mtt.tasks.GaussianMixtures(dim, unevenness=0), n=atoms)
    measures, _ = jax.vmap(sample)(jax.random.split(key, count))
    velocities = protocol.each(field, measures, measures.points)
    return mtt.Dataset(measures, velocities, holdout="all")


def task_of(data: mtt.Dataset, augmented: bool) -> mtt.Task:
    """Draws one of the swarms, and if `augmented`, turns it by a random orthogonal matrix."""
    points = data.measures.points

    def sample(key: PRNGKeyArray) -> mtt.Measure:
        x = points[jax.random.randint(key, (), 0, len(points))]
        turn = jax.random.orthogonal(jax.random.fold_in(key, 1), x.shape[1])
        return mtt.Measure(x @ turn if augmented else x)

    return mtt.Task(sample, field)


def radial_kernel(data: mtt.Dataset) -> Field:
    """Fit v(x) = ∫ φ(|y − x|) (y − x) dμ(y) by least squares, with φ piecewise linear."""

    def basis(mu: mtt.Measure, x: Points) -> Float[Array, "m d knots"]:
        offsets = mu.points - x[:, None]
        r = jnp.linalg.norm(offsets, axis=-1, keepdims=True)
        hats = jnp.maximum(1 - jnp.abs(r**0.5 * 2 - KNOTS) / KNOTS[1], 0)  # finer at short range
        return jnp.einsum("n,mnd,mnk->mdk", mu.weights, offsets, hats)

    measures = data.measures
    design = np.asarray(protocol.each(basis, measures, measures.points), float)
    velocities = np.asarray(protocol.each(field, measures, measures.points), float)
    phi, *_ = np.linalg.lstsq(design.reshape(-1, len(KNOTS)), velocities.ravel())
    return lambda mu, x: basis(mu, x) @ phi


def error(model: Field, data: mtt.Dataset) -> float:
    """The mean relative L² error of the velocities."""
    measures = data.measures
    predicted, true = (protocol.each(f, measures, measures.points) for f in (model, field))
    return float(jax.vmap(mtt.relative_l2)(predicted, true).mean())


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """The error on fresh swarms: like those of training, larger, and in another dimension."""
    dim, other_dim = config.dim, 2 if config.dim > 2 else 3
    like_training = swarms(config.key, config.scored, dim, config.atoms)
    larger = swarms(config.key, config.scored, dim, 10 * config.atoms)
    elsewhere = swarms(config.key, config.scored, other_dim, config.atoms)
    tests = {"Fresh swarms": like_training, "Ten times the atoms": larger}
    in_any_dimension = tests | {f"In {other_dim} dimensions": elsewhere}
    sizes = dict(zip(("width", "depth", "heads"), config.geometric, strict=True))
    geometric = functools.partial(mtt.GeometricTransformer, dim, dim, **sizes)
    sizes = {"width": config.width, "depth": config.depth, "heads": config.heads}
    networks = {
        "Equivariant": functools.partial(mtt.EquivariantTransformer, **sizes),
        "Geometric, augmented": geometric,
        "Geometric, translations, augmented": functools.partial(geometric, symmetry="translation"),
    }

    table, models = {}, {}
    for seed in range(config.seeds):
        data = swarms(jax.random.key(seed), config.measures, dim, config.atoms)
        for name, network in networks.items():
            model = network(rngs=nnx.Rngs(seed))
            is_equivariant = isinstance(model, mtt.EquivariantTransformer)
            task = task_of(data, augmented=not is_equivariant)
            models[name] = model = protocol.trained(model, task, config.steps, seed)
            cases = in_any_dimension if is_equivariant else tests
            protocol.record(table, name, {case: error(model, x) for case, x in cases.items()})
        kernel = radial_kernel(data)
        errors = {case: error(kernel, x) for case, x in in_any_dimension.items()}
        protocol.record(table, "A radial kernel, by least squares", errors)
    planar = like_training if dim == 2 else elsewhere
    return table, draw(models["Equivariant"], planar.measures[0], dim)


def draw(model: mtt.InContextMap, mu: mtt.Measure, dim: int) -> Figure:
    """The true and the learnt field around a swarm in the plane, and where its particles go."""
    figure, (true, learnt, paths) = protocol.panels(3, width=3.6)
    x = np.stack(np.meshgrid(*[np.linspace(-1.2, 1.2, 17)] * 2), -1).reshape(-1, 2)
    titles = "The true field", f"Learnt in {dim} dimensions", "The flow of the learnt field"
    for ax, velocities in ((true, field(mu, jnp.asarray(x))), (learnt, model(mu, x))):
        ax.quiver(*x.T, *np.array(velocities).T, color="0.4", scale=8)
    trajectory = [mu, *mtt.Flow(model, duration=3, steps=24).trajectory(mu)]
    along = np.stack([nu.points for nu in trajectory])
    paths.plot(along[..., 0], along[..., 1], color="0.7", lw=0.7)
    for ax, nu, title in zip((true, learnt, paths), (mu, mu, trajectory[-1]), titles, strict=True):
        mtt.plot.measure(nu, ax, color="C3")
        ax.set(title=title, xticks=[], yticks=[], xlim=(-1.3, 1.3), ylim=(-1.3, 1.3))
    return figure


if __name__ == "__main__":
    protocol.run("particles", Config, main)
