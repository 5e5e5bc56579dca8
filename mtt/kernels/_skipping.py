"""Sums and maxima over tiles of keys, which skip the tiles that cannot change the result."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from mtt._jax import anywhere, is_differentiated, varying
from mtt.kernels._types import Weights

Tile = TypeVar("Tile")
Term = TypeVar("Term")
Wanted = Bool[Array, "tiles *batch n"] | None  # with none, no tile is skipped and nothing branches


def needed(w: Weights) -> Bool[Array, "*batch n"]:
    """Mark the keys that may not be skipped: the live ones, or all if w is differentiated."""
    return (w != 0) | is_differentiated(w)


def max_over(term: Callable[[Tile], Array], tiles: Tile, wanted: Wanted) -> Array:
    """Take the maximum of `term(tile)` over the tiles in which any key is wanted."""
    return _fold(term, _larger, -jnp.inf, tiles, wanted)


def sum_over(term: Callable[[Tile], Term], tiles: Tile, wanted: Wanted) -> Term:
    """Sum `term(tile)` over the tiles in which any key is wanted."""
    return _fold(term, _add, 0, tiles, wanted)


class _Running(NamedTuple, Generic[Term]):
    """The result so far, and the part of it that rounding has lost."""

    value: Term
    lost: Term


def _fold(
    term: Callable[[Tile], Term],
    combine: Callable[[_Running[Term], Term], _Running[Term]],
    neutral: float,
    tiles: Tile,
    wanted: Wanted,
) -> Term:
    """Combine the terms of the tiles in a loop. A tile that is skipped gives `neutral`."""
    first_tile = jax.tree.map(lambda array: array[0], tiles)
    shapes = jax.eval_shape(term, first_tile)

    def nothing(_: Tile | None = None) -> Term:
        filled = jax.tree.map(lambda like: jnp.full(like.shape, neutral, like.dtype), shapes)
        return varying(filled, like=tiles)

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def term_or_nothing(tile: Tile, wanted: Array | None) -> Term:
        if wanted is None:
            return term(tile)
        return jax.lax.cond(anywhere(wanted), term, nothing, tile)

    def step(running: _Running[Term], pair: tuple[Tile, Wanted]) -> tuple[_Running[Term], None]:
        return combine(running, term_or_nothing(*pair)), None

    # A gradient stores this for each tile.
    visited = None if wanted is None else wanted.any(tuple(range(1, wanted.ndim)))
    end, _ = jax.lax.scan(step, _Running(nothing(), nothing()), (tiles, visited))
    return end.value


def _larger(running: _Running[Array], term: Array) -> _Running[Array]:
    """Take a term into a running maximum."""
    return running._replace(value=jnp.maximum(running.value, term))


def _add(running: _Running[Term], term: Term) -> _Running[Term]:
    """Add a term by Kahan's summation, as a plain sum drifts over thousands of tiles."""

    def rounding_error(gain: Array, new: Array, old: Array) -> Array:
        return gain - (new - old)

    gain = jax.tree.map(jnp.add, term, running.lost)
    total = jax.tree.map(jnp.add, running.value, gain)
    lost = jax.tree.map(rounding_error, *jax.lax.stop_gradient((gain, total, running.value)))
    return _Running(total, lost)
