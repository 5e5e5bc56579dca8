"""Attention in linear memory, in plain JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mtt._jax.sharding import varying
from mtt._util.checks import check_counts
from mtt.kernels._dense import Dense
from mtt.kernels._derivatives import Gradients, Inputs, Softmax
from mtt.kernels._kernel import Averages, Kernel, Keys, Queries, Times, Values, Weights
from mtt.kernels._skipping import anywhere, needed
from mtt.kernels._softmax import clean, integrals, logits, peak, quotient, ratio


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
        def average(tile: _Tile) -> Averages:
            # The peak comes first, in a pass of its own. The second pass is then a plain sum,
            # whose derivative needs no running totals to be stored.
            return ratio(*tile.integrals(tile.peak()))

        return self._by_tile(average, (q, k, v, w, times))

    def _by_tile(self, f: Callable[..., Any], inputs: Inputs, *per_query: Array) -> Any:
        """f(tile, *its rows of per_query) for each tile of queries, put together again."""
        q, k, v, w, times = inputs
        k, v = clean(k, v, w, times)
        axis = w.ndim - 1
        query_times, key_times = times or (None, None)
        *keys, wanted = _cut((k, v, w, key_times, needed(w)), axis, self.keys)  # padded, as dead

        def one(tile: Any) -> Any:
            q, times, *more = tile
            if times is None:
                return f(_Tile(q, None, keys, wanted), *more)
            past = keys[-1] <= jnp.nanmax(times, -1, keepdims=True)
            return f(_Tile(q, times, keys, wanted & past), *more)

        def joined(out: Array) -> Array:
            out = jnp.moveaxis(out, 0, axis).reshape(*w.shape[:-1], -1, *out.shape[-2:])
            return out[..., : q.shape[axis], :, :]

        query_tiles = _cut((q, query_times, *per_query), axis, self.queries)
        return jax.tree.map(joined, jax.lax.map(one, query_tiles))


def portable(q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
    """Attend in plain JAX: on tiles, unless one would do."""
    tiled = _for_platform()
    kernel = Dense() if q.shape[-3] * k.shape[-3] <= tiled.queries * tiled.keys else tiled
    return kernel._average(q, k, v, w, times)


class InTiles:
    """The passes on one block of the keys, in plain JAX. Arrays have the axes of the output."""

    exp = staticmethod(jnp.exp)

    def peak(self, inputs: Inputs) -> Array:
        """Each query's largest logit."""
        return _for_platform()._by_tile(lambda tile: tile.peak().swapaxes(-3, -2), inputs)

    def integrals(self, inputs: Inputs, shift: Array) -> tuple[Array, ...]:
        """The numerator and the denominator, both over exp(shift)."""

        def sums(tile: _Tile, shift: Array) -> tuple[Array, ...]:
            return tuple(x.swapaxes(-3, -2) for x in tile.integrals(shift.swapaxes(-3, -2)))

        return _for_platform()._by_tile(sums, inputs, shift)

    def forward(self, inputs: Inputs) -> Softmax:
        top = self.peak(inputs)
        numerator, mass = self.integrals(inputs, top)
        return Softmax(quotient(numerator, mass), top, mass)

    def backward(self, inputs: Inputs, known: Softmax, g: Averages, wants_dw: bool) -> Gradients:
        def sums(q: Queries, k: Keys, v: Values, w: Weights) -> tuple[Array, ...]:
            return self.integrals((q, k, v, w if wants_dw else inputs[3], inputs[4]), known.peak)

        g = quotient(g, known.mass)
        return jax.vjp(sums, *inputs[:4])[1]((g, -(g * known.out).sum(-1, keepdims=True)))


def _for_platform() -> Tiled:
    # On an accelerator, each tile costs several launches and a wait for whether to skip it.
    side = 256 if jax.default_backend() == "cpu" else 1024
    return Tiled(side, side)


def _cut(arrays: tuple[Array | None, ...], axis: int, most: int) -> Any:
    """Cut an axis into equal tiles, padded with zeros, and put the tiles' index first."""

    def cut(array: Array) -> Array:
        length = array.shape[axis]
        count = -(-length // most)
        padding = [(0, -length % count if i == axis else 0) for i in range(array.ndim)]
        shape = (*array.shape[:axis], count, -1, *array.shape[axis + 1 :])
        return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)

    return jax.tree.map(cut, arrays)


class _Tile(NamedTuple):
    """One tile of queries, against all the tiles of keys."""

    q: Queries
    times: Array | None
    keys: list[Any]
    wanted: Array

    def peak(self) -> Array:
        def term(k: Keys, _: Values, w: Weights, key_times: Array) -> Array:
            return peak(self._logits(k, key_times), w[..., None, None, :])

        return _fold(term, _larger, -jnp.inf, self.keys, self.wanted)

    def integrals(self, shift: Array) -> tuple[Array, Array]:
        def term(k: Keys, v: Values, w: Weights, key_times: Array) -> tuple[Array, Array]:
            return integrals(self._logits(k, key_times), v, w, shift)

        return _fold(term, _add, 0, self.keys, self.wanted)

    def _logits(self, k: Keys, key_times: Array) -> Array:
        return logits(self.q, k, None if self.times is None else (self.times, key_times))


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
