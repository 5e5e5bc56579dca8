"""Claim: `mtt.density` is quicker than a cross-validated kernel, and takes linear time."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
import tyro
from gauges import footprint
from jaxtyping import Float
from racing import ratio, row, time_in_turns
from scipy import stats
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KernelDensity

import mtt


@dataclass(frozen=True)
class Config:
    """Time the estimate of a density, with 1,000 queries."""

    rounds: int = 5
    sizes: tuple[int, ...] = (10**4, 10**5, 10**6)
    dims: tuple[int, ...] = (2, 16)


def bananas(n: int, d: int, seed: int) -> tuple[Float[np.ndarray, "n d"], Float[np.ndarray, " n"]]:
    """Draw points whose every second column bends with the one before, and their log-density."""
    z = np.random.default_rng(seed).normal(size=(n, d))
    x = z.copy()
    x[:, 1::2] += z[:, :-1:2] ** 2 / 2
    return x, stats.norm.logpdf(z).sum(1)


def against_a_kernel(rounds: int) -> None:
    """Fit 1,000 points in the plane, and answer 1,000 queries."""
    (x, _), (queries, _) = bananas(1000, 2, seed=0), bananas(1000, 2, seed=1)
    search = GridSearchCV(KernelDensity(), {"bandwidth": np.geomspace(0.05, 2, 10)}, cv=5)
    runs = {
        "mtt": lambda: jax.block_until_ready(mtt.density(x).log_prob(queries)),
        "kernel": lambda: search.fit(x).best_estimator_.score_samples(queries),
    }
    start = time.perf_counter()
    runs["mtt"]()
    first = time.perf_counter() - start
    ms = time_in_turns(runs, rounds)
    row("mtt, first call s", "mtt ms", "KernelDensity ms", "Ratio", heading=True)
    row(f"{first:.1f}", f"{ms['mtt']:.0f}", f"{ms['kernel']:.0f}", ratio(ms["kernel"], ms["mtt"]))


def first_and_second_call(n: int, d: int) -> Callable[[], tuple[float, float]]:
    """For a fresh process. Its call returns the seconds once compiled, and the divergence."""
    (x, _), (queries, truth) = bananas(n, d, seed=0), bananas(20_000, d, seed=1)

    def run() -> tuple[float, float]:
        divergence = np.mean(truth - np.asarray(mtt.density(x).log_prob(queries)))
        start = time.perf_counter()
        jax.block_until_ready(mtt.density(x))
        return time.perf_counter() - start, float(divergence)

    return run


def main(config: Config) -> None:
    """Print both tables. The memory includes that of the compiler."""
    against_a_kernel(config.rounds)
    row("Points", "Dimension", "Seconds", "MB", "Divergence from the truth", heading=True)
    for d in config.dims:
        for n in config.sizes:
            (seconds, divergence), _, megabytes = footprint(first_and_second_call, n, d)
            row(f"{n:,}", str(d), f"{seconds:.1f}", f"{megabytes:.0f}", f"{divergence:.4f}")


if __name__ == "__main__":
    main(tyro.cli(Config))
