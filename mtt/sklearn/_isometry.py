"""Trains an encoder, so that |u − u′|² is near the W₂² between two shapes."""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mtt.measure import Indices, Measure
from mtt.sklearn._clouds import Clouds, Shape, cost_between
from mtt.sklearn._encoder import Encoder, Roots
from mtt.tasks import Dataset, Example
from mtt.training import fit

_BLOCK = 16  # shapes in an example: one pass over them gives all their 120 pairs
_CALIBRATING_PAIRS = 48

_encode = jax.jit(Encoder.__call__)


class Isometry(NamedTuple):
    """From the shapes of clouds to unit vectors."""

    encoder: Encoder
    roots: Roots
    max_atoms: int

    def __call__(self, clouds: Clouds, which: Indices) -> Float[np.ndarray, "clouds size"]:
        """In blocks of one size, to compile once."""
        found = []
        for start in range(0, len(which), _BLOCK):
            shapes = [clouds.shape(i, self.max_atoms).measure for i in which[start:][:_BLOCK]]
            filled = shapes + shapes[:1] * (_BLOCK - len(shapes))
            found.append(_encode(self.encoder, self.roots.inputs(filled, self.max_atoms)))
        u = np.concatenate(found, dtype=float)[: len(which)]
        lengths = np.linalg.norm(u, axis=1, keepdims=True)  # in float64, so that radii are exact
        return u / np.where(lengths > 0, lengths, 1)


def train(
    encoder: Encoder,
    clouds: Clouds,
    which: Indices,
    *,
    pairs: int,
    max_atoms: int,
    steps: int,
    rng: np.random.Generator,
) -> Isometry:
    """On about so many pairs of these clouds, each solved exactly. A tenth choose the best step."""
    used, blocks = np.unique(_blocks(which, pairs, rng), return_inverse=True)
    shapes = [clouds.shape(i, max_atoms) for i in used]
    costs = _costs(shapes, blocks, _compression_bias(clouds, used, shapes, rng))
    measures = [shape.measure for shape in shapes]
    roots = Roots.of(measures, encoder.gains.size)
    inputs = roots.inputs(measures, max(mu.size for mu in measures))

    def stress(encoder: Encoder, example: Example, key: PRNGKeyArray) -> Float[Array, ""]:
        members = example.mu.points[:, 0].astype(int)
        u = encoder(jax.tree.map(lambda x: x[members], inputs))
        distances = ((u[:, None] - u) ** 2).sum(-1)
        return ((distances - example.y) ** 2).mean()

    # An example is a measure on the shapes, whose points are their numbers.
    examples = [Measure(block[:, None]) for block in blocks]
    data = Dataset(examples, list(costs), holdout=range(len(blocks) // 10))
    result = fit(
        encoder,
        data,
        steps,
        batch_size=2,
        objective=stress,
        validation=data if len(data.test) else None,
        seed=int(rng.integers(2**31)),
        progress=False,
    )
    return Isometry(result.best, roots, max_atoms)


def _blocks(which: Indices, pairs: int, rng: np.random.Generator) -> Int[np.ndarray, "count block"]:
    """No cloud comes again until all have come, but for a remainder."""
    size = min(_BLOCK, len(which))
    count = math.ceil(pairs / math.comb(size, 2))
    per_round = len(which) // size
    rounds = [rng.permutation(which)[: per_round * size] for _ in range(0, count, per_round)]
    return np.reshape(rounds, (-1, size))[:count]


def _compression_bias(
    clouds: Clouds, used: Indices, shapes: list[Shape], rng: np.random.Generator
) -> float:
    """How much W₂² grows for each unit that compression lost: above 0 in few dimensions."""
    pairs = random_pairs(np.arange(len(used)), _CALIBRATING_PAIRS, rng)
    lost = np.array([shapes[i].lost + shapes[j].lost for i, j in pairs])
    if not lost.any():
        return 0.0
    rough = np.array([cost_between(shapes[i].measure, shapes[j].measure) for i, j in pairs])
    largest = max(shape.measure.size for shape in shapes)
    true = clouds.shape_costs(used[pairs], largest)
    return float((rough - true).sum() / lost.sum())


def _costs(
    shapes: list[Shape], blocks: Int[np.ndarray, "count block"], bias: float
) -> Float[np.ndarray, "count block block"]:
    @functools.cache
    def cost(i: int, j: int) -> float:
        rough = cost_between(shapes[i].measure, shapes[j].measure)
        return max(rough - bias * (shapes[i].lost + shapes[j].lost), 0)

    count, size = blocks.shape
    costs = np.zeros((count, size, size))
    for matrix, block in zip(costs, blocks, strict=True):
        for a, b in itertools.combinations(range(size), 2):
            matrix[a, b] = matrix[b, a] = cost(*sorted((block[a], block[b])))
    return costs


def random_pairs(which: Indices, most: int, rng: np.random.Generator) -> Int[np.ndarray, "pairs 2"]:
    """Distinct pairs of distinct clouds."""
    some = rng.permutation(which)[:most]
    pairs = np.stack(np.triu_indices(len(some), 1), axis=1)
    return some[rng.permutation(pairs)[:most]]
