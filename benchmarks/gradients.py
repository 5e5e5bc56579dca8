"""Claim: between small clouds, the gradient of `wasserstein` is that of the optimal plan."""

import time
from dataclasses import dataclass

import jax
import numpy as np
import ot
import tyro
from racing import row
from scipy.spatial.distance import cdist

import mtt


@dataclass(frozen=True)
class Config:
    """Set the gradient of W₂ in the points against POT's, between normal clouds in the plane."""

    atoms: tuple[int, ...] = (8, 32, 256, 512)
    pairs: tuple[int, ...] = (200, 200, 20, 10)
    seed: int = 1


def optimal_gradient(mu: mtt.Measure, nu: mtt.Measure) -> np.ndarray:
    """Σⱼ Pᵢⱼ (xᵢ − yⱼ) / W₂."""
    x, a, y, b = (np.asarray(z, float) for z in (mu.points, mu.weights, nu.points, nu.weights))
    costs = cdist(x, y, "sqeuclidean")
    plan = np.asarray(ot.emd(a / a.sum(), b / b.sum(), costs))
    return (plan.sum(1)[:, None] * x - plan @ y) / np.sqrt((plan * costs).sum())


def main(config: Config) -> None:
    """Print the table."""
    rng = np.random.default_rng(config.seed)
    value = jax.jit(mtt.wasserstein)
    gradient = jax.jit(jax.grad(mtt.wasserstein))
    row("Atoms", "Weights", "Pairs", "Median error", "Worst", "Time / value's", heading=True)
    for atoms, pairs in zip(config.atoms, config.pairs, strict=True):
        for kind, draw in {"equal": np.ones, "random": rng.standard_exponential}.items():
            errors, times = [], []
            for _ in range(pairs):
                mu, nu = (mtt.Measure(rng.normal(size=(atoms, 2)), draw(atoms)) for _ in "ab")
                start = time.perf_counter()
                value(mu, nu).block_until_ready()
                middle = time.perf_counter()
                found = np.asarray(gradient(mu, nu).points)
                times.append((time.perf_counter() - middle) / (middle - start))
                expected = optimal_gradient(mu, nu)
                errors.append(np.linalg.norm(found - expected) / np.linalg.norm(expected))
            figures = f"{np.median(errors):.2%}", f"{max(errors):.2%}", f"{np.median(times):.1f}"
            row(f"{atoms}", kind, f"{pairs}", *figures)


if __name__ == "__main__":
    main(tyro.cli(Config))
