"""Claim: a transformer classifies digits as measures, and reads other resolutions untrained.

The split is the demo's: the first 1,347 of scikit-learn's digits train, and the last 450 test.
For validation, the last 347 training digits are held out instead.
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
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import mtt

SIDE = 8
SPLITS = {"test": (1347, 1797), "validation": (1000, 1347)}

Images = Float[np.ndarray, "count side side"]


@dataclass(frozen=True, kw_only=True)
class Config(protocol.Settings):
    """Classify handwritten digits, at their own resolution and at others."""

    steps: int = 4000
    width: int = 64
    depth: int = 2
    octaves: int = 2
    distortion: float = 0.1
    """The deviation of each entry of the random affine map."""
    jitter: float = 0.05
    """The deviation of each atom's own random step."""
    sides: tuple[int, ...] = (5, 6, 8, 12, 16, 32)
    """The resolutions to score at."""


class Distorted(mtt.Model):
    """A classifier that sees each digit moved and reweighted at random."""

    def __init__(self, classifier: mtt.Readout, distortion: float, jitter: float) -> None:
        self.classifier, self.distortion, self.jitter = classifier, distortion, jitter

    def __call__(self, mu: mtt.Measure, *, key: PRNGKeyArray) -> Float[Array, " 10"]:
        """The logits."""
        keys = jax.random.split(key, 3)
        affine = self.distortion * jax.random.normal(keys[0], (3, 2))
        steps = self.jitter * jax.random.normal(keys[1], mu.points.shape)
        ink = mu.weights * jnp.exp(0.2 * jax.random.normal(keys[2], mu.weights.shape))
        moved = mu.points + mu.points @ affine[:2] + affine[2] / 2 + steps
        return self.classifier(mtt.Measure(moved, ink))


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


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """The accuracy in per cent, at each resolution."""
    bunch: Any = load_digits()
    (cut, end), table = SPLITS[config.split], {}
    data = mtt.Dataset(as_measures(bunch.images[:cut]), bunch.target[:cut], holdout=0)
    tests = {f"{n} × {n}": resampled(bunch.images[cut:end], n) for n in config.sides}

    def score(name: str, guesses: dict[str, Any]) -> None:
        right = {column: guess == bunch.target[cut:end] for column, guess in guesses.items()}
        protocol.record(table, name, {column: 100 * np.mean(r) for column, r in right.items()})

    for name, network in protocol.NETWORKS.items():
        for seed in range(config.seeds):
            rngs, width = nnx.Rngs(seed), config.width
            body = network(
                2, width, width=width, depth=config.depth, octaves=config.octaves, rngs=rngs
            )
            model = Distorted(
                mtt.Readout(body, mtt.MLP(width, 10, rngs=rngs)), config.distortion, config.jitter
            )
            model = protocol.trained(model, data, config.steps, seed, batch_size=32)
            logits = {c: protocol.each(model.classifier, as_measures(x)) for c, x in tests.items()}
            score(name, {column: values.argmax(-1) for column, values in logits.items()})

    # An SVC takes 64 numbers, so other resolutions must first go back to 8 × 8.
    svc = GridSearchCV(SVC(), {"C": [1, 10, 100], "gamma": [2.5e-4, 5e-4, 1e-3, 2e-3]})
    svc.fit(bunch.data[:cut], bunch.target[:cut])
    pixels = {column: resampled(x, SIDE).reshape(len(x), -1) for column, x in tests.items()}
    score("SVC on pixels", {column: svc.predict(x) for column, x in pixels.items()})

    figure = Figure(figsize=(7, 5), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=[1, 2.4])
    for ax, (column, images) in zip(
        above.subplots(1, len(tests), squeeze=False)[0], tests.items(), strict=True
    ):
        ax.imshow(images[0], cmap="gray_r")
        ax.set(title=column, xticks=[], yticks=[])
    ax = below.subplots()
    for name, cells in table.items():
        protocol.curve(ax, list(cells), cells.values(), name)
    ax.set(xlabel="resolution; training sees only 8 × 8", ylabel="accuracy, %")
    ax.legend()
    return table, figure


if __name__ == "__main__":
    protocol.run("digits", Config, main)
