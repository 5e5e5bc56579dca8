"""Claim: squared distances between 128 numbers for each digit equal their Sinkhorn divergences.

After Haviv et al., "Wasserstein Wormhole" (ICML 2024), who report a correlation of 0.983, and 98.6%
for a classifier on the embeddings. A digit is its pixels on [−1, 1]², weighted by intensity. The
network reads them merged 2 × 2, and every distance that it is judged by is between whole digits.
"""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import mnist
import numpy as np
import protocol
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from sklearn.decomposition import PCA

import mtt

SIZE, EPSILON, ITERATIONS = 128, 0.1, 16
BLOCK = 16  # digits in a step, which has all their pairs
AXIS = np.linspace(-1, 1, mnist.SIDE, dtype=np.float32)
KERNEL = np.exp(-((AXIS[:, None] - AXIS) ** 2) / EPSILON)  # along one axis
PIXELS = np.array(mtt.Measure.from_image(np.ones((mnist.SIDE, mnist.SIDE))).points)

Image = Float[Array, "*batch 28 28"]
Method = Literal["Geometric", "Sliced", "Linearised", "MeasureEmbedding"]


@dataclass(frozen=True, kw_only=True)
class Config(mnist.Settings):
    """Embed digits, without their labels."""

    steps: int = 4000
    width: int = 48
    depth: int = 2
    octaves: int = 2
    atoms: int = 72
    """How many merged atoms of a digit the network reads."""
    learning_rate: float = 0.005
    pairs: int = 2000
    """How many pairs to score on."""
    classifier_steps: int = 6000
    methods: tuple[Method, ...] = ("Geometric", "Sliced", "Linearised")


def ink(images: Image) -> Image:
    """Each pixel's share."""
    return images / images.sum((-2, -1), keepdims=True, dtype=jnp.float32)


def blur(image: Image) -> Image:
    """∫ exp(−|x − y|²/ε) image(dy), which on a grid goes axis by axis."""
    return jnp.matmul(KERNEL, image) @ KERNEL


def scalings(a: Image, b: Image) -> tuple[Image, Image]:
    """Sinkhorn's exp(f/ε) and exp(g/ε)."""

    def iteration(_: int, both: tuple[Image, Image]) -> tuple[Image, Image]:
        u = 1 / blur(b * both[1])
        return u, 1 / blur(a * u)

    return jax.lax.fori_loop(0, ITERATIONS, iteration, (jnp.ones_like(a), jnp.ones_like(b)))


def entropic_cost(a: Image, b: Image) -> Float[Array, "*batch"]:
    """OT_ε(a, b) = ∫ f da + ∫ g db."""
    u, v = scalings(a, b)
    return EPSILON * (a * jnp.log(u) + b * jnp.log(v)).sum((-2, -1))


def divergences(a: Image, i: np.ndarray, j: np.ndarray) -> Float[Array, " pairs"]:
    """Between the digits a[i] and a[j]."""
    own = entropic_cost(a, a)
    return entropic_cost(a[i], a[j]) - (own[i] + own[j]) / 2


class Embedding(mtt.Model):
    """ρ(∫ gelu(Λ(μ, y)) dμ(y))."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        body = mtt.GeometricTransformer(
            2, SIZE, width=config.width, depth=config.depth, octaves=config.octaves, rngs=rngs
        )
        body.units.freeze()  # the octaves suit the square on which the images lie
        then = mtt.MLP(SIZE, SIZE, 2 * SIZE, skip=True, rngs=rngs)
        self.readout = mtt.Readout(mtt.Pointwise(jax.nn.gelu) @ body, then)
        self.atoms = config.atoms

    def __call__(self, image: Image) -> Float[Array, " 128"]:
        """One digit's numbers."""
        return 0.1 * self.readout(mnist.merged(mtt.Measure(PIXELS, image.ravel()), self.atoms))


def stress(model: Embedding, example: mtt.Example, key: PRNGKeyArray) -> Array:
    """The root-mean-square error over all pairs. The example's atoms are whole digits."""
    a = ink(example.mu.points.reshape(-1, mnist.SIDE, mnist.SIDE))
    z = jax.vmap(model)(a)
    i, j = np.triu_indices(len(a), 1)
    errors = ((z[i] - z[j]) ** 2).sum(-1) - divergences(a, i, j)
    return jnp.sqrt((errors**2).mean())


def learnt(images: np.ndarray, config: Config, seed: int) -> Embedding:
    """A trained embedding."""
    rows = jnp.asarray(images.reshape(len(images), -1))
    task = mtt.Task(lambda key: mtt.Measure(jax.random.choice(key, rows, (BLOCK,))))
    options = {"objective": stress, "batch_size": 1, "learning_rate": config.learning_rate}
    return protocol.trained(Embedding(config, nnx.Rngs(seed)), task, config.steps, seed, **options)


def sliced(image: Image) -> Float[Array, " 512"]:
    """32 quantiles along each of 16 directions. Squared distances are twice the sliced W₂²."""
    angles = np.arange(16) * np.pi / 16
    places = np.c_[np.cos(angles), np.sin(angles)] @ PIXELS.T
    below = ink(image).ravel()[places.argsort()].cumsum(1)
    levels = (np.arange(32) + 0.5) / 32
    return jax.vmap(jnp.interp, (None, 0, 0))(levels, below, np.sort(places)).ravel() / 16


def linearised(reference: Image, image: Image) -> Float[Array, " 1568"]:
    """The entropic map from the reference to a digit, as an element of L²(reference)."""
    b = ink(image)
    u, v = scalings(reference, b)
    destinations = u * blur(b * v * PIXELS.T.reshape(2, *b.shape))
    return (jnp.sqrt(reference) * destinations).ravel()


def accuracy(z: np.ndarray, known: mnist.Digits, scored: mnist.Digits, steps: int) -> float:
    """Of a perceptron on the embeddings z of both sets, in per cent."""
    count = len(known.labels)
    pca = PCA().fit(z[:count])
    z = pca.transform(z) / (pca.explained_variance_ + 1e-12) ** 0.25  # whitened halfway
    inputs, labels = jnp.asarray(z / z.std()), jnp.asarray(known.labels, int)

    def sample(key: PRNGKeyArray) -> mtt.Example:
        rows = jax.random.randint(key, (256,), 0, count)
        return mtt.Example(mtt.Measure(inputs[rows]), y=labels[rows])

    rngs = nnx.Rngs(0)
    model = mtt.MLP(SIZE, 10, (256, 256), rngs=rngs)
    model = protocol.trained(model, mtt.Task(sample), steps, 0, batch_size=1)
    guesses = model.push(mtt.Measure(inputs[count:])).points.argmax(1)
    return 100 * float(np.mean(guesses == scored.labels))


def main(config: Config) -> tuple[protocol.Table, Figure]:
    """Correlations and errors on pairs of unseen digits, and the accuracy of a classifier."""
    known, scored = mnist.read(config)
    images = np.concatenate([known.images, scored.images]).astype(np.float32)
    count = min(2 * config.pairs, len(scored.images) // 2 * 2)
    i, j = np.arange(count).reshape(2, -1)
    digits = [
        mtt.Measure(PIXELS[x > 0], x[x > 0]) for x in scored.images[:count].reshape(count, -1)
    ]
    exact = [mtt.wasserstein(digits[a], digits[b], exact=True) for a, b in zip(i, j, strict=True)]
    truths = {
        "divergence": np.array(divergences(ink(jnp.asarray(scored.images[:count])), i, j)),
        "W₂²": np.square(exact),
    }
    table, shown = {}, {}

    def score(name: str, z: np.ndarray, of_all: bool = True) -> None:
        unseen = z[len(known.images) :] if of_all else z
        found = ((unseen[i] - unseen[j]) ** 2).sum(1)
        figures = {}
        for column, true in truths.items():
            figures[f"Correlation, {column}"] = np.corrcoef(found, true)[0, 1]
            figures[f"Error, {column}"] = np.abs(found - true).mean() / true.mean()
        if of_all:
            figures["Accuracy, %"] = accuracy(z, known, scored, config.classifier_steps)
        protocol.record(table, name, figures)
        shown.setdefault(name, (found, unseen))

    for seed in range(config.seeds) if "Geometric" in config.methods else ():
        score("Geometric", np.array(protocol.each(learnt(known.images, config, seed), images)))
    mean_digit = ink(known.images.mean(0))
    baselines = {"Sliced": sliced, "Linearised": lambda image: linearised(mean_digit, image)}
    for name in (name for name in baselines if name in config.methods):
        z = np.array(protocol.each(baselines[name], images))
        pca = PCA(SIZE, random_state=0).fit(z[: min(len(known.images), 10_000)])
        score(name, pca.transform(z))
    if "MeasureEmbedding" in config.methods:
        estimator = mtt.sklearn.MeasureEmbedding().fit(mtt.Measure.from_image(known.images[:3000]))
        print(f"Its own correlation, on held-out pairs: {estimator.correlation_:.4f}")
        score("MeasureEmbedding", estimator.transform(digits), of_all=False)
    return table, draw(shown, truths["divergence"], scored.labels)


def draw(
    shown: dict[str, tuple[np.ndarray, np.ndarray]], true: np.ndarray, labels: np.ndarray
) -> Figure:
    """Each method's distances against the divergence, and the first one's principal plane."""
    figure, (*axes, plane) = protocol.panels(len(shown) + 1, width=3.3, height=3.3)
    for ax, (name, (found, _)) in zip(axes, shown.items(), strict=True):
        ax.scatter(true, found, s=3, lw=0, color=protocol.colour(name))
        ax.axline((0, 0), slope=1, color="black", lw=0.6)
        ax.set(title=name, xlabel="Sinkhorn divergence")
    axes[0].set_ylabel("squared distance of the embeddings")
    name, (_, z) = next(iter(shown.items()))
    for (x, y), label in zip(PCA(2).fit_transform(z)[:600], labels, strict=False):
        plane.plot(x, y, marker=f"${label}$", ms=5, mew=0.2, color=f"C{label}")
    plane.set(title=f"{name}: two principal axes", xticks=[], yticks=[])
    return figure


if __name__ == "__main__":
    protocol.run("embedding", Config, main)
