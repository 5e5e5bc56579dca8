"""Applies a target function to each measure of a data set, as if that measure had no padding.

Running the function at each measure's own size takes a compilation for each size, which is slow for
many sizes. But most functions let each atom count by its weight, and so cannot see padding. So the
function runs on padded batches, and a second run checks those values. A function that fails the
check, such as `mu.points.mean(0)`, runs at each size after all.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from mtt._util import written_in_jax
from mtt.measure import Draw, Indices, Measure, Ragged
from mtt.tasks._example import Example
from mtt.tasks._labelling import label
from mtt.tasks._storage import StoredExamples, chunks_of_equal_sizes
from mtt.transport import report, watched

Chunks = Iterable[tuple[Indices, Example]]

_FEW_SIZES = 8  # up to so many, the check can afford a compilation for each
# Sums and solvers round differently at another length, by less than these shares of the values'
# range and of their magnitude.
_OF_RANGE, _OF_MAGNITUDE = 1e-4, 1e-6


class Targets(NamedTuple):
    """A target for each example, and whether each has a row for each of its queries."""

    values: list[np.ndarray | Measure]
    per_query: bool


def computed_targets(examples: StoredExamples, target: Callable[..., PyTree]) -> Targets:
    """Compute the target of each whole measure, whatever `max_atoms` is."""
    whole = replace(examples, max_atoms=None)
    label_each = jax.jit(lambda batch: jax.lax.map(watched(lambda one: label(target, one)), batch))
    sizes = np.stack([part.sizes for part in whole.measures], 1)
    size_count = len(np.unique(sizes, axis=0))

    def on(chunks: Chunks) -> Targets:
        return _targets_of(chunks, label_each, whole)

    padded = on(whole.chunks(np.arange(len(sizes)), np.random.default_rng(0)))
    if size_count == 1:
        return padded
    if size_count > _FEW_SIZES and _agree(padded, on(_padded_differently(whole))):
        return padded
    unpadded = on(_at_own_sizes(whole, sizes))
    # Checkpoints know a data set by a hash of its targets, so rounding alone must not change them.
    return padded if _agree(padded, unpadded) else unpadded


def _at_own_sizes(whole: StoredExamples, sizes: Int[np.ndarray, "count parts"]) -> Chunks:
    rng = np.random.default_rng(0)
    for chunk in chunks_of_equal_sizes(sizes):

        def draw(part: Ragged, chunk: Indices = chunk) -> Draw:
            return part.sample(chunk, int(part.sizes[chunk[0]]), rng)

        yield chunk, whole.gather(chunk, draw)


def _padded_differently(whole: StoredExamples) -> Chunks:
    """Yield batches with more dead atoms than usual, which lie on random atoms of the data set."""
    rng = np.random.default_rng(0)
    everything = np.arange(len(whole.mu))
    sizes = np.stack([whole.bucket_sizes(part, everything) for part in whole.measures], 1)
    for chunk in chunks_of_equal_sizes(sizes):

        def draw(part: Ragged, chunk: Indices = chunk) -> Draw:
            size = int(whole.bucket_sizes(part, chunk).max())
            if not np.ptp(part.sizes):  # such a part is never padded
                return part.sample(chunk, size, rng)
            rows, weights = part.sample(chunk, size + size // 4 + 1, rng)
            is_padding = np.arange(rows.shape[1]) >= part.sizes[chunk, None]
            others = rng.choice(np.flatnonzero(part.shares), rows.shape)
            return Draw(np.where(is_padding, others, rows), weights)

        yield chunk, whole.gather(chunk, draw)


def _targets_of(
    chunks: Chunks, label_each: Callable[[Example], PyTree], whole: StoredExamples
) -> Targets:
    """Label each chunk, and return the targets in the examples' order, without their padding."""
    values: list[PyTree] = [None] * len(whole.mu)
    per_query = True
    for places, batch in chunks:
        with written_in_jax("A data set's target runs", "Or compute the targets, and pass a list."):
            batch, unconverged = jax.device_get(label_each(batch))
        report(unconverged)
        per_query = per_query and bool(batch.per_query)
        for row, place in enumerate(places):
            y = jax.tree.map(lambda array, row=row: array[row], batch.y)
            if isinstance(y, Measure) and y.size == batch.mu.size:
                y = _without_padding(y, int(whole.mu.sizes[place]))
            values[place] = y
    if per_query:
        values = [y[:size] for y, size in zip(values, whole.queries.sizes, strict=True)]
    return Targets(values, per_query)


def _without_padding(nu: Measure, size: int) -> Measure:
    """Cut the image of a padded measure back to that measure's size, if the rest is dead."""
    if nu.weights[size:].any():
        return nu
    return jax.tree.map(lambda array: array[:size], nu)


def _agree(first: Targets, second: Targets) -> bool:
    """Tell whether two runs differ by rounding alone, in each example and each column."""
    ours = [_as_table(y, first.per_query) for y in first.values]
    theirs = [_as_table(y, second.per_query) for y in second.values]
    shapes = [table.shape for table in ours]
    if shapes != [table.shape for table in theirs] or len({width for _, width in shapes}) > 1:
        return False
    a, b = np.concatenate(ours), np.concatenate(theirs)
    finite = np.ma.masked_invalid(a)
    tolerance = _OF_RANGE * finite.ptp(0) + _OF_MAGNITUDE * abs(finite).max(0)
    return bool(np.isclose(a, b, rtol=0, atol=np.ma.filled(tolerance, 0), equal_nan=True).all())


def _as_table(y: np.ndarray | Measure, per_query: bool) -> Float[np.ndarray, "rows columns"]:
    """Lay one target out in columns that mean the same in every example."""
    if isinstance(y, Measure):
        return np.column_stack(jax.tree.leaves(y)).astype(float)[y.weights != 0]
    return y.reshape(len(y) if per_query else 1, -1).astype(float)
