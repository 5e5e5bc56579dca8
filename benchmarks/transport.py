"""Measures the time and the memory of Sinkhorn and `compress` on large clouds.

The second cloud is the image of the first under the gradient of a convex function. By Brenier's
theorem that map is optimal, so the true W₂ is known at any size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import tyro
from gauges import footprint
from racing import row

import mtt


@dataclass(frozen=True)
class Config:
    """Measure the time and the memory of transport between large clouds in the plane."""

    atoms: tuple[int, ...] = (5_000, 20_000)
    compress: tuple[int, ...] = (100_000, 1_000_000)
    seed: int = 0


def clouds(atoms: int, seed: int) -> tuple[mtt.Measure, mtt.Measure, float]:
    """Return two weighted clouds, and the W₂ between them."""
    rng = np.random.default_rng(seed)
    x, weights = rng.normal(size=(atoms, 2)), rng.uniform(0.1, 1, atoms)
    y = x @ [[1.2, 0.3], [0.3, 0.7]] + 0.5 * np.tanh(3 * x)
    distance = np.sqrt(np.average(((x - y) ** 2).sum(-1), weights=weights))
    order = rng.permutation(atoms)
    return mtt.Measure(x, weights), mtt.Measure(y[order], weights[order]), distance


def wasserstein(mu: mtt.Measure, nu: mtt.Measure) -> Any:
    """Return W₂ by Sinkhorn, and whether it converged."""
    return mtt.wasserstein(mu, nu, exact=False, return_converged=True)


def divergence(mu: mtt.Measure, nu: mtt.Measure) -> Any:
    """Return the root of the Sinkhorn divergence, whether it converged, and its gradient."""

    def loss(mu: mtt.Measure) -> Any:
        return mtt.sinkhorn_divergence(mu, nu, return_converged=True)

    (value, converged), gradient = jax.value_and_grad(loss, has_aux=True)(mu)
    return value**0.5, converged, gradient.points


def compress(mu: mtt.Measure, _: mtt.Measure) -> Any:
    """Return the W₂ that it costs to keep 256 atoms."""
    return mtt.compress(mu, 256).cost, True


def _compiled(call: Callable[..., Any], atoms: int, seed: int) -> Callable[[], Any]:
    mu, nu, _ = jax.block_until_ready(clouds(atoms, seed))
    program = jax.jit(call).lower(mu, nu).compile()
    return lambda: jax.device_get(program(mu, nu))


def main(config: Config) -> None:
    """Print the table."""
    calls = {
        "`wasserstein(exact=False)`": (wasserstein, config.atoms),
        "`sinkhorn_divergence` and its gradient": (divergence, config.atoms),
        "`compress` to 256 atoms": (compress, config.compress),
    }
    row("Call", "Atoms", "Seconds", "MB", "Result as W₂", "True W₂", heading=True)
    for name, (call, sizes) in calls.items():
        for atoms in sizes:
            (value, converged, *_), seconds, size = footprint(_compiled, call, atoms, config.seed)
            truth = "" if call is compress else f"{clouds(atoms, config.seed)[2]:.4f}"
            result = f"{value:.4f}{'' if converged else ', NOT CONVERGED'}"
            row(name, f"{atoms:,}", f"{seconds:.1f}", f"{size:.0f}", result, truth)


if __name__ == "__main__":
    main(tyro.cli(Config))
