"""Compares the time and the gradient of `wasserstein` on a CPU with those of POT."""

import time
from dataclasses import dataclass

import jax
import numpy as np
import tyro
from gauges import in_fresh_process
from racing import ratio, row, time_in_turns

import mtt


@dataclass(frozen=True)
class Config:
    """Compare W₂ and its gradient with POT's, between two samples of the standard normal law."""

    timed: tuple[int, ...] = (200, 1_000, 2_000, 5_000)
    differentiated: tuple[int, ...] = (8, 256, 257, 2_000, 6_000)
    dims: tuple[int, ...] = (2, 20)
    largest: tuple[int, ...] = (15_000, 10_000)  # in each dimension, POT takes about a minute
    seed: int = 1


def samples(atoms: int, dim: int, seed: int) -> tuple[mtt.Measure, mtt.Measure]:
    """Draw two measures with equal weights."""
    x, y = np.random.default_rng(seed).normal(size=(2, atoms, dim))
    return mtt.Measure(x), mtt.Measure(y)


def first_call() -> tuple[float, float]:
    """Return the seconds that POT's import takes, and those of the first call after it."""
    mu, nu = samples(200, 2, seed=0)
    start = time.perf_counter()
    import ot  # noqa: F401

    imported = time.perf_counter()
    mtt.wasserstein(mu, nu).block_until_ready()
    return imported - start, time.perf_counter() - imported


def race(mu: mtt.Measure, nu: mtt.Measure) -> None:
    """Print a row of times. POT's includes its matrix of costs."""
    import ot

    x, y = np.asarray(mu.points, float), np.asarray(nu.points, float)
    compiled = jax.jit(mtt.wasserstein)
    runs = {
        "POT": lambda: np.sqrt(np.asarray(ot.emd2([], [], ot.dist(x, y), numItermax=10**9))),
        "plain": lambda: float(mtt.wasserstein(mu, nu)),
        "jit": lambda: float(compiled(mu, nu)),
    }
    expected, *found = (run() for run in runs.values())
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    times = time_in_turns(runs, rounds=15 if mu.size <= 1_000 else 3)
    ratios = (ratio(times[name], times["POT"]) for name in ("plain", "jit"))
    row(f"{mu.size:,}", f"{mu.dim}", f"{times['POT']:.1f}", *ratios)


def gradient(mu: mtt.Measure, nu: mtt.Measure) -> None:
    """Print the error of the gradient in the points. The true one is Σⱼ Pᵢⱼ (xᵢ − yⱼ) / W₂."""
    import ot

    start = time.perf_counter()
    found = np.asarray(jax.grad(mtt.wasserstein)(mu, nu).points)
    middle = time.perf_counter()
    x, y = np.asarray(mu.points, float), np.asarray(nu.points, float)
    costs = np.asarray(ot.dist(x, y))
    plan = np.asarray(ot.emd([], [], costs, numItermax=10**9))
    end = time.perf_counter()
    expected = (plan.sum(1)[:, None] * x - plan @ y) / np.sqrt(np.vdot(plan, costs))
    error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    seconds = f"{middle - start:.1f}", f"{end - middle:.1f}"
    row(f"{mu.size:,}", f"{mu.dim}", f"{error:.1e}", *seconds)


def main(config: Config) -> None:
    """Print the tables."""
    importing, calling = in_fresh_process(first_call)
    row("POT's import s", "The first call after it s", heading=True)
    row(f"{importing:.2f}", f"{calling:.2f}")
    row("Atoms", "Dimension", "POT ms", "A plain call / POT", "Under `jit` / POT", heading=True)
    for dim in config.dims:
        for atoms in config.timed:
            race(*samples(atoms, dim, config.seed))
    row("Atoms", "Dimension", "The gradient's error", "mtt s", "POT s", heading=True)
    for dim, largest in zip(config.dims, config.largest, strict=True):
        for atoms in (*config.differentiated, largest):
            gradient(*samples(atoms, dim, config.seed))


if __name__ == "__main__":
    main(tyro.cli(Config))
