"""Claim: with `fit`'s defaults, the geometric transformer learns each functional in the library.

The contexts are Gaussian mixtures of 16 to 64 weighted atoms in Ω = [−1, 1]². The errors are taken
on the support, at the atoms, and off it, at uniform points of Ω. For four continuous targets,
a search of all 𝒫(Ω) × Ω gives a worst case too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
import protocol
from flax import nnx
from jaxtyping import Array, Float
from matplotlib.figure import Figure

import mtt
from mtt import tasks


def vortex(mu: mtt.Measure, x: Float[Array, "m 2"]) -> Float[Array, "m 2"]:
    """The saturated velocity from soft vortices at the atoms. No default was tuned on it."""
    offsets = x[:, None] - mu.points
    turned = offsets[..., ::-1] * jnp.array([-1, 1])
    return jnp.tanh(mu.weights @ (turned / ((offsets**2).sum(-1, keepdims=True) + 0.25)))


TARGETS = {
    "KernelIntegral": tasks.KernelIntegral(lambda x, y: jnp.linalg.norm(x - y)),
    "Density": tasks.Density(),
    "MeanShift": tasks.MeanShift(),
    "Vortex": vortex,
    "CDF": tasks.CDF(),
    "Quantile": tasks.Quantile(),
    "Standardize": tasks.Standardize(),
    "Whiten": tasks.Whiten(),
    "EntropicMap": tasks.EntropicMap(mtt.Measure.from_image(np.ones((8, 8)))),
}
# Of the others, four jump or have no bound, and the entropic map is slow to search.
SEARCHED = "KernelIntegral", "Density", "MeanShift", "Vortex"
COLUMNS = {
    "Mean, atoms": "mean_error",
    "Mean, Ω": "domain_error",
    "Worst, Ω": "worst_domain_error",
    "Searched": "searched_error",
    "W₂": "wasserstein",
}


class Method(NamedTuple):
    """A network, and what it changes of `fit`'s defaults."""

    network: Callable[..., mtt.InContextMap]
    optimizer: Literal["adamw", "soap"] | None = None
    objective: mtt.Supervised | None = None
    explore: float = 0


NEW = {
    "Geometric": Method(mtt.GeometricTransformer),
    "Geometric, explore": Method(mtt.GeometricTransformer, explore=0.5),
}
BASELINES = {
    "Transformer, AdamW": Method(mtt.Transformer, "adamw"),
    "Transformer, SOAP": Method(mtt.Transformer, "soap"),
    "Deep Sets, AdamW": Method(mtt.DeepSets, "adamw"),
    "Deep Sets, SOAP": Method(mtt.DeepSets, "soap"),
}
# With those above, these tell what each ingredient gives.
ABLATIONS = {
    "Transformer, SOAP, root": Method(mtt.Transformer, "soap", mtt.Supervised(root=True)),
    "Transformer, SOAP, root, explore": Method(
        mtt.Transformer, "soap", mtt.Supervised(root=True), explore=0.5
    ),
    "Geometric, AdamW, squared": Method(mtt.GeometricTransformer, "adamw", mtt.Supervised()),
    "Geometric, squared": Method(mtt.GeometricTransformer, objective=mtt.Supervised()),
}


@dataclass(frozen=True, kw_only=True)
class Config(protocol.Settings):
    """Train the geometric transformer and its baselines on each functional."""

    baseline_seeds: int = 1
    """The seeds of the baselines and the ablations."""
    targets: tuple[str, ...] = tuple(TARGETS)
    methods: tuple[str, ...] = (*NEW, *BASELINES)
    ablate: str = "Vortex"
    """The target on which the ablations run too."""
    steps: int = 2000
    width: int = 32
    depth: int = 3
    measures: int = 128
    """How many fresh measures to score on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for kind, chosen, known in (
            ("target", (*self.targets, self.ablate), TARGETS),
            ("method", self.methods, NEW | BASELINES | ABLATIONS),
        ):
            unknown = set(chosen) - set(known)
            if unknown:
                raise ValueError(f"There is no {kind} {min(unknown)}. Choose from {list(known)}.")


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """The errors on and off the support, the searched one, and W₂ between the pushforwards."""
    table = {}
    for name in config.targets:
        methods = {kind: (NEW | BASELINES | ABLATIONS)[kind] for kind in config.methods}
        if name == config.ablate:
            methods |= ABLATIONS
        for kind, method in methods.items():
            if method.explore and name not in SEARCHED:
                continue
            for seed in range(config.seeds if kind in NEW else config.baseline_seeds):
                protocol.record(table, f"{name}, {kind}", errors(config, name, method, seed))
    return table, draw(table, config.targets)


def errors(config: Config, name: str, method: Method, seed: int) -> dict[str, float]:
    """Train one model, and score it."""
    sampler, target = tasks.GaussianMixtures(dim=2), TARGETS[name]
    out_dim = target(mtt.Measure(np.eye(2)), jnp.zeros((1, 2))).shape[-1]
    model = protocol.trained(
        method.network(2, out_dim, width=config.width, depth=config.depth, rngs=nnx.Rngs(seed)),
        mtt.Task(sampler, target, explore=method.explore),
        config.steps,
        seed,
        optimizer=method.optimizer,
        objective=method.objective,
    )
    at_atoms = mtt.Task(lambda key: sampler(key)[0], target, sampler.domain)
    report = mtt.evaluate(
        model, at_atoms, count=config.measures, seed=config.key, search=name in SEARCHED
    )
    return {column: report[x] for column, x in COLUMNS.items() if x in report.metrics}


def draw(table: protocol.Table, targets: tuple[str, ...]) -> Figure:
    """The mean and the searched errors. A colour is a network, and a cross is AdamW."""
    figure, axes = protocol.panels(2, width=5.2, height=4.2)
    for ax, column in zip(axes, ("Mean, Ω", "Searched"), strict=True):
        for kind, method in (NEW | BASELINES).items():
            cells = [table.get(f"{name}, {kind}", {}).get(column, np.nan) for name in targets]
            marker = "x" if method.optimizer == "adamw" else "o"
            fill = "none" if method.explore else "full"
            means, rows = list(map(np.mean, cells)), range(len(targets))
            ax.plot(means, rows, marker, color=protocol.colour(kind), fillstyle=fill, label=kind)
        ax.set(title=column, xlabel="error", xscale="log", ylim=(len(targets) - 0.5, -0.5))
        ax.set_yticks(range(len(targets)), targets)
        ax.grid(axis="y", alpha=0.3)
        ax.tick_params(labelleft=ax is axes[0])
    figure.legend(handles=axes[0].lines, loc="outside lower center", ncols=3)
    return figure


if __name__ == "__main__":
    protocol.run("functionals", Config, main)
