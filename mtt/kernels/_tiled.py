"""The passes of attention in plain JAX, which take one tile of logits at a time."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Real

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

        # The quotient rule, for out = numerator / mass.
        g_numerator = quotient(g.out, known.mass)
        _, pullback = jax.vjp(sums, *inputs.qkvw)
        g_mass = -(g_numerator * known.out).sum(-1, keepdims=True)
        if g.log_sum is not None:
            g_mass += quotient(g.log_sum, known.mass)
        return Gradients(*pullback((g_numerator, g_mass)))

    def _by_tile(self, f: Callable[..., Tree], inputs: Inputs, *per_query: Array) -> Tree:
        """Call f on each tile of queries, with its rows of `per_query`, and join the results."""
        q, k, v, w, times = inputs
        k, v = clean(k, v, w, times)
        query_times, key_times = times or (None, None)
        batch = w.shape[:-1]
        axis = len(batch)
        # The padding has weight zero, and so is dead.
        keys, wanted = _cut((KeyBlock(k, v, w, key_times), needed(w)), axis, self.keys)

        def on_tile(rows: tuple[Queries, Array | None, tuple[Array, ...]]) -> Tree:
            q, query_times, per_query = rows
            visited = wanted
            if query_times is not None and keys.times is not None:
                latest = jnp.nanmax(query_times, -1, keepdims=True)
                visited = wanted & (keys.times <= latest)
            return f(_Tile(q, query_times, keys, visited if self.skips else None), *per_query)

        def joined(out: Array) -> Array:
            out = jnp.moveaxis(out, 0, axis).reshape(*batch, -1, *out.shape[-2:])
            return out[..., : q.shape[axis], :, :]

        query_tiles = _cut((q, query_times, per_query), axis, self.queries)
        return jax.tree.map(joined, jax.lax.map(on_tile, query_tiles))


# An accelerator starts several routines for each tile, so its tiles must be large enough to hide
# that. Yet a gradient holds about 16 MB for each head and example, whose number `vmap` hides.
ON_ACCELERATORS = InTiles(1024, 1024, skips=False)
ON_CPU = InTiles(256, 256, skips=True)


def by_platform(inputs: Inputs, wants_log: bool, on_cpu: Pass, elsewhere: Pass) -> Attended:
    """Choose a pass when the program is lowered, as only then is its platform known."""
    return jax.lax.platform_dependent(
        inputs,
        cpu=functools.partial(on_cpu, wants_log=wants_log),
        default=functools.partial(elsewhere, wants_log=wants_log),
    )


def portable(inputs: Inputs, wants_log: bool, on_cpu: Pass | None = None) -> Attended:
    """Attend in plain JAX, in tiles unless the logits are few. `on_cpu` replaces that on a CPU."""
    if inputs.q.shape[-3] * inputs.k.shape[-3] > ON_CPU.queries * ON_CPU.keys:
        return by_platform(inputs, wants_log, on_cpu or ON_CPU.attend, ON_ACCELERATORS.attend)
    if on_cpu is None:
        return dense(inputs, wants_log)
    return by_platform(inputs, wants_log, on_cpu, dense)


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
        return logits(inputs.q, inputs.k, inputs.times)


def _cut(arrays: Tree, axis: int, most: int) -> Tree:
    """Cut an axis into equal tiles, padded with zeros, and put the tiles' index first."""

    def cut(array: Array) -> Array:
        length = array.shape[axis]
        count = -(-length // most)
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, -length % count)
        shape = (*array.shape[:axis], count, -1, *array.shape[axis + 1 :])
        return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)

    return jax.tree.map(cut, arrays)
