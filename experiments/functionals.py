"""Claim: with `fit`'s defaults and no tuning, a transformer learns each functional in the library.

The contexts are Gaussian mixtures of 16 to 64 weighted atoms in Ω = [−1, 1]². The errors are taken
on the support, at the atoms, and off it, at uniform points of Ω.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import protocol
from flax import nnx
from matplotlib.figure import Figure

import mtt
from mtt import tasks

COLUMNS = {
    "Mean, atoms": "mean_error",
    "Worst, atoms": "worst_error",
    "Mean, Ω": "domain_error",
    "Worst, Ω": "worst_domain_error",
    "W₂": "wasserstein",
}
TARGETS = {
    "KernelIntegral": tasks.KernelIntegral(lambda x, y: jnp.linalg.norm(x - y)),
    "Density": tasks.Density(),
    "MeanShift": tasks.MeanShift(),
    "CDF": tasks.CDF(),
    "Quantile": tasks.Quantile(),
    "Standardize": tasks.Standardize(),
    "Whiten": tasks.Whiten(),
    "EntropicMap": tasks.EntropicMap(mtt.Measure.from_image(np.ones((8, 8)))),
}


@dataclass(frozen=True, kw_only=True)
class Config(protocol.Settings):
    """Train the transformer and Deep Sets on each functional."""

    seeds: int = 1
    targets: tuple[str, ...] = tuple(TARGETS)
    steps: int = 2000
    width: int = 32
    measures: int = 128
    """How many fresh measures to score on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if unknown := set(self.targets) - set(TARGETS):
            raise ValueError(f"There is no target {min(unknown)}. Choose from {' '.join(TARGETS)}.")


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """The mean and the worst error, on and off the support, and W₂ between the pushforwards."""
    sampler, table = tasks.GaussianMixtures(dim=2), {}
    for name in config.targets:
        target = TARGETS[name]
        at_atoms = mtt.Task(lambda key: sampler(key)[0], target, sampler.domain)
        out_dim = len(target(mtt.Measure(np.eye(2)), [0, 0]))
        for kind, network in protocol.NETWORKS.items():
            for seed in range(config.seeds):
                model = network(2, out_dim, width=config.width, rngs=nnx.Rngs(seed))
                model = protocol.trained(model, mtt.Task(sampler, target), config.steps, seed)
                report = mtt.evaluate(model, at_atoms, count=config.measures, seed=config.key)
                figures = {column: report[metric] for column, metric in COLUMNS.items()}
                protocol.record(table, f"{name}, {kind}", figures)
    return table, draw(table, config.targets)


def draw(table: protocol.Table, targets: tuple[str, ...]) -> Figure:
    """A panel for each column."""
    figure, axes = protocol.panels(len(COLUMNS), width=2.4)
    for ax, column in zip(axes, COLUMNS, strict=True):
        for kind in protocol.NETWORKS:
            errors = [np.mean(table[f"{name}, {kind}"][column]) for name in targets]
            ax.plot(errors, targets, "o", label=kind)
        ax.set(title=column, xscale="log")
        ax.set_xlim(left=min(1e-3, ax.get_xlim()[0]))  # so that two powers of ten are labelled
        ax.tick_params(which="minor", labelbottom=False)
        ax.invert_yaxis()
        ax.grid(axis="y", alpha=0.3)
        ax.tick_params(labelleft=ax is axes[0])
    figure.legend(handles=axes[0].lines, loc="outside lower center", ncols=2)
    return figure


if __name__ == "__main__":
    protocol.run("functionals", Config, main)
