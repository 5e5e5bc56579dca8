"""The formulas, in NumPy and float64. They share no code with the rest of mtt."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Points = Float[np.ndarray, "n d"]
Weights = Float[np.ndarray, " n"]
Heads = Float[np.ndarray, "atoms H size"]
Table = Float[np.ndarray, "n m"]

_MISPLACED = 1e-9  # of the mass, at which Sinkhorn's iteration stops


class Cloud(NamedTuple):
    """A measure, whose weights sum to 1."""

    points: Points
    weights: Weights

    @property
    def mean(self) -> Float[np.ndarray, " d"]:
        return self.weights @ self.points

    @property
    def covariance(self) -> Float[np.ndarray, "d d"]:
        return np.cov(self.points.T, aweights=self.weights, ddof=0)


def attention(
    q: Heads, k: Heads, v: Heads, w: Weights, visible: np.ndarray, g: Heads
) -> list[np.ndarray]:
    """The averages, the log-masses, and the gradients of ⟨g, averages⟩ in q, k, v and log w."""
    q, k, v, g = (array.swapaxes(0, 1) for array in (q, k, v, g))
    root = math.sqrt(q.shape[-1])
    p = visible * w * np.exp(q @ k.mT / root)
    log_mass = np.log(p.sum(-1) / (visible * w).sum(-1))
    p /= p.sum(-1, keepdims=True)
    out = p @ v
    ds = p * (g @ v.mT - (g * out).sum(-1, keepdims=True))
    per_head = out, log_mass, ds @ k / root, ds.mT @ q / root, p.mT @ g
    return [*(array.swapaxes(0, 1) for array in per_head), ds.sum((0, 1))]


def costs(x: Points, y: Points) -> Table:
    """|x − y|²."""
    return np.square(x[:, None] - y).sum(-1)


def matched(x: Points, y: Points) -> float:
    """W₂, between as many atoms of equal weight."""
    from scipy.optimize import linear_sum_assignment

    table = costs(x, y)
    return math.sqrt(table[linear_sum_assignment(table)].mean())


def sliced(x: Points, y: Points, lines: Points) -> float:
    """The root mean square of W₂ between such atoms' projections."""
    lines = lines / np.linalg.norm(lines, axis=1, keepdims=True)
    return math.sqrt(np.square(np.sort(x @ lines.T, 0) - np.sort(y @ lines.T, 0)).mean())


def energy(mu: Cloud, nu: Cloud) -> float:
    """2 E|X − Y| − E|X − X′| − E|Y − Y′|."""

    def mean_distance(a: Cloud, b: Cloud) -> float:
        return float(a.weights @ np.sqrt(costs(a.points, b.points)) @ b.weights)

    return 2 * mean_distance(mu, nu) - mean_distance(mu, mu) - mean_distance(nu, nu)


def _scalings(mu: Cloud, nu: Cloud, epsilon: float) -> tuple[Weights, Weights]:
    """exp(f/ε) and exp(g/ε)."""
    gibbs = np.exp(-costs(mu.points, nu.points) / epsilon)
    v = np.ones_like(nu.weights)
    while True:
        u = 1 / (gibbs @ (nu.weights * v))
        received = (mu.weights * u) @ gibbs
        if nu.weights @ np.abs(v * received - 1) < _MISPLACED:
            return u, v
        v = 1 / received


def divergence(mu: Cloud, nu: Cloud, relative_epsilon: float) -> float:
    """Sinkhorn's."""
    epsilon = relative_epsilon * np.trace(mu.covariance + nu.covariance)

    def value(a: Cloud, b: Cloud) -> float:
        u, v = _scalings(a, b, epsilon)
        return epsilon * (a.weights @ np.log(u) + b.weights @ np.log(v))

    return value(mu, nu) - (value(mu, mu) + value(nu, nu)) / 2


def entropic_map(mu: Cloud, x: Points, nu: Cloud, epsilon: float) -> Points:
    """From μ to ν."""
    _, v = _scalings(mu, nu, epsilon)
    return _average(np.exp(-costs(x, nu.points) / epsilon) * nu.weights * v, nu.points)


def _average(odds: Table, points: Points) -> Points:
    return odds @ points / odds.sum(1, keepdims=True)


def _window(mu: Cloud, x: Points, bandwidth: float) -> Table:
    return np.exp(-costs(x, mu.points) / (2 * bandwidth**2)) * mu.weights


def density(mu: Cloud, x: Points, bandwidth: float) -> Points:
    """Of μ under a Gaussian blur."""
    volume = (2 * np.pi * bandwidth**2) ** (x.shape[1] / 2)
    return _window(mu, x, bandwidth).sum(1, keepdims=True) / volume


def mean_shift(mu: Cloud, x: Points, bandwidth: float) -> Points:
    """The mean under a Gaussian window."""
    return _average(_window(mu, x, bandwidth), mu.points)


def cdf(mu: Cloud, x: Points) -> Points:
    """The mass below x in every coordinate."""
    return (mu.points <= x[:, None]).all(-1) @ mu.weights[:, None]


def quantiles(mu: Cloud, x: Points) -> Points:
    """Of each coordinate, at the level (x + 1)/2."""
    columns = [
        np.quantile(y, (levels + 1) / 2, weights=mu.weights, method="inverted_cdf")
        for y, levels in zip(mu.points.T, x.T, strict=True)
    ]
    return np.stack(columns, 1)


def standardised(mu: Cloud, x: Points) -> Points:
    """Coordinate by coordinate."""
    return (x - mu.mean) / np.sqrt(np.diag(mu.covariance))


def whitened(mu: Cloud, x: Points) -> Points:
    """Σ^(−1/2) (x − mean)."""
    values, vectors = np.linalg.eigh(mu.covariance)
    return (x - mu.mean) @ (vectors / np.sqrt(values)) @ vectors.T
