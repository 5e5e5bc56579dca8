"""Train the network of `mtt.density` from scratch, on the made-up laws of `laws.py`.

The loss is the negative log-likelihood of further points from each law. Samples differ in size and
dimension, so this has its own loop, with one compiled gradient for each shape. Run it again after
an interruption, and it goes on from its last checkpoint.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import laws
import numpy as np
import optax
import tyro
from flax import nnx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

import mtt

Flat = Float[Array, " parameters"]


class Shape(NamedTuple):
    """One kind of example."""

    dim: int
    fewest: int  # atoms
    most: int
    anchors: int
    frequency: float


SHAPES = (  # the slowest last
    Shape(3, 5, 48, 48, 7),
    Shape(6, 8, 48, 48, 7),
    Shape(1, 4, 192, 192, 12),
    Shape(2, 8, 128, 128, 13),
    Shape(16, 18, 48, 48, 4),
    Shape(4, 32, 128, 128, 12),
    Shape(8, 32, 128, 128, 9),
    Shape(2, 192, 2048, 320, 6),
    Shape(1, 192, 8192, 192, 5),
    Shape(15, 64, 160, 160, 3),
    Shape(5, 192, 1024, 384, 3.5),
    Shape(3, 1024, 8192, 192, 1.5),
    Shape(10, 256, 2048, 192, 2.5),
)
LARGEST_GRADIENT = 4.0  # of one example, so that a rare law cannot throw training off

# In jax 0.10, these make a step on a CPU about a quarter faster.
OPTIONS = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_experimental_ynn_fusion_type": ""}


@dataclass(frozen=True)
class Config:
    """Train the network of mtt.density."""

    out: Path = Path("runs/pretrain")
    """The folder for the checkpoint, and for the finished network."""
    steps: int = 12_000
    batch_size: int = 8
    learning_rate: float = 2.5e-3
    width: int = 64
    depth: int = 8
    shapes: int = len(SHAPES)
    """How many of the shapes to train on, from the quickest up."""
    every: int = 200
    """The steps between two checkpoints."""
    threads: int = 2


class Example(NamedTuple):
    """A padded sample, further points of its law, and the factor of its loss."""

    mu: mtt.Measure
    draws: float
    held_out: Float[np.ndarray, "m d"]
    importance: float


def draw(rng: np.random.Generator, shape: Shape) -> Example:
    """Draw one example of this shape."""
    n = min(shape.most, int(laws.log_uniform(rng, shape.fewest, 1.5 * shape.most)))
    seen = laws.observe(rng, n, shape.dim, held_out=160 if shape.most < 200 else 512)
    padding = (0, shape.most - len(seen.points))
    mu = mtt.Measure(np.pad(seen.points, [padding, (0, 0)]), np.pad(seen.weights, padding))
    # There is less to gain in large samples and in few dimensions, and it should count as much.
    importance = (n / 100) ** 0.25 / shape.dim**0.75
    return Example(mu, float(seen.draws), seen.held_out.astype(np.float32), importance)


def main(config: Config) -> None:
    """Train, with a checkpoint now and then, and save the network."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # each thread computes its own
    network: Any = mtt.DensityNetwork(width=config.width, depth=config.depth, rngs=nnx.Rngs(0))
    parameters, network_of = ravel_pytree(network)
    rate = optax.linear_onecycle_schedule(config.steps, config.learning_rate, 0.02, 0.99, 20, 100)
    optimizer = mtt.soap(rate, b2=0.99, weight_decay=0.02)
    is_tuned = jax.__version__.startswith("0.10.") and jax.default_backend() == "cpu"

    @jax.jit(static_argnums=2, compiler_options=OPTIONS if is_tuned else None)
    def gradient(parameters: Flat, example: Example, anchors: int) -> tuple[Array, Flat]:
        def loss(parameters: Flat) -> Array:
            network = network_of(parameters)
            p = mtt.density(example.mu, draws=example.draws, network=network, anchors=anchors)
            return -example.importance * p.log_prob(example.held_out).mean()

        return jax.value_and_grad(loss)(parameters)

    def on_example(parameters: Flat, seed: list[int], shape: Shape) -> tuple[float, np.ndarray]:
        loss, g = gradient(parameters, draw(np.random.default_rng(seed), shape), shape.anchors)
        size = np.linalg.norm(g)
        if not np.isfinite(size):
            return np.nan, np.zeros_like(g)
        return float(loss), np.asarray(g) / max(1, size / LARGEST_GRADIENT)

    @jax.jit
    def update(parameters: Flat, state: Any, g: Flat) -> tuple[Flat, Any]:
        changes, state = optimizer.update(network_of(g), state, network_of(parameters))
        return parameters + ravel_pytree(changes)[0], state

    checkpoint = config.out / "checkpoint.npz"
    first, (parameters, state) = restored(checkpoint, config, (parameters, optimizer.init(network)))
    shapes = SHAPES[: config.shapes]
    frequencies = np.array([shape.frequency for shape in shapes])
    losses, start = [], time.perf_counter()
    with ThreadPoolExecutor(config.threads) as pool:
        for step in range(first, config.steps):
            rng = np.random.default_rng(step)
            picks = rng.choice(len(shapes), config.batch_size, p=frequencies / frequencies.sum())
            jobs = [
                pool.submit(on_example, parameters, [step, index + 1], shapes[pick])
                for index, pick in enumerate(sorted(picks, reverse=True))
            ]
            values, gradients = zip(*(job.result() for job in jobs), strict=True)
            parameters, state = update(parameters, state, np.mean(gradients, axis=0))
            losses += values
            if (step + 1) % config.every == 0 or step + 1 == config.steps:
                store(checkpoint, config, step + 1, (parameters, state))
                minutes = (time.perf_counter() - start) / 60
                print(
                    f"Step {step + 1:,}, after {minutes:.1f} min: loss {np.nanmean(losses):.4f}, "
                    f"{np.isnan(losses).sum()} examples skipped",
                    flush=True,
                )
                losses = []
    mtt.save(network_of(parameters), config.out / "network")
    print(f"Saved the network in {config.out / 'network'}.")


def settings_of(config: Config) -> list[float]:
    """List the settings that decide the result."""
    sizes = config.steps, config.batch_size, config.width, config.depth, config.shapes
    return [*sizes, config.learning_rate]


def store(path: Path, config: Config, step: int, state: Any) -> None:
    """Write a checkpoint, which replaces the last one only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name("unfinished.npz")
    np.savez(unfinished, *jax.tree.leaves(state), step=step, settings=settings_of(config))
    unfinished.replace(path)


def restored(path: Path, config: Config, fresh: Any) -> tuple[int, Any]:
    """Return the step and the state of the checkpoint, or the fresh state if there is none."""
    if not path.exists():
        return 0, fresh
    leaves, structure = jax.tree.flatten(fresh)
    with np.load(path) as saved:
        if saved["settings"].tolist() != settings_of(config):
            sys.exit(f"{path} is from a run with other settings. Choose another folder with --out.")
        print(f"Going on from step {saved['step']}.")
        arrays = [saved[f"arr_{index}"] for index in range(len(leaves))]
        return int(saved["step"]), jax.tree.unflatten(structure, arrays)


if __name__ == "__main__":
    main(tyro.cli(Config))
