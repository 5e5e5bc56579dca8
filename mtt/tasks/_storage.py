"""A data set's examples on the host, and batches of one shape from them."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray, PyTree

from mtt.measure import Draw, Indices, Measure, Ragged
from mtt.tasks._example import Example, Form, formed

# A pytree whose leaves hold a part of every example: stacked arrays, or ragged measures.
Column = PyTree[np.ndarray | Ragged]

_LEAST_SNUG = 256  # atoms; to pad less than this is not worth another compiled program
_ATOMS_PER_CHUNK = 2**20


@dataclass(frozen=True, eq=False)
class Examples:
    """The parts of all examples. A target with rows is one array, aligned with the queries."""

    mu: Ragged
    x: Ragged | None
    y: Column
    given: Column
    form: Form
    x_is_array: bool  # the queries came as arrays of one size, and so need no weights
    max_atoms: int | None

    @property
    def queries(self) -> Ragged:
        """The queries, which by default are the atoms."""
        return self.mu if self.x is None else self.x

    @property
    def measures(self) -> list[Ragged]:
        """Every part that is a measure in each example."""
        parts = jax.tree.leaves((self.mu, self.x, self.y, self.given))
        return [part for part in parts if isinstance(part, Ragged)]

    @functools.cached_property
    def _images(self) -> list[Ragged]:
        """The parts that have the weights of μ, and whose atoms so go with its own."""
        return self._weighted_like(self.mu)

    @functools.cached_property
    def _query_images(self) -> list[Ragged]:
        return self._weighted_like(self.queries)

    def _weighted_like(self, mu: Ragged) -> list[Ragged]:
        return [
            part
            for part in self.measures
            if np.array_equal(part.starts, mu.starts) and np.array_equal(part.shares, mu.shares)
        ]

    def arrays(self) -> list[np.ndarray]:
        """All that is stored."""
        parts = jax.tree.leaves((self.mu, self.x, self.y, self.given))
        opened = [
            (part.starts, part.points, part.shares, part.times)
            if isinstance(part, Ragged)
            else part
            for part in parts
        ]
        return jax.tree.leaves(opened)

    def size_of(self, measures: Ragged) -> int:
        """The number of atoms that these measures have in a batch."""
        largest = int(measures.sizes.max())
        return min(largest, self.max_atoms or largest)

    def subsampled(self, indices: Indices) -> int:
        """How many of these examples have a measure that no batch holds whole."""
        too_large = [part.live_sizes[indices] > self.size_of(part) for part in self.measures]
        return int(np.any(too_large, axis=0).sum())

    def has_exact_measures(self, is_computed: bool) -> bool:
        """Whether the targets are measures that reach the loss with no noise from sampling."""
        y = self.y
        if not isinstance(y, Ragged) or (y.are_samples and not is_computed):
            return False
        is_whole = all(part.live_sizes.max() <= self.size_of(part) for part in (self.mu, y))
        return is_whole or _is_among(y, self._images)

    def batch(self, indices: Indices, rng: np.random.Generator, snug: bool = False) -> Example:
        """Examples on the host, in the one shape of training, or if `snug` in a smaller one."""

        def draw(measures: Ragged) -> Draw:
            size = self.snug_sizes(measures, indices).max() if snug else self.size_of(measures)
            return measures.sample(indices, int(size), rng)

        return self.gathered(indices, draw)

    def gathered(self, indices: Indices, draw: Callable[[Ragged], Draw]) -> Example:
        """Examples with the atoms that `draw` picks. Parts of like weights share one draw."""

        def take(part: np.ndarray | Ragged) -> np.ndarray | Measure:
            if not isinstance(part, Ragged):
                return part[indices]
            if _is_among(part, self._images):
                return part.batch(atoms)
            return part.batch(queries if _is_among(part, self._query_images) else draw(part))

        atoms = draw(self.mu)
        queries = atoms if _is_among(self.queries, self._images) else draw(self.queries)
        mu = self.mu.batch(atoms)
        if self.x is None:
            x = mu if self.form.x_is_atoms else None
        else:
            x = self.x.points[queries.rows] if self.x_is_array else self.x.batch(queries)
        y = self.y[queries.rows] if self.form.y_has_rows else jax.tree.map(take, self.y)
        example = formed(self.form, mu, x, y, jax.tree.map(take, self.given))
        return jax.tree.map(in_jax_precision, example)

    def chunks(
        self, indices: Indices, rng: np.random.Generator
    ) -> Iterator[tuple[Indices, Example]]:
        """Each example once, in batches of like sizes, with their places among `indices`.

        So a huge measure costs only itself, and memory does not grow with the number of examples.
        """
        shapes = np.stack([self.snug_sizes(part, indices) for part in self.measures], 1)
        for chunk in in_chunks(shapes):
            yield chunk, self.batch(indices[chunk], rng, snug=True)

    def snug_sizes(self, measures: Ragged, indices: Indices) -> Int[np.ndarray, " count"]:
        """For each measure, the least size that holds it, on a ladder that falls fourfold."""
        ladder = [self.size_of(measures)]
        while ladder[0] >= 4 * _LEAST_SNUG:
            ladder.insert(0, math.ceil(ladder[0] / 4))
        return np.array(ladder)[np.searchsorted(ladder[:-1], measures.sizes[indices])]


def _is_among(part: Ragged, parts: list[Ragged]) -> bool:
    return any(part is other for other in parts)


def in_chunks(shapes: Int[np.ndarray, "count parts"]) -> Iterator[Indices]:
    """The places of examples that have one shape, in chunks of bounded memory."""
    for shape in np.unique(shapes, axis=0):
        places = np.flatnonzero((shapes == shape).all(1))
        count = max(_ATOMS_PER_CHUNK // shape.max(), 1)
        for start in range(0, len(places), count):
            yield places[start : start + count]


def generator_for(key: PRNGKeyArray) -> np.random.Generator:
    """The generator that subsamples on the host, from a key."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def in_jax_precision(array: np.ndarray) -> np.ndarray:
    """Rounded as JAX would round it. A dead atom may lie beyond that range."""
    with np.errstate(over="ignore"):
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
