"""Made-up laws, on which `pretrain.py` trains the network of `mtt.density`.

The network learns to approach the Bayesian predictive density under this prior. So the prior holds
what real tables hold: clusters, curved sheets, repeated measurements, skewed and bounded columns,
outliers, rounding and weights. No real data is used.
"""

from typing import NamedTuple

import numpy as np
from classical import Column, Rows, effective_count
from jaxtyping import Float
from numpy.random import Generator


class Observed(NamedTuple):
    """A sample as a user would hold it, and further exact draws from its law."""

    points: Rows
    weights: Column
    draws: float
    held_out: Rows


def log_uniform(rng: Generator, low: float, high: float) -> float:
    """Draw a number whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def standardized(x: np.ndarray) -> np.ndarray:
    """Give each column mean 0 and variance 1."""
    return (x - x.mean(0)) / (x.std(0) + 1e-12)


def noise(rng: Generator, n: int, d: int) -> Rows:
    """Draw from a Gaussian, or from a heavy-tailed, bounded or skewed law of about its size."""
    match rng.choice(6, p=[0.5, 0.17, 0.08, 0.08, 0.12, 0.05]):
        case 0:
            return rng.normal(size=(n, d))
        case 1:
            freedom = log_uniform(rng, 1.5, 15)
            return rng.normal(size=(n, d)) / np.sqrt(rng.chisquare(freedom, (n, 1)) / freedom)
        case 2:
            return rng.standard_t(log_uniform(rng, 2, 10), (n, d))
        case 3:
            return rng.uniform(-1.7, 1.7, (n, d))
        case 4:
            shape = log_uniform(rng, 0.8, 8)
            return (rng.gamma(shape, size=(n, d)) - shape) / np.sqrt(shape)
        case _:
            return 5 * rng.beta(log_uniform(rng, 0.7, 5), log_uniform(rng, 0.7, 5), (n, d)) - 2.5


def stretching(rng: Generator, d: int, unevenness: float, turns: bool = True) -> np.ndarray:
    """Draw a matrix that stretches each axis by its own factor, and then turns."""
    stretch = np.diag(np.exp(unevenness * rng.normal(size=d)))
    return stretch @ np.linalg.qr(rng.normal(size=(d, d)))[0] if turns else stretch


def clusters(rng: Generator, n: int, d: int, is_gaussian: bool = False) -> Rows:
    """Draw from a mixture whose parts differ in weight, size, shape and kind."""
    parts = int(log_uniform(rng, 1, 14))
    shares = rng.dirichlet(np.full(parts, log_uniform(rng, 0.5, 8)))
    labels = rng.choice(parts, n, p=shares)
    distance = log_uniform(rng, 0.7, 8 if rng.random() < 0.9 else 60) / d**0.25
    size_spread = rng.choice([0, 0.3, 0.7, 1.6], p=[0.2, 0.4, 0.28, 0.12])
    unevenness = rng.uniform(0, 1) * rng.choice([0.3, 1])
    turns = rng.random() < 0.7
    arrangement = stretching(rng, d, rng.uniform(0, 1))
    x = np.empty((n, d))
    for part in range(parts):
        count = np.count_nonzero(labels == part)
        z = rng.normal(size=(count, d)) if is_gaussian else noise(rng, count, d)
        z = np.exp(size_spread * rng.normal()) * z @ stretching(rng, d, unevenness, turns)
        x[labels == part] = z + distance * rng.normal(size=d) @ arrangement
    return x


def random_function(rng: Generator, x: Rows, d: int) -> Rows:
    """Apply a random network with one hidden layer and d outputs."""
    hidden = int(log_uniform(rng, 3, 32))
    frequency = log_uniform(rng, 0.3, 2) / np.sqrt(x.shape[1])
    h = frequency * x @ rng.normal(size=(x.shape[1], hidden)) + rng.normal(size=hidden)
    activations = [np.tanh, np.sin, np.abs, lambda h: np.logaddexp(0, 2 * h)]
    h = activations[rng.integers(4)](h)
    matrix = rng.normal(size=(hidden, d)) * (rng.random((hidden, d)) < rng.choice([0.3, 1]))
    return standardized(h @ matrix)


def sheet(rng: Generator, n: int, d: int) -> Rows:
    """Draw a few hidden factors, map them to d columns, and add noise of varying size."""
    factors = int(log_uniform(rng, 1, d + 3))
    z = standardized(clusters(rng, n, factors) if rng.random() < 0.6 else noise(rng, n, factors))
    bent = rng.uniform(0, 1)
    x = bent * random_function(rng, z, d)
    x += (1 - bent) * standardized(z @ rng.normal(size=(factors, d)))
    level = log_uniform(rng, 0.03, 0.8) * np.exp(rng.uniform(0, 0.9) * rng.normal(size=d))
    variation = rng.uniform(0, 0.9) * random_function(rng, z, rng.choice([1, d])).clip(-3, 3)
    return x + level * np.exp(variation) * noise(rng, n, d)


def causal_chain(rng: Generator, n: int, d: int) -> Rows:
    """Draw each column as a function of a few earlier ones, plus noise of its own kind."""
    x = np.empty((n, d))
    connection = rng.uniform(0.2, 1)
    for column in range(d):
        own = standardized(clusters(rng, n, 1) if rng.random() < 0.2 else noise(rng, n, 1))
        if column and rng.random() < connection:
            parents = x[:, rng.integers(column, size=rng.integers(1, 4))]
            is_linear = rng.random() < 0.5
            effect = (
                parents.sum(1, keepdims=True) if is_linear else random_function(rng, parents, 1)
            )
            variation = rng.uniform(0, 0.6) * random_function(rng, parents, 1).clip(-3, 3)
            own = standardized(effect) + log_uniform(rng, 0.08, 2) * np.exp(variation) * own
        x[:, column] = standardized(own)[:, 0]
    return x


def measured_repeatedly(rng: Generator, x: Rows, sample_size: int) -> Rows:
    """Make some rows the centres of groups, as when each subject is measured several times."""
    n, d = x.shape
    groups = int(np.clip(sample_size * log_uniform(rng, 0.03, 3), 4, n))
    shares = np.exp(rng.uniform(0, 1.5) * rng.normal(size=groups))
    labels = rng.choice(groups, n, p=shares / shares.sum())
    sizes = np.exp(rng.uniform(0, 0.8) * rng.normal(size=(groups, 1)))
    sizes = sizes * np.exp(rng.uniform(0, 1) * rng.normal(size=(groups, d)))
    within = x - x[rng.permutation(n)] if rng.random() < 0.5 else noise(rng, n, d)
    grouped = x[labels] + log_uniform(rng, 0.03, 0.5) * sizes[labels] * within
    is_kept = rng.random((groups, d)) < rng.choice([0, 0.1, 0.3])
    is_single = rng.random((n, 1)) < rng.choice([0, 0.2, 0.6])
    return np.where(is_kept[labels] | is_single, x, grouped)


def distorted(rng: Generator, x: Column, kind: int) -> Column:
    """Skew, squash or censor a standardized column, as an instrument or a unit may."""
    match kind:
        case 0:  # a positive quantity with a long tail
            return np.exp(log_uniform(rng, 0.15, 1.2) * x.clip(-8, 8)) + 1e-3 * x
        case 1:
            return np.sinh(rng.uniform(0.7, 2) * np.arcsinh(x) + rng.normal(0, 0.5))
        case 2:  # a share, between two bounds
            return np.tanh(rng.uniform(0.3, 1.2) * x + rng.normal(0, 0.5)) + 1e-3 * x
        case 3:  # dense and sparse stretches
            knots = rng.normal(size=rng.integers(1, 6))
            steps = np.tanh((x[:, None] - knots) / log_uniform(rng, 0.05, 0.7))
            return log_uniform(rng, 0.05, 1) * x + steps @ rng.exponential(size=len(knots))
        case 4:  # nearly zero below a threshold of detection
            floor = log_uniform(rng, 0.002, 0.4) * noise(rng, len(x), 1)[:, 0]
            threshold = rng.normal(-0.3, 0.8)
            return np.where(x > threshold, x - threshold + rng.choice([0, 1]) * rng.random(), floor)
        case _:  # a few levels, each with noise
            levels = np.floor(x.clip(-3, 3) / log_uniform(rng, 0.4, 4) + rng.random())
            return levels + rng.choice([1, rng.uniform(0.1, 1)]) * rng.random(len(x))


def law(rng: Generator, n: int, d: int, sample_size: int) -> Rows:
    """Draw n rows from a new random law. Its finest groups suit a sample of `sample_size`."""
    kind = rng.choice(4, p=[0.17, 0.28, 0.35, 0.2] if d > 1 else [0.3, 0.45, 0.15, 0.1])
    if kind == 0:
        return standardized(clusters(rng, n, d, is_gaussian=True))
    x = standardized([clusters, sheet, causal_chain][kind - 1](rng, n, d))
    if d > 1 and rng.random() < 0.2:
        is_moved = rng.permutation(d) < d // 2
        x[:, is_moved] += rng.uniform(0.2, 1.2) * random_function(rng, x[:, ~is_moved], d // 2)
    if rng.random() < (0.2 if d > 1 else 0.05):
        x = measured_repeatedly(rng, x, sample_size)

    x = standardized(x)
    share = rng.choice([0, 0.3, 1], p=[0.35, 0.3, 0.35])
    kinds = rng.choice(6, d, p=[0.33, 0.1, 0.1, 0.22, 0.15, 0.1])
    if rng.random() < 0.4:  # one instrument measured all columns
        kinds[:] = kinds[0]
    for column in np.flatnonzero(rng.random(d) < share):
        x[:, column] = distorted(rng, x[:, column], int(kinds[column]))
    x = standardized(x)

    if rng.random() < 0.15:
        is_outlier = rng.random((n, rng.choice([1, d]))) < log_uniform(rng, 0.002, 0.05) / d**0.5
        x += is_outlier * log_uniform(rng, 2, rng.choice([10, 1000])) * noise(rng, n, d)
    return x


def observe(rng: Generator, n: int, d: int, held_out: int) -> Observed:
    """Draw a law, and a sample of it with at most n atoms: plain, weighted, repeated or rounded."""
    binned = 0.04 if d <= 2 else 0
    kind = rng.choice(6, p=[0.72 - binned, 0.11, 0.03, 0.03, 0.11, binned]) if n > 15 else 0
    pool = {1: 3 * n, 5: int(log_uniform(rng, n, 50_000))}.get(kind, n)
    rows = law(rng, pool + held_out, d, n)
    x, test = rows[:pool], rows[pool:]
    weights = np.ones(pool)
    match kind:
        case 1:  # a biased sample, with the importance weights that undo the bias
            bias = rng.uniform(0.3, 2) * random_function(rng, x.clip(-4, 4), 1)[:, 0]
            chance = 0.01 + 0.99 / (1 + np.exp(rng.uniform(0, 1) - bias))
            kept = np.argsort(rng.random(pool) > chance, kind="stable")[:n]
            x, weights = x[kept], 1 / chance[kept]
        case 2:
            weights = np.exp(rng.uniform(0.2, 1.3) * rng.normal(size=n))
        case 3:  # repeated rows, as from a Markov chain or the bootstrap
            weights = rng.geometric(rng.uniform(0.15, 0.8), n).astype(float)
            return Observed(x, weights, weights.sum(), test)
        case 4:
            step = _spread(x) * np.exp(rng.uniform(np.log(0.03), np.log(1.2), d))
            is_rounded = rng.random(d) < rng.choice([0.4, 1])
            x = np.where(is_rounded, _rounded(x, step), x)
        case 5:  # a histogram
            step = _spread(x) * log_uniform(rng, 0.08, 0.8)
            while len((bins := np.unique(_rounded(x, step), axis=0, return_counts=True))[1]) > n:
                step *= 1.6
            return Observed(bins[0], bins[1].astype(float), pool, test)
    return Observed(x, weights, effective_count(weights), test)


def _spread(x: Rows) -> Float[np.ndarray, " d"]:
    low, high = np.quantile(x, [0.1, 0.9], axis=0)
    return (high - low) / 2.56


def _rounded(x: Rows, step: Float[np.ndarray, " d"]) -> Rows:
    return step * np.round(x / step)
