"""Claim: at the fixed width of Theorem 1, depth drives the error down, for any number of atoms.

The target is ∫ exp(−4(x − y)²) dμ(y) on [−1, 1], so tokens have 4 coordinates and one scalar head.
"""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from flax import nnx
from matplotlib.figure import Figure

import mtt
from mtt import theory

SAMPLER = mtt.tasks.GaussianMixtures(dim=1, atoms=(1, 32))
TARGET = mtt.tasks.KernelIntegral(lambda x, y: jnp.exp(-4 * ((x - y) ** 2).sum()))
TASK = mtt.Task(SAMPLER, TARGET, explore=0.9)  # the theorem is about every measure
# The search runs 32 starts of 32 draws and 101 gradients, and a gradient costs about 3 values.
BUDGET = 32 * (32 + 3 * 101)


@dataclass(frozen=True)
class Config:
    """Train and compile transformers of the theorem's width, and draw their errors."""

    depths: tuple[int, ...] = (1, 2, 4, 8)
    tolerances: tuple[float, ...] = (0.5, 0.2, 0.03, 3e-3, 1e-4, 1e-5)
    sizes: tuple[int, ...] = (1, 10, 100, 1_000, 10_000, 100_000)
    steps: int = 8000
    seed: int = 0
    picture: Path = Path("runs/theorem/theorem.png")


class Errors(NamedTuple):
    """A model's mean error on the task, and the largest that sampling and the search find."""

    mean: float
    sampled: float
    searched: float


def sampled_errors(model: mtt.InContextMap, key: jax.Array, count: int, n: int) -> np.ndarray:
    """The errors against float64 at the 32 queries of each of `count` fresh measures of n atoms."""

    @jax.jit
    def trial(model: mtt.InContextMap, keys: jax.Array) -> tuple[jax.Array, ...]:
        def one(key: jax.Array) -> tuple[jax.Array, ...]:
            mu, x = SAMPLER(key, n=n)
            return model(mu, x), x, mu.points, mu.weights

        return jax.lax.map(one, keys)

    def errors(values: np.ndarray, x: np.ndarray, y: np.ndarray, w: np.ndarray) -> np.ndarray:
        return np.abs(values[:, 0] - np.exp(-4 * (x - y.T) ** 2) @ w / w.sum())

    arrays = (np.asarray(array, float) for array in trial(model, jax.random.split(key, count)))
    return np.array(list(map(errors, *arrays)))


def measure(name: str, model: mtt.Chain, seconds: float, seed: int) -> tuple[int, Errors]:
    """Print a model's row, and return its depth and its errors."""
    assert theory.check_bounds(model)
    report = mtt.evaluate(model, TASK, count=256, sizes=[], seed=seed, search=True)
    # Sampling gets as many measures as the search has evaluations, and 32 queries on each.
    sampled = sampled_errors(model, jax.random.key(seed + 1), BUDGET, n=8).max()
    errors = Errors(report["mean_error"], sampled, report["searched_error"])
    depth = sum(isinstance(layer, mtt.Attention) for layer in model.layers)
    cells = [name, depth, f"{seconds:.0f}", *(f"{error:.2g}" for error in errors)]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return depth, errors


def by_depth(config: Config) -> tuple[dict[str, dict[int, Errors]], dict[str, mtt.Chain]]:
    """The errors of each kind of model by depth, and the deepest model of each kind."""
    print("| Model | Depth | Seconds | Mean | Worst sampled | Worst searched |")
    print("|---" * 6 + "|")
    curves, deepest = {"trained": {}, "compiled": {}}, {}
    for depth in config.depths:
        start = time.perf_counter()
        model = theory.fixed_width(1, 1, depth=depth, rngs=nnx.Rngs(config.seed))
        recipe = {"optimizer": "soap", "learning_rate": 6e-3, "progress": False}
        model = mtt.fit(model, TASK, config.steps, seed=config.seed, **recipe).model
        deepest["trained"] = model
        _, curves["trained"][depth] = measure(
            "Trained", model, time.perf_counter() - start, config.seed
        )
    for tolerance in config.tolerances:
        start = time.perf_counter()
        deepest["compiled"] = model = theory.compile_integral(TARGET.kernel, -1, 1, tolerance)
        name = f"Compiled to {tolerance:g}"
        depth, errors = measure(name, model, time.perf_counter() - start, config.seed)
        curves["compiled"][depth] = errors
    return curves, deepest


def by_size(config: Config, models: dict[str, mtt.Chain]) -> dict[str, list[np.ndarray]]:
    """Each model's errors at each number of atoms."""
    headings = [f"{kind.capitalize()}, {name}" for kind in models for name in ("mean", "worst")]
    print(f"\n| Atoms | {' | '.join(headings)} |\n" + "|---" * (len(headings) + 1) + "|")
    errors = {kind: [] for kind in models}
    for n in config.sizes:
        for kind, model in models.items():
            errors[kind].append(sampled_errors(model, jax.random.key(config.seed + 2), 32, n))
        cells = [f"{f(found[-1]):.2g}" for found in errors.values() for f in (np.mean, np.max)]
        print(f"| {n:,} | {' | '.join(cells)} |", flush=True)
    return errors


def main(config: Config) -> None:
    """Print the tables, and draw the picture."""
    curves, deepest = by_depth(config)
    errors = by_size(config, deepest)

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, squeeze=False)[0]
    for colour, (kind, curve) in zip(("C0", "C1"), curves.items(), strict=True):
        mean, _, worst = zip(*curve.values(), strict=True)
        left.semilogy(list(curve), worst, "^--", color=colour, label=f"{kind}, worst searched")
        left.semilogy(list(curve), mean, "o-", color=colour, label=f"{kind}, mean")
        for f, style, name in ((np.max, "^--", "worst sampled"), (np.mean, "o-", "mean")):
            label = f"{kind}, depth {max(curve)}, {name}"
            right.loglog(config.sizes, list(map(f, errors[kind])), style, color=colour, label=label)
    left.set(xlabel="attention layers", ylabel="error", title="Depth, at token width 4")
    right.set(xlabel="atoms in the context", title="One model, any number of atoms")
    for axes in (left, right):
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    config.picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(config.picture, dpi=110)
    print(f"\nWrote {config.picture}")


if __name__ == "__main__":
    main(tyro.cli(Config))
