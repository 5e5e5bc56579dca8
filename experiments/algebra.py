"""Claim: the proof's algebra fits moments quickly and densities slowly, and compiles exactly.

Each expression is trained by `fit` in float64, on Gaussian mixtures on [−1, 1], and then compiled.
All errors are those of the compiled transformer.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import tyro
from flax import nnx

import mtt
from mtt import theory

TARGETS = {
    "x × the mean": lambda mu, x: x * mu.mean(),
    "The variance": lambda mu, x: jnp.broadcast_to(mu.covariance(), x.shape),
    "The density at bandwidth 0.3": mtt.tasks.Density(0.3),
}


@dataclass(frozen=True)
class Config:
    """Fit sums of products of elementary maps to three targets, and compile them."""

    shapes: tuple[tuple[int, int], ...] = ((2, 2), (8, 4), (16, 6))
    """The number of terms, and of factors in each."""
    steps: int = 3000
    seed: int = 0


def main(config: Config) -> None:
    """Print the table."""
    jax.config.update("jax_enable_x64", True)
    sampler = mtt.tasks.GaussianMixtures(dim=1, atoms=(1, 16), queries=16)
    mu, x = sampler(jax.random.key(config.seed + 1))
    print("| Target | Depth | Relative MSE | Worst searched | From the expression |")
    print("|---" * 5 + "|")
    for name, target in TARGETS.items():
        task = mtt.Task(sampler, target)
        for terms, factors in config.shapes:
            start = theory.Expression(1, 1, terms, factors, rngs=nnx.Rngs(config.seed))
            start = jax.tree.map(lambda array: array.astype(float), start)
            expression = mtt.fit(
                start, task, config.steps, learning_rate=3e-2, seed=config.seed, progress=False
            ).model
            model = theory.compile_expression(expression)
            report = mtt.evaluate(model, task, count=256, sizes=[], seed=config.seed, search=True)
            gap = jnp.abs(model(mu, x) - expression(mu, x)).max()
            depth = sum(isinstance(layer, mtt.Attention) for layer in model.layers)
            figures = report["relative_mse"], report["searched_error"], gap
            print(f"| {name} | {depth} |", " | ".join(f"{y:.2g}" for y in figures), "|", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Config))
