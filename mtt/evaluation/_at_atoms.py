"""Computes a map's output at every atom of many measures of any sizes, with few compilations."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from mtt._jax import highest_precision
from mtt._util import next_power_of_two, processes
from mtt.distributed import Layout
from mtt.maps import LARGER, Answer, InContextMap, best_coreset
from mtt.measure import Indices, Measure, Ragged, Strata, with_size
from mtt.saving import digest

_ROWS_PER_CALL = 8192
_SIZES = np.array([32, 128, 512, 2048, _ROWS_PER_CALL])  # few, so that few programs serve all


@highest_precision
def at_atoms(
    model: InContextMap,
    measures: Ragged,
    max_context: int,
    layout: Layout,
    given: Float[np.ndarray, "measures k"] | None = None,
) -> Float[np.ndarray, "rows d_out"]:
    """Compute Λ(μ, y) for each atom y of each measure μ.

    Args:
        model: The map Λ.
        measures: The measures.
        max_context: The size above which a coreset stands in for μ as the context.
        layout: The devices.
        given: The condition of each measure.

    Returns:
        A row for each row of `measures.points`.
    """
    if layout.spans_hosts:
        atoms = measures.starts, measures.points, measures.shares, given
        processes.agree({"model": digest(model), "table": digest(atoms)})
    model = layout.fitted(model)

    @functools.lru_cache(_ROWS_PER_CALL // max_context + 1)  # a measure's calls follow one another
    def coreset(owner: int) -> Measure:
        c = None if given is None else given[owner : owner + 1]
        answer = functools.partial(_answer, layout, model, c)
        return _coreset(answer, measures, owner, max_context)

    outputs = np.empty((0, 0))
    for owners, rows in _calls(measures):
        size = rows.shape[1]
        size = max_context if size == _ROWS_PER_CALL else min(size, max_context)
        contexts = _contexts(measures, owners, size, coreset)
        conditions = None if given is None else given[owners]
        answers = _answers(layout)(model, contexts, measures.points[rows], conditions)
        if not outputs.size:
            outputs = np.empty((len(measures.points), answers.shape[-1]))
        outputs[rows] = answers
    return outputs


def _contexts(
    measures: Ragged, owners: Indices, size: int, coreset: Callable[[int], Measure]
) -> Measure:
    """Batch the contexts: each measure itself if it fits, and otherwise its coreset."""
    batch = measures.batch(measures.sample(owners, size, np.random.default_rng(0)))
    for place in np.flatnonzero(measures.live_sizes[owners] > size):
        small = coreset(owners[place])
        batch.points[place], batch.weights[place] = small.points, small.weights  # pyright: ignore[reportIndexIssue]
    return batch


def _coreset(answer: Answer, measures: Ragged, owner: int, size: int) -> Measure:
    """Choose a coreset. Every measure gets the same seed, so none depends on the others."""
    rng = np.random.default_rng(0)
    points, weights = measures.points[measures.span(owner)], measures.shares[measures.span(owner)]
    if measures.live_sizes[owner] <= LARGER * size:  # a search would cost more than it gains
        return with_size(Strata(points, weights).cells(size).members(rng), size)
    context, _ = best_coreset(answer, points, weights, size, rng)
    return context


def _answer(
    layout: Layout, model: InContextMap, c: np.ndarray | None, mu: Measure, x: np.ndarray
) -> Array:
    batch, queries = jax.tree.map(lambda array: array[None], (mu, x))
    return _answers(layout)(model, batch, queries, c)[0]


def _calls(measures: Ragged) -> Iterator[tuple[Indices, Int[np.ndarray, "count m"]]]:
    """Cut all the rows into calls of a few shapes, which are padded by repeating the last row.

    A call is a batch of pieces, each a run of rows from one measure. Yield their owners and rows.
    """
    fitting = _SIZES[np.searchsorted(_SIZES[:-1], measures.sizes)]
    for m in np.unique(fitting):
        members = np.flatnonzero(fitting == m)
        owners = np.repeat(members, np.ceil(measures.sizes[members] / m).astype(int))
        ranks = np.arange(len(owners)) - np.searchsorted(owners, owners)
        firsts = measures.starts[owners] + m * ranks
        lasts = measures.starts[owners + 1] - 1
        count = min(_ROWS_PER_CALL // m, next_power_of_two(len(owners)))
        for start in range(0, len(owners), count):
            pieces = np.minimum(start + np.arange(count), len(owners) - 1)
            rows = np.minimum(firsts[pieces, None] + np.arange(m), lasts[pieces, None])
            yield owners[pieces], rows


@functools.cache
def _answers(layout: Layout) -> Callable[..., Float[Array, "batch m d_out"]]:
    """Compile the function that answers a batch of pieces."""

    def one(model: InContextMap, piece: tuple[Measure, Array, Array | None]) -> Array:
        mu, x, c = piece
        if c is not None:
            model = model.given(c)
        return model(*layout.split((mu, x)))

    def answers(model: InContextMap, mu: Measure, x: Array, c: Array | None) -> Array:
        return layout.map(one, model, (mu, x, c))

    return layout.jit(answers)
