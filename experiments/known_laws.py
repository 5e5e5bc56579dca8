"""Claim: where the truth is known, `mtt.density` is closer to it than the usual estimators are.

It scores the density of Marron and Wand's (1992) fifteen mixtures, the score of random Gaussian
mixtures, and the mutual information of pairs for which that has a closed form. Lower is better.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import classical
import numpy as np
import protocol
from classical import Column, Rows
from matplotlib.figure import Figure
from numpy.random import Generator
from scipy import integrate, special, stats

import mtt

# Each part is a weight, a mean and a standard deviation.
MARRON_WAND: dict[str, list[tuple[float, float, float]]] = {
    "Gaussian": [(1, 0, 1)],
    "Skewed": [(1 / 5, 0, 1), (1 / 5, 1 / 2, 2 / 3), (3 / 5, 13 / 12, 5 / 9)],
    "Strongly skewed": [(1 / 8, 3 * ((2 / 3) ** k - 1), (2 / 3) ** k) for k in range(8)],
    "Kurtotic": [(2 / 3, 0, 1), (1 / 3, 0, 0.1)],
    "Outlier": [(0.1, 0, 1), (0.9, 0, 0.1)],
    "Bimodal": [(0.5, -1, 2 / 3), (0.5, 1, 2 / 3)],
    "Separated bimodal": [(0.5, -1.5, 0.5), (0.5, 1.5, 0.5)],
    "Skewed bimodal": [(0.75, 0, 1), (0.25, 1.5, 1 / 3)],
    "Trimodal": [(0.45, -1.2, 0.6), (0.45, 1.2, 0.6), (0.1, 0, 0.25)],
    "Claw": [(0.5, 0, 1)] + [(0.1, k / 2 - 1, 0.1) for k in range(5)],
    "Double claw": [(0.49, -1, 2 / 3), (0.49, 1, 2 / 3)]
    + [(1 / 350, k / 2, 0.01) for k in range(-3, 4)],
    "Asymmetric claw": [(0.5, 0, 1)]
    + [(2 ** (1 - k) / 31, k + 0.5, 2**-k / 10) for k in range(-2, 3)],
    "Asymmetric double claw": [(0.46, -1, 2 / 3), (0.46, 1, 2 / 3)]
    + [(1 / 300, -k / 2, 0.01) for k in (1, 2, 3)]
    + [(7 / 300, k / 2, 0.07) for k in (1, 2, 3)],
    "Smooth comb": [(2 ** (5 - k) / 63, (65 - 96 / 2**k) / 21, 32 / 63 / 2**k) for k in range(6)],
    "Discrete comb": [(2 / 7, (12 * k - 15) / 7, 2 / 7) for k in range(3)]
    + [(1 / 21, 2 * k / 7, 1 / 21) for k in (8, 9, 10)],
}
GRID = np.linspace(-5, 5, 4096)[:, None]


@dataclass(frozen=True, kw_only=True)
class Config(protocol.Settings):
    """Compare estimates with known laws."""

    sizes: tuple[int, ...] = (100, 1000)
    """Of the samples of Marron and Wand's densities."""
    score_size: int = 2048
    score_dims: tuple[int, ...] = (2, 10)
    pair_size: int = 500
    pair_dims: tuple[int, ...] = (1, 2, 3)
    """The columns of x, and likewise of y."""
    network: Path | None = None
    """A saved network, in place of the one that mtt ships."""


class Gaussians(NamedTuple):
    """A mixture, in NumPy and float64."""

    weights: Column
    means: Rows
    covariances: np.ndarray

    def sample(self, rng: Generator, n: int) -> Rows:
        """Draw n points."""
        parts = rng.choice(len(self.weights), n, p=self.weights)
        noise = rng.normal(size=(n, self.means.shape[1], 1))
        return self.means[parts] + (np.linalg.cholesky(self.covariances)[parts] @ noise)[..., 0]

    def log_density_and_score(self, x: Rows) -> tuple[Column, Rows]:
        """Return log p and its gradient."""
        offsets = x - self.means[:, None]
        gradients = -offsets @ np.linalg.inv(self.covariances)
        levels = (
            np.log(self.weights) - np.linalg.slogdet(2 * np.pi * self.covariances).logabsdet / 2
        )
        terms = levels[:, None] + (offsets * gradients).sum(-1) / 2
        shares = special.softmax(terms, axis=0)
        return np.logaddexp.reduce(terms), (shares[..., None] * gradients).sum(0)


def kernels(x: Rows, covariance: np.ndarray) -> Gaussians:
    """Return a kernel density estimate."""
    return Gaussians(np.full(len(x), 1 / len(x)), x, np.tile(covariance, (len(x), 1, 1)))


def by_bic(x: Rows) -> Gaussians:
    """Return the mixture that BIC chooses."""
    fitted = classical.mixture_by_bic(x, np.ones(len(x)))
    return Gaussians(*map(np.asarray, (fitted.weights_, fitted.means_, fitted.covariances_)))


def on_a_line(name: str) -> Gaussians:
    """Return one of Marron and Wand's densities."""
    weights, means, deviations = np.array(MARRON_WAND[name], float).T
    return Gaussians(weights, means[:, None], deviations[:, None, None] ** 2)


def density_errors(rng: Generator, name: str, n: int, estimate: Callable) -> dict[str, float]:
    """Return each method's integrated squared error, on one sample."""
    law = on_a_line(name)
    x = law.sample(rng, n)
    bandwidth = classical.sheather_jones(x[:, 0])
    rivals = {"Sheather–Jones": kernels(x, np.array([[bandwidth**2]])), "Mixture": by_bic(x)}
    logs = {name: rival.log_density_and_score(GRID)[0] for name, rival in rivals.items()}
    logs["mtt"] = estimate(x).log_prob(GRID)
    truth = np.exp(law.log_density_and_score(GRID)[0])
    return {
        name: integrate.trapezoid((np.exp(log) - truth) ** 2, GRID[:, 0])
        for name, log in logs.items()
    }


def random_mixture(rng: Generator, d: int) -> Gaussians:
    """Draw two to eight parts, with means in [−3, 3] and variances from 0.2 to 1 on tilted axes."""
    parts = rng.integers(2, 9)
    axes = np.linalg.qr(rng.normal(size=(parts, d, d))).Q
    covariances = axes * rng.uniform(0.2, 1, (parts, 1, d)) @ axes.mT
    return Gaussians(rng.dirichlet(np.full(parts, 5)), rng.uniform(-3, 3, (parts, d)), covariances)


def score_errors(rng: Generator, d: int, n: int, estimate: Callable) -> dict[str, float]:
    """Return each method's mean squared error of the score, at fresh points of one random law."""
    law = random_mixture(rng, d)
    x, queries = law.sample(rng, n), law.sample(rng, 512)
    rivals = {"Scott": kernels(x, stats.gaussian_kde(x.T).covariance), "Mixture": by_bic(x)}
    scores = {name: rival.log_density_and_score(queries)[1] for name, rival in rivals.items()}
    scores["mtt"] = estimate(x).score(queries)
    _, truth = law.log_density_and_score(queries)
    return {name: np.square(score - truth).sum(1).mean() for name, score in scores.items()}


def pairs(rng: Generator, d: int, n: int) -> Iterator[tuple[str, Rows, Rows, float]]:
    """Yield the family, x, y and their mutual information, for weak to strong dependence."""
    for correlation in (0, 0.5, 0.9):
        x, noise = rng.normal(size=(2, n, d))
        y = correlation * x + np.sqrt(1 - correlation**2) * noise
        gaussian = -d / 2 * np.log1p(-(correlation**2))
        yield "Gaussian", x, y, gaussian

        scale = np.sqrt(rng.chisquare(3, (n, 1)) / 3)
        single, joint = (stats.multivariate_t(np.zeros(k), df=3).entropy() for k in (d, 2 * d))
        yield "Student", x / scale, y / scale, gaussian + 2 * single - joint

        yield "Warped", warped(x), warped(-y), gaussian


def warped(x: Rows) -> Rows:
    """Apply an invertible map: bend each column by the one before it, and then stretch it."""
    bent = x + np.pad(np.sin(1.5 * x[:, :-1]), [(0, 0), (1, 0)])
    return np.exp(bent / 2) + 0.1 * bent**3


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """Run the three comparisons, and draw mtt beside `gaussian_kde`."""
    network = mtt.load(config.network) if config.network else None

    def estimate(x: Rows) -> mtt.Density:
        return mtt.density(x, network=network)

    table: protocol.Table = {}
    for seed in range(config.seeds):
        rng = np.random.default_rng([config.split == "test", seed])
        for n in config.sizes:
            errors = [density_errors(rng, name, n, estimate) for name in MARRON_WAND]
            means = {name: stats.gmean([each[name] for each in errors]) for name in errors[0]}
            protocol.record(table, f"Density, {n:,} points", means)
        for d in config.score_dims:
            errors = [score_errors(rng, d, config.score_size, estimate) for _ in range(3)]
            means = {name: np.mean([each[name] for each in errors]) for name in errors[0]}
            protocol.record(table, f"Score, d = {d}", means)
        families: dict[str, list] = {}
        for d in config.pair_dims:
            for family, x, y, truth in pairs(rng, d, config.pair_size):
                found = (
                    max(0, classical.kraskov(x, y)),
                    mtt.mutual_information(x, y, network=network),
                )
                families.setdefault(family, []).append(np.abs(np.subtract(found, truth)))
        for family, misses in families.items():
            means = dict(zip(["Kraskov", "mtt"], np.mean(misses, axis=0), strict=True))
            protocol.record(table, f"Information, {family}", means)
    return table, picture(np.random.default_rng(0), network)


def picture(rng: Generator, network: mtt.DensityNetwork | None) -> Figure:
    """Draw both estimates of a claw, of a bounded column, and of a spiral."""
    figure, axes = protocol.panels(4, width=3, height=2.8)
    claw, grid = on_a_line("Claw"), np.linspace(-3, 3, 600)
    on_lines = [
        (
            "A claw",
            claw.sample(rng, 500)[:, 0],
            None,
            grid,
            np.exp(claw.log_density_and_score(grid[:, None])[0]),
        ),
        (
            "Waiting times",
            rng.exponential(size=500),
            (0, None),
            grid + 2,
            stats.expon.pdf(grid + 2),
        ),
    ]
    for ax, (title, x, bounds, nodes, truth) in zip(axes, on_lines, strict=False):
        ax.fill_between(nodes, truth, color="0.87", label="truth")
        ax.plot(nodes, stats.gaussian_kde(x)(nodes), "C1", label="gaussian_kde")
        p = mtt.density(x, bounds=bounds, network=network)
        ax.plot(nodes, np.exp(p.log_prob(nodes)), "C0", label="mtt.density")
        ax.set(title=title, yticks=[])
    axes[1].legend(frameon=False)

    angle = rng.uniform(1.5, 11, 500)
    x = angle[:, None] * np.c_[np.cos(angle), np.sin(angle)] + rng.normal(0, 0.4, (500, 2))
    nodes = np.stack(np.meshgrid(*[np.linspace(-13, 12, 160)] * 2), axis=-1)
    heights = {
        "gaussian_kde": stats.gaussian_kde(x.T)(nodes.reshape(-1, 2).T).reshape(160, 160),
        "mtt.density": np.exp(mtt.density(x, network=network).log_prob(nodes)),
    }
    for ax, (name, height), colours in zip(
        axes[2:], heights.items(), ["Oranges", "Blues"], strict=True
    ):
        ax.imshow(np.sqrt(height), colours, origin="lower", extent=(-13, 12, -13, 12))
        ax.plot(*x.T, "k.", ms=1)
        ax.set(title=f"A spiral: {name}", xticks=[], yticks=[])
    return figure


if __name__ == "__main__":
    protocol.run("known_laws", Config, main)
