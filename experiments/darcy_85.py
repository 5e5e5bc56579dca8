"""Claim: on Darcy flow at 85², the model is as accurate as the published Fourier neural operator.

The data follow Li et al., "Fourier Neural Operator for Parametric Partial Differential Equations"
(ICLR 2021). The coefficient a is 12 where a draw of N(0, (−Δ + 9)⁻²) is positive, and 3 elsewhere.
−div(a ∇u) = 1 is solved by finite differences on 421² nodes, of which every fifth is kept.

Attention between all 7,225 nodes would be slow. So an atom is a patch of 5 × 5 nodes. Its place is
the centre, its features are the 25 values of a, and its target is the 25 values of u.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import protocol
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from scipy import fft
from scipy.sparse.linalg import LinearOperator, cg

import mtt

EVERY, PATCH = 5, 5  # of the solver's nodes, which are kept; and the side of a patch, in those
FIRST_SEEDS = {"train": 0, "validation": 10**6, "test": 2 * 10**6}  # of the examples

Field = Float[np.ndarray, "side side"]
Pair = Float[Array, "2 side side"]  # a and u


@dataclass(frozen=True, kw_only=True)
class Config(protocol.Settings):
    """Learn the solution operator of Darcy flow on a fine grid."""

    seeds: int = 1
    patches: int = 17
    """How many patches lie along a side."""
    examples: int = 1000
    scored: int = 200
    steps: int = 8000
    width: int = 48
    depth: int = 6
    batch_size: int = 4
    learning_rate: float = 5e-3


def coefficient(seed: int, side: int) -> Field:
    """Threshold a Gaussian field, which is drawn in the cosine basis of the Neumann Laplacian."""
    squares = (np.pi * np.arange(side)) ** 2
    deviations = 1 / (squares[:, None] + squares + 9)
    deviations[0, 0] = 0  # so that the field has mean 0
    noise = np.random.default_rng(seed).normal(size=(side, side))
    return np.where(np.asarray(fft.idctn(deviations * noise, norm="ortho")) >= 0, 12.0, 3.0)


def solution(a: Field) -> Field:
    """Solve by conjugate gradients. The inverse Laplacian, by sine transforms, preconditions."""
    n, h = len(a) - 2, 1 / (len(a) - 1)
    between_rows = (a[1:, 1:-1] + a[:-1, 1:-1]) / 2
    between_columns = (a[1:-1, 1:] + a[1:-1, :-1]) / 2
    eigenvalues = 2 - 2 * np.cos(np.pi * h * np.arange(1, n + 1))

    def operator(inner: np.ndarray) -> np.ndarray:
        u = np.pad(inner.reshape(n, n), 1)
        down = np.diff(between_rows * np.diff(u[:, 1:-1], axis=0), axis=0)
        across = np.diff(between_columns * np.diff(u[1:-1], axis=1), axis=1)
        return -(down + across)

    def inverse_laplacian(f: np.ndarray) -> np.ndarray:
        spectrum = np.asarray(fft.dstn(f.reshape(n, n), 1))
        return np.asarray(fft.idstn(spectrum / (eigenvalues[:, None] + eigenvalues), 1))

    A, M = (LinearOperator((n * n, n * n), f) for f in (operator, inverse_laplacian))  # pyright: ignore
    u, failed = cg(A, np.full(n * n, h * h), rtol=1e-5, M=M)
    if failed:
        raise RuntimeError("The conjugate gradients did not converge.")
    return np.pad(u.reshape(n, n), 1)


def pairs(config: Config, part: str, count: int) -> Float[Array, "count 2 side side"]:
    """Generate examples, or read those that an earlier run left in the output folder."""
    side = config.patches * PATCH
    file = config.out / f"darcy_{side}_{part}_{count}.npy"
    if not file.exists():
        seeds = FIRST_SEEDS[part] + np.arange(count)
        fields = (coefficient(seed, EVERY * (side - 1) + 1) for seed in seeds)
        kept = [np.array([a, solution(a)])[:, ::EVERY, ::EVERY].astype("f") for a in fields]
        np.save(file.with_suffix(".partial.npy"), kept)
        file.with_suffix(".partial.npy").replace(file)
    return jnp.asarray(np.load(file))


def in_patches(field: Float[Array, "side side"]) -> Float[Array, "patches patches values"]:
    """Cut a field into patches."""
    count = len(field) // PATCH
    return field.reshape(count, PATCH, count, PATCH).swapaxes(1, 2).reshape(count, count, -1)


def from_patches(rows: Float[Array, "atoms values"]) -> Float[Array, "side side"]:
    """Put a field together from a row for each patch."""
    count = round(len(rows) ** 0.5)
    return rows.reshape(count, count, PATCH, PATCH).swapaxes(1, 2).reshape(count * PATCH, -1)


def example_of(pair: Pair) -> mtt.Example:
    """The measure of the patches of a, with those of u as the target."""
    a, u = map(in_patches, pair)
    mu = mtt.Measure.from_grid(a, [(0, 1), (0, 1)], nodes="centres")
    return mtt.Example(mu, y=u.reshape(mu.size, -1))


def drawn(data: Float[Array, "count 2 side side"], turned: bool, key: PRNGKeyArray) -> mtt.Example:
    """One of the examples, and if `turned`, under one of the eight symmetries of the square."""
    pair = data[jax.random.randint(key, (), 0, len(data))]
    choices = turned & jax.random.bernoulli(jax.random.fold_in(key, 1), shape=(3,))
    pair = jnp.where(choices[0], pair[:, ::-1], pair)
    pair = jnp.where(choices[1], pair[:, :, ::-1], pair)
    return example_of(jnp.where(choices[2], pair.swapaxes(1, 2), pair))


def predicted(model: mtt.InContextMap, pair: Pair) -> Float[Array, "side side"]:
    """The model's u."""
    return from_patches(model.push(example_of(pair).mu).points)


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """The mean relative L² error, with equal weights on the nodes as in the paper."""
    data = pairs(config, "train", config.examples)
    scored = pairs(config, config.split, config.scored)
    table, shown = {}, {}

    def score(name: str, guesses: Float[Array, "count side side"]) -> None:
        shown.setdefault(name, guesses[0])
        errors = jax.vmap(mtt.relative_l2)(guesses, scored[:, 1])
        protocol.record(table, name, {"Relative L²": errors.mean()})

    score("The mean solution", jnp.broadcast_to(data[:, 1].mean(0), scored[:, 1].shape))
    network = functools.partial(
        mtt.GeometricTransformer,
        2 + PATCH**2,
        PATCH**2,
        space=2,
        width=config.width,
        depth=config.depth,
    )
    options = {"batch_size": config.batch_size, "learning_rate": config.learning_rate}
    for seed in range(config.seeds):
        for name, turned in (("Geometric", False), ("Geometric, with symmetries", True)):
            model = network(rngs=nnx.Rngs(seed))
            task = mtt.Task(functools.partial(drawn, data, turned))
            model = protocol.trained(
                model, task, config.steps, seed, loss=mtt.relative_l2, **options
            )
            score(name, protocol.each(jax.tree_util.Partial(predicted, model), scored))
    return table, draw(scored[0], shown["Geometric, with symmetries"])


def draw(pair: Pair, guess: Float[Array, "side side"]) -> Figure:
    """One coefficient, its solution, the prediction and the error."""
    a, u = pair
    fields = {"a": a, "u": u, "Prediction": guess, "Error": guess - u}
    figure, axes = protocol.panels(len(fields), width=3.1, height=2.7)
    for ax, (title, field) in zip(axes, fields.items(), strict=True):
        figure.colorbar(ax.imshow(field, origin="lower"), shrink=0.85)
        ax.set(title=title, xticks=[], yticks=[])
    return figure


if __name__ == "__main__":
    protocol.run("darcy_85", Config, main)
