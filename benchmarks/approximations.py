"""How much accuracy the two routes to linear time cost."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
import tyro
from flax import nnx
from racing import ratio, row

import mtt
from mtt import tasks

TARGETS = {"Density": (tasks.Density(), 1), "MeanShift": (tasks.MeanShift(), 2)}


@dataclass(frozen=True)
class Config:
    """Set inducing atoms beside full attention, and a coreset beside a subsample."""

    steps: int = 2000
    seed: int = 0
    atoms: int = 65_536
    """Of the measure that a coreset stands in for. Its true pushforward takes quadratic time."""
    draws: int = 5


def trained(
    task: mtt.Task, dims: tuple[int, int], inducing: int | None, steps: int, seed: int
) -> mtt.GeometricTransformer:
    """As in `make functionals`."""
    model = mtt.GeometricTransformer(*dims, width=32, inducing=inducing, rngs=nnx.Rngs(seed))
    return mtt.fit(model, task, steps, seed=seed, progress=False).model


def inducing_errors(config: Config) -> mtt.InContextMap:
    """Print the table, and return the full model of the mean shift."""
    row("Mean error", "Full", "32 inducing atoms", "Ratio", heading=True)
    full = {}
    for name, (target, out_dim) in TARGETS.items():
        task = mtt.Task(tasks.GaussianMixtures(dim=2), target)
        models = [trained(task, (2, out_dim), m, config.steps, config.seed) for m in (None, 32)]
        reports = [mtt.evaluate(model, task, count=128, sizes=[]) for model in models]
        for where, metric in (("at the queries", "mean_error"), ("on Ω", "domain_error")):
            exact, linear = (report[metric] for report in reports)
            row(f"{name}, {where}", f"{exact:.2g}", f"{linear:.2g}", ratio(linear, exact))
        full[name] = models[0]
    return full["MeanShift"]


def coreset_errors(model: mtt.InContextMap, dim: int, config: Config) -> None:
    """Print a row. The subsample grows until it takes at least as long as the coreset."""
    mu, _ = tasks.GaussianMixtures(dim=dim)(jax.random.key(config.seed), n=config.atoms)
    points, weights = np.asarray(mu.points), np.asarray(mu.weights, float)
    truth = np.asarray(model.push(mu).points)
    estimates = []

    def by_coreset(seed: int) -> jax.Array:
        nu, estimate = mtt.push_by_coreset(model, mu, key=seed)
        estimates.append(estimate)
        return nu.points

    def by_subsample(size: int) -> Callable[[int], jax.Array]:
        def images(seed: int) -> jax.Array:
            rows = np.random.default_rng(seed).choice(mu.size, size, p=weights / weights.sum())
            return model(mtt.Measure(points[rows]), points)

        return images

    def seconds_and_error(method: Callable[[int], jax.Array]) -> tuple[float, float]:
        seconds, errors = [], []
        for seed in range(config.draws + 1):  # the first compiles
            start = time.perf_counter()
            images = np.asarray(method(seed))
            seconds.append(time.perf_counter() - start)
            errors.append(weights @ np.linalg.norm(images - truth, axis=1))
        return float(np.median(seconds[1:])), float(np.mean(errors))

    seconds, error = seconds_and_error(by_coreset)
    size = 2048
    while (plain := seconds_and_error(by_subsample(size)))[0] < seconds:
        size += 1024
    ours = f"{seconds:.1f}", f"{error:.2g}", f"{np.mean(estimates):.2g}"
    theirs = f"{size:,}", f"{plain[0]:.1f}", f"{plain[1]:.2g}"
    row(str(dim), *ours, *theirs, ratio(error, plain[1]))


def main(config: Config) -> None:
    """Print the tables."""
    planar = inducing_errors(config)
    wide = mtt.Task(tasks.GaussianMixtures(dim=10), tasks.MeanShift(0.6))
    models = {2: planar, 10: trained(wide, (10, 10), None, config.steps // 4, config.seed)}
    heading = "Dimension", "Coreset s", "Its error", "Its estimate", "Subsample", "s", "Its error"
    row(*heading, "Ratio", heading=True)
    for dim, model in models.items():
        coreset_errors(model, dim, config)


if __name__ == "__main__":
    main(tyro.cli(Config))
