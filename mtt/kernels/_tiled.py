"""Attention in linear memory, in plain JAX."""

from dataclasses import dataclass
from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mtt._checks import check_counts
from mtt.kernels._kernel import Averages, Kernel, Keys, Queries, Times, Values, Weights
from mtt.kernels._softmax import clean, integrals, logits, peak, ratio


@final
@dataclass(frozen=True)
class Tiled(Kernel):
    """Attention one tile of logits at a time, for any platform and dtype.

    Memory is linear in the atoms, because the backward pass computes each tile again.

    Args:
        queries: The most queries in a tile.
        keys: The most keys in a tile.
    """

    queries: int = 256
    keys: int = 256

    def __post_init__(self) -> None:
        check_counts(queries=self.queries, keys=self.keys)

    def _average(self, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
        k, v = clean(k, v, w, times)
        axis = w.ndim - 1
        query_times, key_times = times or (None, None)
        key_tiles = _cut((k, v, w, key_times), axis, self.keys)  # the padding has weight zero
        query_tiles = _cut((q, query_times), axis, self.queries)
        out = jax.lax.map(lambda tile: _sweep(tile[0], tile[1], key_tiles), query_tiles)
        out = jnp.moveaxis(out, 0, axis).reshape(*w.shape[:-1], -1, *v.shape[-2:])
        return out[..., : q.shape[axis], :, :]


def _cut(arrays: tuple[Array | None, ...], axis: int, most: int) -> Any:
    """Cut an axis into equal tiles, padded with zeros, and put the tiles' index first."""

    def cut(array: Array) -> Array:
        length = array.shape[axis]
        count = -(-length // most)
        padding = [(0, -length % count if i == axis else 0) for i in range(array.ndim)]
        shape = (*array.shape[:axis], count, -1, *array.shape[axis + 1 :])
        return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)

    return jax.tree.map(cut, arrays)


def _sweep(q: Queries, query_times: Array | None, key_tiles: tuple[Any, ...]) -> Averages:
    """One tile of queries against all the keys.

    The peak comes first, in a pass of its own. The second pass is then a plain sum, whose
    derivative needs no running totals to be stored.
    """

    def tile_logits(k: Keys, key_times: Array) -> Array:
        return logits(q, k, None if query_times is None else (query_times, key_times))

    def tile_peak(k: Keys, _: Values, w: Weights, key_times: Array) -> Array:
        return peak(tile_logits(k, key_times), w[..., None, None, :])

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def tile_integrals(k: Keys, v: Values, w: Weights, key_times: Array) -> tuple[Array, Array]:
        return integrals(tile_logits(k, key_times), v, w, shift)

    shift = _fold(tile_peak, jnp.maximum, -jnp.inf, key_tiles)
    return ratio(*_fold(tile_integrals, jnp.add, 0, key_tiles))


def _fold(term: Any, combine: Any, start: float, tiles: tuple[Any, ...]) -> Any:
    """Combine `term(*tile)` over the tiles."""
    shapes = jax.eval_shape(term, *jax.tree.map(lambda array: array[0], tiles))
    total = jax.tree.map(lambda shape: jnp.full(shape.shape, start, shape.dtype), shapes)
    return jax.lax.scan(
        lambda total, tile: (jax.tree.map(combine, total, term(*tile)), None), total, tiles
    )[0]
