"""Attention in linear memory, in plain JAX."""

from dataclasses import dataclass
from typing import Any, final

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mtt._checks import check_counts
from mtt.kernels._dense import Dense
from mtt.kernels._kernel import Averages, Kernel, Keys, Queries, Times, Values, Weights
from mtt.kernels._sharding import varying
from mtt.kernels._skipping import anywhere, needed
from mtt.kernels._softmax import clean, integrals, logits, peak, ratio


@final
@dataclass(frozen=True)
class Tiled(Kernel):
    """Attention one tile of logits at a time, for any platform and dtype.

    Memory is linear in the atoms, because the backward pass computes each tile again. It skips a
    tile of dead or future keys, if all the examples of a batch allow it.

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
        key_tiles = _cut((k, v, w, key_times, needed(w)), axis, self.keys)  # padded with dead keys
        query_tiles = _cut((q, query_times), axis, self.queries)
        out = jax.lax.map(lambda tile: _sweep(tile[0], tile[1], key_tiles), query_tiles)
        out = jnp.moveaxis(out, 0, axis).reshape(*w.shape[:-1], -1, *v.shape[-2:])
        return out[..., : q.shape[axis], :, :]


def portable(q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
    """Attend in plain JAX: on tiles, unless one would do."""
    # On an accelerator, each tile costs several launches and a wait for whether to skip it.
    side = 256 if jax.default_backend() == "cpu" else 1024
    kernel = Dense() if q.shape[-3] * k.shape[-3] <= side**2 else Tiled(side, side)
    return kernel._average(q, k, v, w, times)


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

    def tile_integrals(k: Keys, v: Values, w: Weights, key_times: Array) -> tuple[Array, Array]:
        return integrals(tile_logits(k, key_times), v, w, shift)

    *tiles, wanted = key_tiles
    if query_times is not None:
        wanted &= tiles[-1] <= jnp.nanmax(query_times, -1, keepdims=True)
    shift = _fold(tile_peak, _larger, -jnp.inf, tiles, wanted)
    return ratio(*_fold(tile_integrals, _add, 0, tiles, wanted))


def _fold(term: Any, combine: Any, start: float, tiles: list[Any], wanted: Array) -> Any:
    """Combine `term(*tile)` over the tiles in which any key is wanted."""
    shapes = jax.eval_shape(term, *jax.tree.map(lambda array: array[0], tiles))

    def nothing(*_: Any) -> Any:
        filled = jax.tree.map(lambda shape: jnp.full(shape.shape, start, shape.dtype), shapes)
        return varying(filled, like=tiles)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def term_or_nothing(tile: list[Any], wanted: Array) -> Any:
        return jax.lax.cond(anywhere(wanted), term, nothing, *tile)

    def step(carry: tuple[Any, Any], inputs: tuple[list[Any], Array]) -> Any:
        return combine(*carry, term_or_nothing(*inputs)), None

    return jax.lax.scan(step, (nothing(), nothing()), (tiles, wanted))[0][0]


def _larger(top: Array, unused: Array, term: Array) -> tuple[Array, Array]:
    return jnp.maximum(top, term), unused


def _add(total: Any, lost: Any, term: Any) -> tuple[Any, Any]:
    """Kahan's summation, as a plain sum drifts over thousands of tiles."""
    gain = jax.tree.map(jnp.add, term, lost)
    new = jax.tree.map(jnp.add, total, gain)
    lost = jax.tree.map(lambda a, b, c: a - (b - c), *jax.lax.stop_gradient((gain, new, total)))
    return new, lost
