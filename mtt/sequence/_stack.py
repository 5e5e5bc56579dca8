"""The stack of blocks that the encoder and the decoders share, and its key-value cache."""

import functools
from collections.abc import Callable
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from mtt._util import check_counts, check_positive, check_rngs
from mtt.kernels import Kernel
from mtt.maps import (
    MLP,
    Attention,
    Conditioned,
    Context,
    Function,
    InContextMap,
    Points,
    RowFunction,
    Times,
    applied,
    as_context,
    check_rate,
    compose,
    drop,
    fold,
    query_function,
)
from mtt.measure import Measure, unchecked
from mtt.models import Block, Residual, layer_norm

Key = PRNGKeyArray | None
Memory = list[Context] | None  # the encoder's output, as each block's cross-attention sees it


def exact_gelu(x: Array) -> Array:
    """Return x Φ(x), which `jax.nn.gelu` by default approximates with a tanh."""
    return jax.nn.gelu(x, approximate=False)


class Settings(NamedTuple):
    """The settings that all blocks of a model have in common."""

    depth: int
    heads: int
    hidden: int | None
    dropout: float
    norm_first: bool
    activation: Callable[[Array], Array]
    epsilon: float
    kernel: Kernel | None

    def checked(self, width: int) -> "Settings":
        """Check the settings, and return them with the defaults filled in."""
        hidden = 4 * width if self.hidden is None else self.hidden
        check_counts(depth=self.depth, heads=self.heads, hidden=hidden)
        check_rate(self.dropout, "dropout")
        check_positive(epsilon=self.epsilon)
        return self._replace(hidden=hidden, dropout=float(self.dropout))


@final
class Stack(nnx.Module):
    """A list of blocks, and one more norm: after pre-norm blocks, and before post-norm blocks."""

    def __init__(
        self, width: int, settings: Settings, *, causal: bool, cross: bool = False, rngs: nnx.Rngs
    ) -> None:
        check_rngs(rngs)
        attention = functools.partial(
            Attention, width, settings.heads, skip=False, bias=True, kernel=settings.kernel
        )
        blocks = [
            Block(
                attention(causal=causal, rngs=rngs),
                MLP(width, width, settings.hidden or (), activation=settings.activation, rngs=rngs),
                layer_norm(width, rngs, settings.epsilon),
                cross=attention(rngs=rngs) if cross else None,
                residual=Residual(norm_first=settings.norm_first, dropout=settings.dropout),
            )
            for _ in range(settings.depth)
        ]
        self.causal = causal
        self.dropout = settings.dropout
        self.norm_first = settings.norm_first
        self.blocks = nnx.List(blocks)
        self.norm = layer_norm(width, rngs, settings.epsilon)

    def condition(self, mu: Measure, key: Key = None, memory: Memory = None) -> Conditioned:
        """Return the function that answers embedded queries, and the outputs of the atoms."""
        through_blocks, measures = self._run(self._reading(memory), mu, key)
        f = query_function(Stack._answer, mu.dim, self, key, through_blocks)
        return f, mu.with_points(self._leave(measures[-1].points))

    def trajectory(self, mu: Measure, key: Key = None) -> list[Measure]:
        """Return the measure of the tokens after each block."""
        _, measures = self._run(self._reading(None), mu, key)
        return measures[1:]

    def decode(
        self, mu: Measure, memory: Memory, cache: list[Context], slot: Int[Array, ""]
    ) -> tuple[list[Context], Points]:
        """Write new atoms into the cache at `slot`, and return the new cache and their outputs."""
        blocks = self._reading(memory)
        mixers = [
            _CachedAttention(block.mixer, context, slot)
            for block, context in zip(blocks, cache, strict=True)
        ]
        blocks = [
            block.with_mixers(mixer, block.cross)
            for block, mixer in zip(blocks, mixers, strict=True)
        ]
        _, measures = self._run(blocks, mu, None)
        return [mixer.cache for mixer in mixers], self._leave(measures[-1].points)

    def empty_cache(self, capacity: int, dtype: jnp.dtype) -> list[Context]:
        """Return a key-value cache: for each block, a context of atoms that all have weight 0."""
        return [
            Context(
                jnp.zeros((capacity, block.mixer.heads, block.mixer.key_dim), dtype),
                jnp.zeros((capacity, block.mixer.heads, block.mixer.value_dim), dtype),
                jnp.zeros(capacity, float),
                jnp.zeros(capacity, jnp.int32),
            )
            for block in self.blocks
        ]

    def memory_of(self, source: Measure) -> list[Context]:
        """Return the keys and values of an encoder's output, for each block's cross-attention."""
        timeless = unchecked(source.points, source.weights, None)
        return [block.cross.summarize(timeless) for block in self.blocks]

    def _reading(self, memory: Memory) -> list[Block]:
        """Return the blocks, with their cross-attention pointed at the memory if there is one."""
        if memory is None:
            return list(self.blocks)
        return [
            block.with_mixers(block.mixer, _CrossAttention(block.cross, context))
            for block, context in zip(self.blocks, memory, strict=True)
        ]

    def _run(self, blocks: list[Block], mu: Measure, key: Key) -> tuple[Function, list[Measure]]:
        """Return the function of the blocks, and the tokens before and after each of them."""
        if self.causal and mu.times is None:
            raise ValueError(
                "A causal model needs times. Pass mtt.Measure(..., times=...) or "
                "mtt.sequence.tokens(ids), and times= along with any queries."
            )
        tokens = mu.with_points(self._enter(key, mu.points, mu.times))
        steps = [functools.partial(block.condition_after, None) for block in blocks]
        return compose(steps, tokens, fold(key, 1))

    def _answer(self, key: Key, through_blocks: Function, x: Points, times: Times) -> Points:
        return self._leave(through_blocks(self._enter(key, x, times), times))

    def _enter(self, key: Key, x: Points, times: Times) -> Points:
        """Apply what comes before the first block."""
        if not self.norm_first:
            x = applied(self.norm, x)
        return drop(self.dropout, fold(key, 0), x, times)

    def _leave(self, x: Points) -> Points:
        """Apply what comes after the last block."""
        return applied(self.norm, x) if self.norm_first else x


@final
class _CrossAttention(InContextMap):
    """Attention to the keys and values of another measure, which the atoms of μ do not join."""

    def __init__(self, attention: Attention, memory: Context) -> None:
        self.attention = attention
        self.memory = nnx.data(memory)

    def condition(self, mu: Measure, key: Key = None) -> Conditioned:
        return self.condition_after(None, as_context(mu))

    def condition_after(self, norm: RowFunction, mu: Measure, key: Key = None) -> Conditioned:
        f = query_function(Attention.answer_after, mu.dim, self.attention, norm, self.memory)
        return f, mu.with_points(f(mu.points, mu.times))


@final
class _CachedAttention(InContextMap):
    """Attention whose atoms first take their slots in `cache`, and then attend to all of it.

    It updates `cache` in place, so its methods must not be compiled on their own with `mtt.jit`.
    """

    def __init__(self, attention: Attention, cache: Context, slot: Int[Array, ""]) -> None:
        self.attention = attention
        self.cache = nnx.data(cache)
        self.slot = nnx.data(slot)

    def condition(self, mu: Measure, key: Key = None) -> Conditioned:
        return self.condition_after(None, as_context(mu))

    def condition_after(self, norm: RowFunction, mu: Measure, key: Key = None) -> Conditioned:
        queries, keys, values = self.attention.project("QKV", mu.points, norm)
        write = functools.partial(
            jax.lax.dynamic_update_slice_in_dim, start_index=self.slot, axis=0
        )
        self.cache = jax.tree.map(write, self.cache, Context(keys, values, mu.weights, mu.times))
        f = query_function(Attention.answer_after, mu.dim, self.attention, norm, self.cache)
        heads = self.attention.attend(queries, self.cache, mu.times)
        return f, mu.with_points(self.attention.join_heads(mu.points, heads, norm))
