"""Claim: with `fit`'s defaults and no tuning, a transformer learns each functional in the library.

Every model gets the same steps, seed and settings, on Gaussian mixtures of 16 to 64 weighted atoms
in the plane. The figure is the mean squared error on fresh measures, over the target's variance.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import tyro
from flax import nnx

import mtt
from mtt import tasks


@dataclass(frozen=True)
class Config:
    """Train the transformer and Deep Sets on each functional."""

    steps: int = 2000
    measures: int = 128
    """How many fresh measures to evaluate on."""
    seed: int = 0


def main(config: Config) -> None:
    """Print the table."""
    targets = {
        "Integral of the distance": tasks.KernelIntegral(lambda x, y: jnp.linalg.norm(x - y)),
        "Density": tasks.Density(),
        "Mean shift": tasks.MeanShift(),
        "CDF": tasks.CDF(),
        "Quantiles": tasks.Quantile(),
        "Standardising": tasks.Standardize(),
        "Whitening": tasks.Whiten(),
        "Entropic map": tasks.EntropicMap(mtt.Measure.from_image(np.ones((8, 8)))),
    }
    networks = (mtt.Transformer, mtt.DeepSets)
    print("| Target |", " | ".join(network.__name__ for network in networks), "|\n|---|---|---|")
    for name, target in targets.items():
        task = mtt.Task(tasks.GaussianMixtures(dim=2), target)
        out_dim = len(target(mtt.Measure(np.eye(2)), [0, 0]))
        errors = []
        for network in networks:
            model = network(2, out_dim, rngs=nnx.Rngs(config.seed))
            model = mtt.fit(model, task, config.steps, seed=config.seed, progress=False).model
            report = mtt.evaluate(model, task, count=config.measures, sizes=[], seed=config.seed)
            errors.append(f"{report['relative_mse']:.2g}")
        print("|", " | ".join([name, *errors]), "|", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Config))
