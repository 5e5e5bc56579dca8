"""Claim: a model trained on at most 64 atoms keeps its accuracy on 16,384.

The target is the smoothed density. A test context μₙ is n samples of a Gaussian mixture μ, whose
smoothed density is known in closed form. So the error splits in two:

    Λ(μₙ, x) − Λ*(μ, x)  =  [Λ(μₙ, x) − Λ*(μₙ, x)]  +  [Λ*(μₙ, x) − Λ*(μ, x)]
           total                  the model's own              sampling
"""

from dataclasses import dataclass

import jax
import numpy as np
import protocol
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure

import mtt

SPREAD, TARGET = 0.15, mtt.tasks.Density(bandwidth=0.3)


@dataclass(frozen=True, kw_only=True)
class Config(protocol.Settings):
    """Train on small contexts, and score on large ones."""

    steps: int = 4000
    sizes: tuple[int, ...] = (8, 16, 64, 256, 1024, 4096, 16_384)
    laws: int = 32
    """How many mixtures to score on."""


def problem(key: PRNGKeyArray, n: int) -> tuple[mtt.Measure, Array, Float[Array, "m 1"]]:
    """n samples of a mixture of three round Gaussians, queries in Ω, and Λ*(μ, x) at those."""
    keys = jax.random.split(key, 4)
    centres = jax.random.uniform(keys[0], (3, 2), minval=-0.6, maxval=0.6)
    samples = jax.random.choice(keys[1], centres, (n,)) + SPREAD * jax.random.normal(
        keys[2], (n, 2)
    )
    x = jax.random.uniform(keys[3], (128, 2), minval=-1)
    # Under convolution, variances add.
    deviation = np.hypot(SPREAD, TARGET.bandwidth)
    densities = jax.scipy.stats.norm.pdf(x[:, None], centres, deviation).prod(-1)
    return mtt.Measure(samples), x, densities.mean(1, keepdims=True)


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """The root-mean-square errors at each n."""
    keys, table = jax.random.split(config.key, config.laws), {}
    problems = [jax.vmap(problem, (0, None))(keys, n) for n in config.sizes]
    limits = [limit for _, _, limit in problems]
    empirical = [protocol.each(TARGET, mu, x) for mu, x, _ in problems]

    def score(row: str, values: list[Array], references: list[Array]) -> None:
        errors = [np.mean((a - b) ** 2) ** 0.5 for a, b in zip(values, references, strict=True)]
        protocol.record(
            table, row, dict(zip(map("{:,}".format, config.sizes), errors, strict=True))
        )

    score("Sampling", empirical, limits)
    task = mtt.Task(mtt.tasks.GaussianMixtures(dim=2, atoms=(4, 64)), TARGET)
    for name, network in protocol.NETWORKS.items():
        for seed in range(config.seeds):
            model = network(2, 1, width=32, depth=2, rngs=nnx.Rngs(seed))
            optimizer = "soap" if name == "Geometric" else "adamw"
            model = protocol.trained(model, task, config.steps, seed, optimizer=optimizer)
            answers = [protocol.each(model, mu, x) for mu, x, _ in problems]
            score(f"{name}, own", answers, empirical)
            score(f"{name}, total", answers, limits)

    figure, (ax,) = protocol.panels(1, 6.4, 4.2)
    n, sampling = np.array(config.sizes), list(table["Sampling"].values())
    protocol.curve(ax, n, sampling, "Sampling")
    ax.plot(n, sampling[-1][0] * (n / n[-1]) ** -0.5, "k:", label="$n^{-1/2}$")
    for row in list(table)[1:]:
        protocol.curve(ax, n, table[row].values(), row, ls="--" if "own" in row else "-")
    ax.axvspan(min(n[0], 4), 64, color="black", alpha=0.06, lw=0, label="Sizes in training")
    ax.set(xlabel="samples n", ylabel="root-mean-square error", xscale="log", yscale="log")
    figure.legend(loc="outside lower center", ncols=4, fontsize="small")
    return table, figure


if __name__ == "__main__":
    protocol.run("context_length", Config, main)
