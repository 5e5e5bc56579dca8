"""Claim: a transformer classifies digits as measures, and reads other resolutions untrained.

The split is the demo's: the first 1,347 of scikit-learn's digits train, and the last 450 test.
Validation is four-fold, on runs of the training digits. One fold alone tells no settings apart.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import protocol
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from muon import muon
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import mtt

SIDE, TRAINING, FOLDS, WAVES = 8, 1347, 4, 4

Images = Float[np.ndarray, "count side side"]


@dataclass(frozen=True, kw_only=True)
class Config(protocol.Contest):
    """Classify handwritten digits, at their own resolution and at others."""

    networks: tuple[protocol.Network, ...] = ("Transformer", "Deep Sets")
    muon: bool = True
    """Whether Muon takes the place of the named optimiser. It does better on validation digits."""
    steps: int = 4000
    width: int = 64
    depth: int = 2
    octaves: int = 2
    learning_rate: float = 0.005
    distortion: float = 0.1
    """The deviation of each entry of the random affine map."""
    bend: float = 0.06
    """The amplitude of each random wave that bends the strokes."""
    jitter: float = 0.02
    """The deviation of each atom's own random step."""
    sides: tuple[int, ...] = (5, 6, 8, 12, 16, 32)
    """The resolutions to score at."""


class Distorted(mtt.Model):
    """A classifier that sees each digit moved and reweighted at random."""

    def __init__(self, classifier: mtt.Readout, config: Config) -> None:
        self.classifier = classifier
        self.distortion, self.bend, self.jitter = config.distortion, config.bend, config.jitter

    def __call__(self, mu: mtt.Measure, *, key: PRNGKeyArray) -> Float[Array, " 10"]:
        """The logits."""
        keys = iter(jax.random.split(key, 7))

        def normal(deviation: float, *shape: int) -> Array:
            return deviation * jax.random.normal(next(keys), shape)

        phases = jax.random.uniform(next(keys), (WAVES,), maxval=2 * np.pi)
        waves = jnp.sin(mu.points @ normal(2, 2, WAVES) + phases)
        y = mu.points + waves @ normal(self.bend, WAVES, 2)
        affine = normal(self.distortion, 3, 2)
        y += y @ affine[:2] + affine[2] / 2 + normal(self.jitter, *y.shape)
        ink = mu.weights ** jnp.exp(normal(0.4))  # which thickens or thins every stroke
        return self.classifier(mtt.Measure(y, ink * jnp.exp(normal(0.2, mu.size))))


def resampled(images: Images, side: int) -> Images:
    """The same ink on another grid: each old pixel is shared out by the areas that overlap."""
    old, new = np.linspace(0, 1, images.shape[-1] + 1), np.linspace(0, 1, side + 1)
    overlap = np.minimum(new[1:, None], old[1:]) - np.maximum(new[:-1, None], old[:-1])
    shares = overlap.clip(0) * images.shape[-1]
    return shares @ images @ shares.T


def as_measures(images: Images) -> mtt.Measure:
    """Images of any resolution on one square: that whose 8 × 8 centres span [−1, 1]²."""
    mu, side = mtt.Measure.from_image(images), images.shape[-1]
    return mu.with_points(mu.points * (1 - 1 / side) / (1 - 1 / SIDE))


def classifier(network: Any, data: mtt.Dataset, config: Config, seed: int) -> mtt.Readout:
    """A network of this kind, trained on distorted digits."""
    rngs, width = nnx.Rngs(seed), config.width
    body = network(2, width, width=width, depth=config.depth, octaves=config.octaves, rngs=rngs)
    body.units.freeze()  # the octaves suit the spacing of the pixels on this square
    model = Distorted(mtt.Readout(body, mtt.MLP(width, 10, rngs=rngs)), config)
    options = {"optimizer": config.optimizer, "learning_rate": config.learning_rate}
    if config.muon:
        options = {"optimizer": muon(config.learning_rate, config.steps)}
    return protocol.trained(model, data, config.steps, seed, batch_size=32, **options).classifier


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """The accuracy in per cent, at each resolution."""
    bunch: Any = load_digits()
    images, labels, table = bunch.images, bunch.target, {}
    known, unseen = np.split(np.arange(len(labels)), [TRAINING])
    held_out = [unseen] if config.split == "test" else np.array_split(known, FOLDS)
    folds = [(np.setdiff1d(known, scored), scored) for scored in held_out]
    tests = {f"{n} × {n}": resampled(images, n) for n in config.sides}

    def score(name: str, guesses: list[dict[str, Any]]) -> None:
        truth = labels[np.concatenate(held_out)]
        right = {c: np.concatenate([fold[c] for fold in guesses]) == truth for c in tests}
        protocol.record(table, name, {column: 100 * r.mean() for column, r in right.items()})

    def by_network(
        network: Any, seed: int, train: np.ndarray, scored: np.ndarray
    ) -> dict[str, Any]:
        data = mtt.Dataset(as_measures(images[train]), labels[train], holdout=0)
        model = classifier(network, data, config, seed)
        return {
            c: protocol.each(model, as_measures(x[scored])).argmax(-1) for c, x in tests.items()
        }

    def by_svc(train: np.ndarray, scored: np.ndarray) -> dict[str, Any]:
        svc = GridSearchCV(SVC(), {"C": [1, 10, 100], "gamma": [2.5e-4, 5e-4, 1e-3, 2e-3]})
        svc.fit(bunch.data[train], labels[train])
        # An SVC takes 64 numbers, so other resolutions must first go back to 8 × 8.
        pixels = {c: resampled(x[scored], SIDE).reshape(-1, SIDE**2) for c, x in tests.items()}
        return {column: svc.predict(x) for column, x in pixels.items()}

    for name, network in config.contenders():
        for seed in range(config.seeds):
            score(name, [by_network(network, seed, *fold) for fold in folds])
    score("SVC on pixels", [by_svc(*fold) for fold in folds])
    return table, draw(table, {column: x[held_out[0][0]] for column, x in tests.items()})


def draw(table: protocol.Table, digit: dict[str, np.ndarray]) -> Figure:
    """One digit at each resolution, above the accuracy there."""
    figure = Figure(figsize=(7, 5), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=[1, 2.4], squeeze=False)[:, 0]
    panels = above.subplots(1, len(digit), squeeze=False)[0]
    for ax, (column, image) in zip(panels, digit.items(), strict=True):
        ax.imshow(image, cmap="gray_r")
        ax.set(title=column, xticks=[], yticks=[])
    ax = below.subplots()
    for name, cells in table.items():
        protocol.curve(ax, list(cells), cells.values(), name)
    ax.set(xlabel="resolution; training sees only 8 × 8", ylabel="accuracy, %")
    ax.legend()
    return figure


if __name__ == "__main__":
    protocol.run("digits", Config, main)
