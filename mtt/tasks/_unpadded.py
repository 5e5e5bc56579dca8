"""A target function's value on each measure of a data set, as if that measure had no padding.

Each shape takes a program of its own, so the function first runs on batches that are padded to a
few shapes. Most functions weigh the atoms, and so do not see the padding. One that does, such as
`mu.points.mean(0)`, changes its answers with the padding, and then runs at the true sizes.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PyTree

from mtt._util import written_in_jax
from mtt.measure import Draw, Indices, Measure, Ragged
from mtt.tasks._example import Example
from mtt.tasks._labelling import label
from mtt.tasks._storage import Examples, in_chunks
from mtt.transport import report, watched

Chunks = Iterable[tuple[Indices, Example]]

_FEW_SHAPES = 8  # up to so many, the check can afford a program for each
# Sums and solvers round otherwise at another length, by less than these shares of the answers'
# range and of their size.
_OF_RANGE, _OF_SIZE = 1e-4, 1e-6


class Labels(NamedTuple):
    """A target for each example."""

    targets: list[np.ndarray | Measure]
    has_rows: bool


def labels_of(examples: Examples, target: Callable[..., PyTree]) -> Labels:
    """The targets of the whole measures, whatever `max_atoms` is."""
    whole = replace(examples, max_atoms=None)
    label_each = jax.jit(lambda batch: jax.lax.map(watched(lambda one: label(target, one)), batch))
    shapes = np.stack([part.sizes for part in whole.measures], 1)
    shape_count = len(np.unique(shapes, axis=0))

    def on(chunks: Chunks) -> Labels:
        return _labels(label_each, chunks, whole)

    padded = on(whole.chunks(np.arange(len(shapes)), np.random.default_rng(0)))
    if shape_count == 1:
        return padded
    if shape_count > _FEW_SHAPES and _agree(padded, on(_padded_otherwise(whole))):
        return padded
    unpadded = on(_at_own_sizes(whole, shapes))
    # Where only rounding differs, the numbers stay the same on both sides of `_FEW_SHAPES`.
    return padded if _agree(padded, unpadded) else unpadded


def _at_own_sizes(whole: Examples, shapes: Int[np.ndarray, "count parts"]) -> Chunks:
    rng = np.random.default_rng(0)
    for chunk in in_chunks(shapes):

        def draw(part: Ragged, chunk: Indices = chunk) -> Draw:
            return part.sample(chunk, int(part.sizes[chunk[0]]), rng)

        yield chunk, whole.gathered(chunk, draw)


def _padded_otherwise(whole: Examples) -> Chunks:
    """With more dead atoms than in training, which lie on random atoms of the data set."""
    rng = np.random.default_rng(0)
    everything = np.arange(len(whole.mu))
    shapes = np.stack([whole.snug_sizes(part, everything) for part in whole.measures], 1)
    for chunk in in_chunks(shapes):

        def draw(part: Ragged, chunk: Indices = chunk) -> Draw:
            size = int(whole.snug_sizes(part, chunk).max())
            if not np.ptp(part.sizes):  # such a part is never padded
                return part.sample(chunk, size, rng)
            rows, weights = part.sample(chunk, size + size // 4 + 1, rng)
            is_padding = np.arange(rows.shape[1]) >= part.sizes[chunk, None]
            others = rng.choice(np.flatnonzero(part.shares), rows.shape)
            return Draw(np.where(is_padding, others, rows), weights)

        yield chunk, whole.gathered(chunk, draw)


def _labels(label_each: Callable[[Example], PyTree], chunks: Chunks, whole: Examples) -> Labels:
    sizes = whole.queries.sizes
    targets: list[PyTree] = [None] * len(sizes)
    has_rows = True
    for places, batch in chunks:
        with written_in_jax("A data set's target runs", "Or compute the targets, and pass a list."):
            batch, unconverged = jax.device_get(label_each(batch))
        report(unconverged)
        has_rows &= _has_a_row_for_each_query(batch)
        for row, place in enumerate(places):
            y = jax.tree.map(lambda array, row=row: array[row], batch.y)
            if isinstance(y, Measure) and y.size == batch.mu.size:
                y = _without_padding(y, int(whole.mu.sizes[place]))
            targets[place] = y
    if has_rows:
        targets = [y[:size] for y, size in zip(targets, sizes, strict=True)]
    return Labels(targets, has_rows)


def _has_a_row_for_each_query(batch: Example) -> bool:
    if not batch._form.y_has_rows or isinstance(batch.y, Measure):
        return False
    x = batch.mu if batch.x is None else batch.x
    count = x.size if isinstance(x, Measure) else x.shape[1]
    return batch.y.shape[1:2] == (count,)


def _without_padding(nu: Measure, size: int) -> Measure:
    """An image of a padded measure, cut back to that measure's size if the rest is dead."""
    if nu.weights[size:].any():
        return nu
    return jax.tree.map(lambda array: array[:size], nu)


def _agree(first: Labels, second: Labels) -> bool:
    """Whether they differ by rounding alone, for each example and each coordinate."""
    if first.has_rows != second.has_rows:
        return False
    ours, theirs = _coordinates(first), _coordinates(second)
    shapes = [[array.shape for array in arrays] for arrays in ours]
    if shapes != [[array.shape for array in arrays] for arrays in theirs]:
        return False
    if len({arrays[0][1:] for arrays in shapes}) > 1:  # the data set will refuse such targets
        return False
    columns = (jax.tree.map(lambda *each: np.concatenate(each), *side) for side in (ours, theirs))
    return all(map(_are_close, *columns))


def _coordinates(labels: Labels) -> list[list[np.ndarray]]:
    """For each example its arrays, each with rows that are alike in all examples."""

    def arrays(y: np.ndarray | Measure) -> list[np.ndarray]:
        if isinstance(y, Measure):
            return [np.asarray(x)[np.asarray(y.weights) != 0] for x in jax.tree.leaves(y)]
        return [y if labels.has_rows else y[None]]

    return list(map(arrays, labels.targets))


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    finite = np.ma.masked_invalid(a.astype(float))
    tolerance = _OF_RANGE * finite.ptp(0) + _OF_SIZE * abs(finite).max(0)
    return bool(np.isclose(a, b, rtol=0, atol=np.ma.filled(tolerance, 0), equal_nan=True).all())
