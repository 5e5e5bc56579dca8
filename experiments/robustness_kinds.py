"""The kinds of problem that shaped the defaults. Each draws groups with their targets."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float
from sklearn.datasets import load_breast_cancer

Rng = np.random.Generator
Cloud = Float[np.ndarray, "n d"]


class Group(NamedTuple):
    """One example."""

    x: Cloud
    y: Any
    given: Any = None


class Kind(NamedTuple):
    """A problem, and how to draw one group of it from (rng, atoms, noise)."""

    target: Literal["class", "number", "row classes", "row numbers", "measure"]
    draw: Callable[[Rng, int, float], Group]
    groups: int
    atoms: int


def coin_flips(rng: Rng, atoms: int, noise: float) -> Group:
    """The label has nothing to do with the points."""
    return Group(rng.normal(size=(atoms, 2)), rng.integers(2))


def rare_atom(rng: Rng, atoms: int, noise: float) -> Group:
    """Half of the groups have one atom far out in one column. Some labels are flipped."""
    x, has_it = rng.normal(size=(atoms, 4)), rng.integers(2)
    x[0, 2] += 8 * has_it
    return Group(x, has_it ^ (rng.random() < noise / 2))


def largest(rng: Rng, atoms: int, noise: float) -> Group:
    """The label is the largest of some exponential values."""
    x = rng.exponential(size=(atoms, 1))
    return Group(x, x.max() + noise * rng.normal())


def dose_response(rng: Rng, atoms: int, noise: float) -> Group:
    """The label is the group's spread, times the response to a dose from a dilution series."""
    spread, dose = rng.uniform(1, 3), 10.0 ** rng.integers(-3, 4)
    label = spread / (1 + dose / 0.3) + noise * rng.normal()
    return Group(spread * rng.normal(size=(atoms, 1)), label, dose)


def rank(rng: Rng, atoms: int, noise: float) -> Group:
    """Each atom's target is its rank in its group."""
    x = rng.normal(0, 2) + rng.uniform(0.5, 2) * rng.normal(size=(atoms, 1))
    return Group(x, x[:, 0].argsort().argsort() / atoms + noise / 4 * rng.normal(size=atoms))


def two_drugs(rng: Rng, atoms: int, noise: float) -> Group:
    """One drug shifts a population, and the other splits it in two."""
    centre, drug = rng.normal(size=2), rng.choice(["shift", "split"])
    x, y = centre + rng.normal(size=(2, atoms, 2))
    y[:, 0] += 3 if drug == "shift" else 4 * np.sign(y[:, 0] - centre[0])
    return Group(x, y + noise * rng.normal(size=2), drug)


def peaks(rng: Rng, atoms: int, noise: float) -> Group:
    """A group has one peak or two, with the same mean and variance."""
    has_two = rng.integers(2)
    x = 0.9 * rng.choice([-1, 1], atoms) + 0.436 * rng.normal(size=atoms)
    x = x if has_two else rng.normal(size=atoms)
    return Group((x + noise * rng.normal(size=atoms) + rng.normal())[:, None], has_two)


def correlation(rng: Rng, atoms: int, noise: float) -> Group:
    """The label is the correlation of two columns, which no column shows on its own."""
    rho, (a, b) = rng.uniform(-0.9, 0.9), rng.normal(size=(2, atoms))
    return Group(np.c_[a, rho * a + np.sqrt(1 - rho**2) * b], rho + noise * rng.normal())


def counts(rng: Rng, atoms: int, noise: float) -> Group:
    """The points are counts with heavy tails, and the label is the log of their typical rate."""
    level = rng.normal(1, 1)
    x = rng.poisson(np.exp(level + 2 * rng.normal(size=(atoms, 3))))
    return Group(x.astype(float), level + noise * rng.normal())


@functools.cache
def _biopsies() -> tuple[np.ndarray, np.ndarray]:
    x, is_benign = load_breast_cancer(return_X_y=True)
    return np.asarray(x), 1 - np.asarray(is_benign)


def malignant_share(rng: Rng, atoms: int, noise: float) -> Group:
    """Real biopsies are dealt into groups, whose label is the share of malignant ones."""
    x, is_malignant = _biopsies()
    chances = np.where(is_malignant, share := rng.random(), 1 - share)
    rows = rng.choice(len(x), atoms, p=chances / chances.sum())
    return Group(_measured_again(x[rows], rng), is_malignant[rows].mean() + noise * rng.normal())


def batch_effect(rng: Rng, atoms: int, noise: float) -> Group:
    """Each real biopsy has its class, and each group its own gain and offset in every column."""
    x, is_malignant = _biopsies()
    rows, spread = rng.integers(len(x), size=atoms), x.std(0)
    offsets = 10 * noise * spread * rng.normal(size=len(spread))
    gains = np.exp(noise * rng.normal(size=len(spread)))
    return Group(gains * _measured_again(x[rows], rng) + offsets, is_malignant[rows])


def _measured_again(x: Cloud, rng: Rng) -> Cloud:
    """The same biopsies occur in many groups, so each copy gets an error of its own."""
    return x * np.exp(0.1 * rng.normal(size=x.shape))


def growth(rng: Rng, atoms: int, noise: float) -> Group:
    """Each positive amount approaches a capacity, so that the skew of a population reverses."""
    level = rng.normal(-1, 0.5, 2)
    x, y = np.exp(level + 0.5 * rng.normal(size=(2, atoms, 2)))
    return Group(x, 8 * y / (1 + 4 * y) * np.exp(noise * rng.normal(size=2)))


# The estimators' defaults were chosen with these problems in view.
SEEN = {
    "Coin flips": Kind("class", coin_flips, 100, 8),
    "A rare atom": Kind("class", rare_atom, 100, 32),
    "The largest value": Kind("number", largest, 100, 16),
    "A dilution series": Kind("number", dose_response, 120, 16),
    "Each atom's rank": Kind("row numbers", rank, 60, 16),
    "Two drugs": Kind("measure", two_drugs, 24, 48),
    "One peak or two": Kind("class", peaks, 100, 32),
    "A correlation": Kind("number", correlation, 120, 32),
    "Counts": Kind("number", counts, 100, 16),
    "Share of malignant biopsies": Kind("number", malignant_share, 90, 12),
    "Biopsies with batch effects": Kind("row classes", batch_effect, 30, 24),
    "Growth to a capacity": Kind("measure", growth, 18, 48),
}
