"""A map's output at every atom of many measures, of any sizes."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from mtt.distributed import _processes as processes
from mtt.distributed._layout import Layout
from mtt.maps import InContextMap
from mtt.measure import Measure
from mtt.measure._ragged import Indices, Ragged
from mtt.saving._arrays import digest

_ROWS_PER_CALL = 8192
_SIZES = np.array([32, 128, 512, 2048, _ROWS_PER_CALL])  # few, so that few programs serve all


class _Pieces(NamedTuple):
    """The queries of one call: for each piece its measure, and some of that measure's rows."""

    owners: Indices
    rows: Int[np.ndarray, "count m"]


def at_atoms(
    model: InContextMap, measures: Ragged, max_context: int, layout: Layout
) -> Float[np.ndarray, "rows d_out"]:
    """Λ(μ, y) for each atom y of each μ. Above 2,048 atoms, μ is cut down to `max_context`."""
    if layout.spans_hosts:
        atoms = measures.starts, measures.points, measures.shares
        processes.agree({"model": digest(model), "table": digest(atoms)})
    model = layout.fitted(model)
    outputs = np.empty((0, 0))
    for owners, rows in _calls(measures):
        size = rows.shape[1]
        if size == _ROWS_PER_CALL:
            size = max_context
        # The same draws for each measure, so that no prediction depends on the others.
        contexts = measures.batch(measures.sample(owners, size, np.random.default_rng(0)))
        answers = _answers(layout)(model, contexts, measures.points[rows])
        if not outputs.size:
            outputs = np.empty((len(measures.points), answers.shape[-1]))
        outputs[rows] = answers
    return outputs


def _calls(measures: Ragged) -> Iterator[_Pieces]:
    """Pieces that cover every row. The last of a measure, and of a call, repeat their end."""
    fitting = _SIZES[np.searchsorted(_SIZES[:-1], measures.sizes)]
    for m in np.unique(fitting):
        members = np.flatnonzero(fitting == m)
        owners = np.repeat(members, np.ceil(measures.sizes[members] / m).astype(int))
        ranks = np.arange(len(owners)) - np.searchsorted(owners, owners)
        firsts = measures.starts[owners] + m * ranks
        lasts = measures.starts[owners + 1] - 1
        power_of_two = 1 << (len(owners) - 1).bit_length()
        count = min(_ROWS_PER_CALL // m, power_of_two)
        for start in range(0, len(owners), count):
            pieces = np.minimum(start + np.arange(count), len(owners) - 1)
            rows = np.minimum(firsts[pieces, None] + np.arange(m), lasts[pieces, None])
            yield _Pieces(owners[pieces], rows)


@functools.cache
def _answers(layout: Layout) -> Callable[[InContextMap, Measure, np.ndarray], Array]:
    def answers(model: InContextMap, mu: Measure, x: Float[Array, "batch m d"]) -> Array:
        return layout.map(lambda model, pair: model(*layout.split(pair)), model, (mu, x))

    return layout.jit(answers)
