"""Claim: mtt's best recipe reaches a given error far sooner than a standard transformer in torch.

The errors to reach are those of torch under AdamW after a short and a long run. Every other method
doubles its steps until it is as good, and the time is that of its last run. mtt's includes
building, compiling and drawing the examples, in a fresh process. torch gets them ready made.
"""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
import tyro
from flax import nnx
from gauges import in_fresh_process
from racing import ratio, row

import mtt

if TYPE_CHECKING:  # torch stays out of mtt's processes
    from learning_in_torch import Optimizer

TARGETS = {"Density": (mtt.tasks.Density(), 1), "MeanShift": (mtt.tasks.MeanShift(), 2)}
TRAINING, VALIDATION, TEST = 1, 2, 3  # seeds of the examples
MOST_STEPS = 8000


@dataclass(frozen=True)
class Config:
    """Time models of width 32 and depth 3, in the setting of `make functionals`."""

    targets: tuple[str, ...] = tuple(TARGETS)
    budgets: tuple[int, ...] = (2000, MOST_STEPS)
    """The steps of torch's runs under AdamW."""
    rates: tuple[float, ...] = (3e-3, 1e-2, 3e-2)
    """AdamW gets the one that is best on validation examples after 1,000 steps."""


class Run(NamedTuple):
    """How one training went."""

    steps: int
    seconds: float
    error: float

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.steps:,} steps, {self.error:.2g}"


def task_of(name: str) -> mtt.Task:
    """On mixtures of 16 to 64 weighted atoms."""
    return mtt.Task(mtt.tasks.GaussianMixtures(dim=2), TARGETS[name][0])


@functools.cache
def examples(name: str, seed: int, count: int = 256) -> list[np.ndarray]:
    """Points, weights, queries and targets."""
    task = task_of(name)

    def draw(key: jax.Array) -> tuple[jax.Array, ...]:
        mu, x = task.sample(key)
        return mu.points, mu.weights, x, TARGETS[name][0](mu, x)

    keys = jax.random.split(jax.random.key(seed), count)
    return [np.array(array) for array in jax.lax.map(draw, keys, batch_size=256)]


def mean_error(answers: np.ndarray, targets: np.ndarray) -> float:
    """Euclidean."""
    return float(np.linalg.norm(answers - targets, axis=-1).mean())


def in_mtt(name: str, steps: int, test: list[np.ndarray]) -> Run:
    """`GeometricTransformer`, with the defaults of `fit`."""
    start = time.perf_counter()
    model = mtt.GeometricTransformer(2, TARGETS[name][1], width=32, rngs=nnx.Rngs(0))
    model = mtt.fit(model, task_of(name), steps, progress=False).model
    seconds = time.perf_counter() - start
    points, weights, x, y = test
    answers = [
        model(mtt.Measure(*atoms), at) for *atoms, at in zip(points, weights, x, strict=True)
    ]
    return Run(steps, seconds, mean_error(np.array(answers), y))


def in_torch(name: str, optimizer: "Optimizer", rate: float, steps: int, scored_on: int) -> Run:
    """The standard transformer."""
    import learning_in_torch as peer

    data = peer.Examples(*examples(name, TRAINING, peer.BATCH * max(steps, MOST_STEPS)))
    model, seconds = peer.train(data, optimizer, rate, steps)
    held_out = peer.Examples(*examples(name, scored_on))
    return Run(steps, seconds, mean_error(peer.answers(model, held_out), held_out.y))


def first_as_good(method: Callable[[int], Run], steps: int, error: float) -> Run:
    """The shortest run that reaches the error, or else the longest."""
    while method(steps).error > error and steps < MOST_STEPS:
        steps *= 2
    return method(steps)


def compare(name: str, config: Config) -> None:
    """Print a row for each budget."""
    rate = min(config.rates, key=lambda rate: in_torch(name, "adamw", rate, 1000, VALIDATION).error)
    with_soap = functools.cache(lambda steps: in_torch(name, "soap", 1e-2, steps, TEST))
    ours = functools.cache(
        lambda steps: in_fresh_process(in_mtt, name, steps, examples(name, TEST))
    )
    for steps in config.budgets:
        adamw = in_torch(name, "adamw", rate, steps, TEST)
        soap = first_as_good(with_soap, 500, adamw.error)
        best = first_as_good(ours, 250, adamw.error)
        gain = ratio(adamw.seconds, best.seconds) if best.error <= adamw.error else "not reached"
        row(name, f"{rate:g}", str(adamw), str(soap), str(best), gain)


def main(config: Config) -> None:
    """Print the table. Each cell has the time, the steps and the mean error."""
    heading = "Target", "AdamW's rate", "torch, AdamW", "torch, SOAP", "mtt", "torch, AdamW / mtt"
    row(*heading, heading=True)
    for name in config.targets:
        compare(name, config)


if __name__ == "__main__":
    main(tyro.cli(Config))
