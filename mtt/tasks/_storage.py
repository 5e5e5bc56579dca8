"""Holds a data set's examples on the host at their own sizes, and pads them into batches."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray, PyTree

from mtt.measure import Draw, Indices, Measure, Ragged
from mtt.tasks._example import Example

# A pytree whose leaves hold one part of every example: as stacked arrays, or as ragged measures.
Column = PyTree[np.ndarray | Ragged]

_SMALLEST_BUCKET = 256  # atoms; to save less padding than this is not worth another compilation
_ATOMS_PER_CHUNK = 2**20


@dataclass(frozen=True, eq=False)
class StoredExamples:
    """The parts of all of a data set's examples.

    Attributes:
        mu: The measures.
        x: The queries, or `None` if they are the atoms.
        x_as: What a batch holds as x: a measure, an array (the queries have one size and no
            weights), μ itself, or nothing.
        y: The targets. With `per_query`, they are one array with a row for each row of `queries`.
        per_query: Whether each target has a row for each query.
        exact: Whether the targets are measures that reach the loss with no noise from sampling.
        given: The conditions.
        max_atoms: The size above which a batch subsamples a measure.
    """

    mu: Ragged
    x: Ragged | None = None
    x_as: Literal["measure", "array", "mu"] | None = None
    y: Column = None
    per_query: bool = False
    exact: bool = False
    given: Column = None
    max_atoms: int | None = None

    @property
    def queries(self) -> Ragged:
        """The queries, which by default are the atoms."""
        return self.mu if self.x is None else self.x

    @property
    def measures(self) -> list[Ragged]:
        """Every part that is a measure in each example."""
        return [part for part in self._parts if isinstance(part, Ragged)]

    @property
    def _parts(self) -> list[np.ndarray | Ragged]:
        return jax.tree.leaves((self.mu, self.x, self.y, self.given))

    @functools.cached_property
    def _paired_with_atoms(self) -> list[Ragged]:
        """The parts that have the weights of μ. A subsample keeps the same rows of all of them."""
        return self._weighted_like(self.mu)

    @functools.cached_property
    def _paired_with_queries(self) -> list[Ragged]:
        return self._weighted_like(self.queries)

    def _weighted_like(self, mu: Ragged) -> list[Ragged]:
        return [
            part
            for part in self.measures
            if np.array_equal(part.starts, mu.starts) and np.array_equal(part.shares, mu.shares)
        ]

    def arrays(self) -> list[np.ndarray]:
        """List every stored array, for a hash of the data."""
        opened = [
            (part.starts, part.points, part.shares, part.times)
            if isinstance(part, Ragged)
            else part
            for part in self._parts
        ]
        return jax.tree.leaves(opened)

    def size_of(self, measures: Ragged) -> int:
        """Return the number of atoms that these measures have in a training batch."""
        largest = int(measures.sizes.max())
        return min(largest, self.max_atoms or largest)

    def subsampled(self, indices: Indices) -> int:
        """Count those of the examples that have a measure above `max_atoms`."""
        too_large = [part.live_sizes[indices] > self.size_of(part) for part in self.measures]
        return int(np.any(too_large, axis=0).sum())

    def has_exact_measures(self, are_computed: bool) -> bool:
        """Work out `exact`. Listed measures of equal weights count as random samples."""
        y = self.y
        if not isinstance(y, Ragged) or (y.are_samples and not are_computed):
            return False
        are_whole = all(part.live_sizes.max() <= self.size_of(part) for part in (self.mu, y))
        return are_whole or y in self._paired_with_atoms

    def batch(self, indices: Indices, rng: np.random.Generator) -> Example:
        """Return some examples as one batch on the host, in the one shape that training uses."""
        return self.gather(indices, lambda part: part.sample(indices, self.size_of(part), rng))

    def chunks(
        self, indices: Indices, rng: np.random.Generator
    ) -> Iterator[tuple[Indices, Example]]:
        """Yield each example once, in batches of similar sizes, with their places in `indices`.

        So one huge measure does not pad all the others, and the memory is bounded.
        """
        sizes = np.stack([self.bucket_sizes(part, indices) for part in self.measures], 1)
        for places in chunks_of_equal_sizes(sizes):

            def draw(part: Ragged, chunk: Indices = indices[places]) -> Draw:
                return part.sample(chunk, int(self.bucket_sizes(part, chunk).max()), rng)

            yield places, self.gather(indices[places], draw)

    def bucket_sizes(self, measures: Ragged, indices: Indices) -> Int[np.ndarray, " count"]:
        """Round each measure's size up to the training size, or a quarter of it, and so on."""
        buckets = [self.size_of(measures)]
        while buckets[0] >= 4 * _SMALLEST_BUCKET:
            buckets.insert(0, math.ceil(buckets[0] / 4))
        return np.array(buckets)[np.searchsorted(buckets[:-1], measures.sizes[indices])]

    def gather(self, indices: Indices, draw: Callable[[Ragged], Draw]) -> Example:
        """Build a batch from the atoms that `draw` picks. Paired parts share one draw."""
        atoms = draw(self.mu)
        queries = atoms if self.queries in self._paired_with_atoms else draw(self.queries)

        def take(part: np.ndarray | Ragged) -> np.ndarray | Measure:
            if not isinstance(part, Ragged):
                return part[indices]
            if part in self._paired_with_atoms:
                return part.batch(atoms)
            return part.batch(queries if part in self._paired_with_queries else draw(part))

        mu = self.mu.batch(atoms)
        if self.x is None:
            x = mu if self.x_as == "mu" else None
        else:
            x = self.x.points[queries.rows] if self.x_as == "array" else self.x.batch(queries)
        y = self.y[queries.rows] if self.per_query else jax.tree.map(take, self.y)
        given = jax.tree.map(take, self.given)
        batch = Example(mu, x, y, given, per_query=self.per_query, exact=self.exact)  # pyright: ignore[reportArgumentType]
        return jax.tree.map(in_jax_precision, batch)


def chunks_of_equal_sizes(sizes: Int[np.ndarray, "count parts"]) -> Iterator[Indices]:
    """Group the examples whose parts have the same sizes, in chunks of bounded memory."""
    for shape in np.unique(sizes, axis=0):
        places = np.flatnonzero((sizes == shape).all(1))
        count = max(_ATOMS_PER_CHUNK // shape.max(), 1)
        for start in range(0, len(places), count):
            yield places[start : start + count]


def generator_for(key: PRNGKeyArray) -> np.random.Generator:
    """Seed a NumPy generator from a JAX key, for subsampling on the host."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def in_jax_precision(array: np.ndarray) -> np.ndarray:
    """Round an array as JAX would. A dead atom may overflow, so that gives no warning."""
    with np.errstate(over="ignore"):
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
