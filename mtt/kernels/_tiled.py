"""The passes of attention in plain JAX, which take one tile of logits at a time."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Real

from mtt._util import ceil_div, is_symbolic
from mtt.kernels._derivatives import Gradients, Softmax
from mtt.kernels._skipping import Wanted, max_over, needed, sum_over
from mtt.kernels._softmax import (
    Logits,
    PerQuery,
    attended,
    clean,
    dense,
    integrals,
    logits,
    peak,
    quotient,
    shift_of,
    swap_heads,
)
from mtt.kernels._types import (
    Attended,
    Averages,
    Inputs,
    Keys,
    PerHead,
    Queries,
    Values,
    Weights,
    log_of,
)

Tree = TypeVar("Tree")


class Pass(Protocol):
    """A function that computes attention."""

    def __call__(self, inputs: Inputs, wants_log: bool) -> Attended: ...


class InTiles(NamedTuple):
    """The passes for one size of tile. Their arrays have the axes of the output, (m, H)."""

    queries: int
    keys: int
    skips: bool  # on a GPU, each such branch would make the device wait for the host
    space: int = 0  # how many leading coordinates of q and k are places

    exp = staticmethod(jnp.exp)

    def attend(self, inputs: Inputs, wants_log: bool) -> Attended:
        """Compute attention in a way that JAX can differentiate."""

        def attend(tile: _Tile) -> Attended:
            # The peak comes first, in a pass of its own. The second pass is then a plain sum,
            # whose derivative needs no running totals to be stored.
            shift = tile.peak()
            numerator, mass = tile.integrals(shift)
            return swap_heads(attended(numerator, mass, shift, wants_log))

        return self._by_tile(attend, inputs)

    def peak(self, inputs: Inputs) -> PerHead:
        """Find each query's largest logit."""
        return self._by_tile(lambda tile: swap_heads(tile.peak()), inputs)

    def integrals(self, inputs: Inputs, shift: PerHead) -> tuple[Averages, PerHead]:
        """Compute the numerator and the denominator of attention, both divided by exp(shift)."""

        def sums(tile: _Tile, shift: PerHead) -> tuple[Averages, PerHead]:
            return swap_heads(tile.integrals(swap_heads(shift)))

        return self._by_tile(sums, inputs, shift)

    def forward(self, inputs: Inputs) -> Softmax:
        shift = self.peak(inputs)
        numerator, mass = self.integrals(inputs, shift)
        return Softmax(quotient(numerator, mass), shift, mass)

    def log_sum(self, known: Softmax) -> PerHead:
        return known.peak + log_of(known.mass)

    def backward(self, inputs: Inputs, known: Softmax, g: Attended, wants_dw: bool) -> Gradients:
        def sums(q: Queries, k: Keys, v: Values, w: Weights) -> tuple[Averages, PerHead]:
            if not wants_dw:
                w = inputs.w  # a constant, so that dead tiles are still skipped
            return self.integrals(Inputs(q, k, v, w, inputs.times), known.peak)

        _, pullback = jax.vjp(sums, *inputs.variables)
        return Gradients(*pullback(quotient_rule(known, g)))

    def _by_tile(self, f: Callable[..., Tree], inputs: Inputs, *per_query: Array) -> Tree:
        """Call f on each tile of queries, with its rows of `per_query`, and join the results."""
        q, k, v, w, times = inputs
        k, v = clean(k, v, w, times)
        query_times, key_times = times or (None, None)
        axis = w.ndim - 1
        # The padding has weight zero, and so is dead.
        keys, wanted = cut((KeyBlock(k, v, w, key_times), needed(w)), axis, self.keys)

        def on_tile(rows: tuple[Queries, Array | None, tuple[Array, ...]]) -> Tree:
            q, query_times, per_query = rows
            visited = wanted
            if query_times is not None and keys.times is not None:
                latest = jnp.nanmax(query_times, -1, keepdims=True)
                visited = wanted & (keys.times <= latest)
            tile = _Tile(q, query_times, keys, visited if self.skips else None, self.space)
            return f(tile, *per_query)

        query_tiles = cut((q, query_times, per_query), axis, self.queries)
        return uncut(jax.lax.map(on_tile, query_tiles), axis, q.shape[axis])


# An accelerator starts several routines for each tile, so its tiles must be large enough to hide
# that. Yet a gradient holds about 16 MB for each head and example, whose number `vmap` hides.
accelerator_tiles = functools.partial(InTiles, 1024, 1024, skips=False)
cpu_tiles = functools.partial(InTiles, 256, 256, skips=True)


def by_platform(inputs: Inputs, wants_log: bool, on_cpu: Pass, elsewhere: Pass) -> Attended:
    """Choose a pass when the program is lowered, as only then is its platform known."""
    if on_cpu is elsewhere:
        return on_cpu(inputs, wants_log)
    return jax.lax.platform_dependent(
        inputs,
        cpu=functools.partial(on_cpu, wants_log=wants_log),
        default=functools.partial(elsewhere, wants_log=wants_log),
    )


def portable(inputs: Inputs, wants_log: bool, space: int = 0) -> Attended:
    """Attend in plain JAX, in tiles unless the logits are few."""
    on_cpu, elsewhere = cpu_tiles(space=space), accelerator_tiles(space=space)
    pairs = inputs.q.shape[-3] * inputs.k.shape[-3]
    if not is_symbolic(pairs) and pairs <= on_cpu.queries * on_cpu.keys:
        return dense(inputs, wants_log, space)
    return by_platform(inputs, wants_log, on_cpu.attend, elsewhere.attend)


def quotient_rule(known: Softmax, g: Attended) -> tuple[Averages, PerHead]:
    """Pull the cotangent of out = numerator / mass, and any of log(mass), back to those two."""
    g_numerator = quotient(g.out, known.mass)
    g_mass = -(g_numerator * known.out).sum(-1, keepdims=True)
    if g.log_sum is not None:
        g_mass += quotient(g.log_sum, known.mass)
    return g_numerator, g_mass


def merged(parts: Softmax, exp: Callable[[Array], Array] = jnp.exp) -> Softmax:
    """Combine attention over the sets of keys on the first axis, by a mean weighted by mass."""
    peak = parts.peak.max(0)
    masses = parts.mass * exp(parts.peak - shift_of(peak))
    mass = masses.sum(0)
    return Softmax((quotient(masses, mass) * parts.out).sum(0), peak, mass)


class KeyBlock(NamedTuple):
    """The keys, values, weights and times of some atoms of the context."""

    k: Keys
    v: Values
    w: Weights
    times: Real[Array, "*batch n"] | None

    def seen_by(self, q: Queries, query_times: Real[Array, "*batch m"] | None) -> Inputs:
        """Return the inputs of attention from these queries to this block."""
        if query_times is None or self.times is None:
            return Inputs(q, self.k, self.v, self.w, None)
        return Inputs(q, self.k, self.v, self.w, (query_times, self.times))


class _Tile(NamedTuple):
    """One tile of queries, with all the tiles of keys."""

    q: Queries
    times: Real[Array, "*batch m"] | None
    keys: KeyBlock  # with the tiles' index first
    wanted: Wanted
    space: int

    def peak(self) -> PerQuery:
        def term(block: KeyBlock) -> PerQuery:
            return peak(self._logits(block), block.w[..., None, None, :])

        return max_over(term, self.keys, self.wanted)

    def integrals(self, shift: PerQuery) -> tuple[Array, PerQuery]:
        def term(block: KeyBlock) -> tuple[Array, PerQuery]:
            return integrals(self._logits(block), block.v, block.w, shift)

        return sum_over(term, self.keys, self.wanted)

    def _logits(self, block: KeyBlock) -> Logits:
        inputs = block.seen_by(self.q, self.times)
        return logits(inputs.q, inputs.k, inputs.times, self.space)


def cut(arrays: Tree, axis: int, most: int) -> Tree:
    """Cut an axis into equal tiles, padded with zeros, and put the tiles' index first."""

    def in_tiles(array: Array) -> Array:
        length = array.shape[axis]
        count = ceil_div(length, most)
        if is_symbolic(length):  # JAX cannot show that a padded length divides into tiles
            rows = most * jnp.arange(count)[:, None] + jnp.arange(most)
            return jnp.moveaxis(jnp.take(array, rows, axis, mode="fill", fill_value=0), axis, 0)
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, -length % count)
        shape = (*array.shape[:axis], count, -1, *array.shape[axis + 1 :])
        return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)

    return jax.tree.map(in_tiles, arrays)


def uncut(tiles: Tree, axis: int, length: int) -> Tree:
    """Undo `cut`, for an axis of this length."""

    def joined(array: Array) -> Array:
        array = jax.lax.collapse(jnp.moveaxis(array, 0, axis), axis, axis + 2)
        if is_symbolic(length):
            return jnp.take(array, jnp.arange(length), axis)
        return jax.lax.slice_in_dim(array, 0, length, axis=axis)

    return jax.tree.map(joined, tiles)
