"""The formulas, in NumPy and float64. They share no code with the rest of mtt."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

Points = Float[np.ndarray, "n d"]
Weights = Float[np.ndarray, " n"]
Heads = Float[np.ndarray, "atoms H size"]
Table = Float[np.ndarray, "n m"]

_PROJECTIONS = "query", "key", "value"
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


def drawn(seed: int, *shape: int) -> np.ndarray:
    """Uniform in [−1, 1], and the same in float32 as in float64."""
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32).astype(float)


def error(found: ArrayLike, true: ArrayLike) -> float:
    """The largest error, as a share of the largest true value."""
    return float(np.abs(np.asarray(found, float) - true).max() / np.abs(true).max())


def attention(
    q: Heads, k: Heads, v: Heads, w: Weights, visible: np.ndarray, g: Heads, space: int
) -> list[np.ndarray]:
    """The averages, the log-masses, and the gradients of ⟨g, averages⟩ in q, k, v and log w."""
    q, k, v, g = (array.swapaxes(0, 1) for array in (q, k, v, g))
    (x, q), (y, k) = np.split(q, [space], -1), np.split(k, [space], -1)
    root = math.sqrt(q.shape[-1])
    p = visible * w * np.exp(q @ k.mT / root - np.stack(list(map(costs, x, y))))
    log_mass = np.log(p.sum(-1) / (visible * w).sum(-1))
    p /= p.sum(-1, keepdims=True)
    out = p @ v
    ds = p * (g @ v.mT - (g * out).sum(-1, keepdims=True))
    dq = np.concatenate([2 * (ds @ y - ds.sum(2)[..., None] * x), ds @ k / root], -1)
    dk = np.concatenate([2 * (ds.mT @ x - ds.sum(1)[..., None] * y), ds.mT @ q / root], -1)
    per_head = out, log_mass, dq, dk, p.mT @ g
    return [*(array.swapaxes(0, 1) for array in per_head), ds.sum((0, 1))]


def geometric_transformer(theta: dict[str, np.ndarray], mu: Cloud) -> Points:
    """The images of the atoms under a new `GeometricTransformer`, given its parameters by path."""

    def linear(name: str, h: Points) -> Points:
        return h @ theta[f"{name}/kernel"] + theta.get(f"{name}/bias", 0)

    def soft_norm(h: Points) -> Points:
        return h / np.sqrt(1 + np.square(h).mean(1, keepdims=True) / 4)

    def attend(name: str, h: Points) -> Points:
        gammas = np.exp(theta[f"{name}/log_gamma"])
        qkv = (np.split(linear(f"{name}/{part}", h), len(gammas), 1) for part in _PROJECTIONS)
        heads = []
        for gamma, q, k, v in zip(gammas, *qkv, strict=True):
            p = mu.weights * np.exp(q @ k.T / math.sqrt(q.shape[1]) - gamma * costs(x, x))
            mass = p.sum(1, keepdims=True)
            heads.append(
                np.hstack([p @ v, math.sqrt(gamma) * (p @ x - mass * x), mass]) / (mass + 1)
            )
        return linear(f"{name}/output", np.hstack(heads))

    def mlp(name: str, h: Points) -> Points:
        gate = linear(f"{name}/gate", h)
        return linear(f"{name}/down", linear(f"{name}/up", h) * gate / (1 + np.exp(-gate)))

    x = mu.points
    h = linear("embedding", x)
    for block in sorted({path.split("/mlp/")[0] for path in theta if "/mlp/" in path}):
        h = h + attend(f"{block}/mixer", soft_norm(h))
        h = h + mlp(f"{block}/mlp", soft_norm(h))
    return linear("output", h)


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
