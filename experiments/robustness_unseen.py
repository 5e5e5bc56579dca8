"""The kinds of problem that were written once the estimators' defaults were fixed."""

import functools

import numpy as np
from robustness_kinds import Group, Kind, Rng
from sklearn.datasets import load_diabetes, load_digits, load_wine


@functools.cache
def _table(name: str) -> tuple[np.ndarray, np.ndarray]:
    load = {"diabetes": load_diabetes, "digits": load_digits, "wine": load_wine}[name]
    x, y = load(return_X_y=True)
    return np.asarray(x), np.asarray(y)


def clusters(rng: Rng, atoms: int, noise: float) -> Group:
    """The class tells whether two, three or four clusters lie on a circle, at any angle."""
    extra = rng.integers(3)
    angles = rng.uniform(0, 2 * np.pi) + 2 * np.pi * rng.integers(2 + extra, size=atoms) / (
        2 + extra
    )
    x = np.c_[np.cos(angles), np.sin(angles)]
    return Group(x + noise * rng.normal(size=x.shape), extra)


def tails(rng: Rng, atoms: int, noise: float) -> Group:
    """One group in five has Student's law in place of the normal one, with the same variance."""
    is_heavy = int(rng.random() < 0.2)
    x = rng.standard_t(3, (atoms, 2)) / np.sqrt(3) if is_heavy else rng.normal(size=(atoms, 2))
    return Group(np.exp(noise * rng.normal()) * x, is_heavy)


def odd_digit(rng: Rng, atoms: int, noise: float) -> Group:
    """The points are drawn from the ink of a real digit, and the class tells whether it is odd."""
    images, digits = _table("digits")
    index = rng.integers(len(images))
    pixels = rng.choice(64, atoms, p=images[index] / images[index].sum())
    x = np.transpose(np.divmod(pixels, 8)) + noise * rng.normal(size=(atoms, 2))
    return Group(x, digits[index] % 2)


def slope(rng: Rng, atoms: int, noise: float) -> Group:
    """The label is the slope of the second column against the first."""
    label, first = rng.normal(), rng.normal(rng.normal(), 1, atoms)
    return Group(np.c_[first, label * first + 5 * noise * rng.normal(size=atoms)], label)


def dropouts(rng: Rng, atoms: int, noise: float) -> Group:
    """The label is the share of cells that express two genes. Half of all readings are 0."""
    share = rng.uniform(0, 0.6)
    rates = np.where(rng.random((atoms, 1)) < share, [20, 8, 2], [1, 1, 2])
    x = rng.poisson(rates * np.exp(noise * rng.normal())) * rng.integers(2, size=(atoms, 3))
    return Group(x.astype(float), share)


def clinics(rng: Rng, atoms: int, noise: float) -> Group:
    """Real patients are dealt into clinics, whose label is the mean progression of diabetes."""
    x, progression = _table("diabetes")
    chances = np.exp(x @ rng.normal(size=x.shape[1]) / x.std() / 3)
    rows = rng.choice(len(x), atoms, p=chances / chances.sum())
    measured = x[rows] + noise * x.std() * rng.normal(size=x[rows].shape)
    return Group(measured, progression[rows].mean() / progression.std())


def denoising(rng: Rng, atoms: int, noise: float) -> Group:
    """Each atom is a noisy copy of one of its group's three values, which is its target."""
    clean = rng.choice(rng.normal(0, 2, 3), atoms)
    return Group((clean + 3 * noise * rng.normal(size=atoms))[:, None], clean)


def strangers(rng: Rng, atoms: int, noise: float) -> Group:
    """Most atoms lie near their group's own line, and the class marks those that do not."""
    angle, is_stranger = rng.uniform(0, np.pi), 1 * (rng.random(atoms) < 0.15)
    along = 2 * rng.normal(size=(atoms, 1)) * [np.cos(angle), np.sin(angle)]
    x = np.where(is_stranger[:, None], 1.5 * rng.normal(size=(atoms, 2)), along)
    return Group(x + noise * rng.normal(size=x.shape), is_stranger)


def cultivars(rng: Rng, atoms: int, noise: float) -> Group:
    """Each real wine has its cultivar, and each laboratory its own gain in every column."""
    x, cultivar = _table("wine")
    rows = rng.integers(len(x), size=atoms)
    errors = 0.1 * rng.normal(size=x[rows].shape) + noise * rng.normal(size=x.shape[1])
    return Group(x[rows] * np.exp(errors), cultivar[rows])


def turning(rng: Rng, atoms: int, noise: float) -> Group:
    """A long population turns around the origin, by an angle that is given."""
    angle = rng.uniform(0, 1.5)
    x, y = rng.normal(size=2) + [2, 0.4] * rng.normal(size=(2, atoms, 2))
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return Group(x, y @ rotation + noise * rng.normal(size=2), angle)


def selection(rng: Rng, atoms: int, noise: float) -> Group:
    """Only the fitter half of a population survives."""
    centre = rng.normal(size=3)
    x, more = (centre + rng.normal(size=(count, 3)) for count in (atoms, 2 * atoms))
    fitness = more[:, 0] + more[:, 1] + 3 * noise * rng.normal(size=2 * atoms)
    return Group(x, more[fitness.argsort()[atoms:]])


def wells(rng: Rng, atoms: int, noise: float) -> Group:
    """Particles on a line settle into the nearer of two wells."""
    x, y = rng.normal(0, 0.7) + rng.normal(size=(2, atoms, 1))
    return Group(x, 2 * np.tanh(3 * y) + noise * rng.normal(size=y.shape))


UNSEEN = {
    "The number of clusters": Kind("class", clusters, 120, 24),
    "Heavy tails in a rare class": Kind("class", tails, 150, 32),
    "Odd digits": Kind("class", odd_digit, 150, 32),
    "A slope": Kind("number", slope, 120, 16),
    "Genes with dropouts": Kind("number", dropouts, 90, 32),
    "Clinics": Kind("number", clinics, 90, 12),
    "Denoising": Kind("row numbers", denoising, 60, 16),
    "Strangers to a line": Kind("row classes", strangers, 60, 24),
    "Wines with batch effects": Kind("row classes", cultivars, 30, 16),
    "Turning by a given angle": Kind("measure", turning, 24, 48),
    "Selection": Kind("measure", selection, 18, 48),
    "Two wells": Kind("measure", wells, 18, 48),
}
