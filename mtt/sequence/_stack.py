"""The blocks of Vaswani et al., which the encoder and the decoders share."""

import functools
from collections.abc import Callable, Sequence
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
    Context,
    Points,
    Step,
    Times,
    applied,
    check_rate,
    drop,
    fold,
    fused_answer,
)
from mtt.measure import Measure, unchecked
from mtt.models import Sublayer, layer_norm, residual

Key = PRNGKeyArray | None
Memory = list[Context] | None  # the encoder's output, as each block's cross-attention sees it


def exact_gelu(x: Array) -> Array:
    """x Φ(x). `jax.nn.gelu` approximates it with a tanh."""
    return jax.nn.gelu(x, approximate=False)


class Settings(NamedTuple):
    """What the blocks of a model have in common."""

    depth: int
    heads: int
    hidden: int | None
    dropout: float
    norm_first: bool
    activation: Callable[[Array], Array]
    epsilon: float
    kernel: Kernel | None

    def checked(self, width: int) -> "Settings":
        """With the defaults filled in."""
        hidden = 4 * width if self.hidden is None else self.hidden
        check_counts(depth=self.depth, heads=self.heads, hidden=hidden)
        check_rate(self.dropout, "dropout")
        check_positive(epsilon=self.epsilon)
        return self._replace(hidden=hidden, dropout=float(self.dropout))

    def norm(self, width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
        """A layer norm with this epsilon."""
        return layer_norm(width, rngs, self.epsilon)


class Cache(NamedTuple):
    """Each block's context so far, with spare atoms of weight zero, and where new atoms go."""

    contexts: list[Context]
    slot: Int[Array, ""]

    def joined(self, block: int, atoms: Context) -> Context:
        """A block's context, with new atoms in place of spare ones."""
        write = functools.partial(
            jax.lax.dynamic_update_slice_in_dim, start_index=self.slot, axis=0
        )
        return jax.tree.map(write, self.contexts[block], atoms)


@final
class Block(nnx.Module):
    """Self-attention, cross-attention if it has any, and an MLP, each with a skip connection."""

    def __init__(self, width: int, causal: bool, cross: bool, to: Settings, rngs: nnx.Rngs) -> None:
        def attention(causal: bool) -> Attention:
            return Attention(
                width, to.heads, causal=causal, skip=False, bias=True, kernel=to.kernel, rngs=rngs
            )

        self.dropout = to.dropout
        self.norm_first = to.norm_first
        self.attention = attention(causal)
        self.attention_norm = to.norm(width, rngs)
        if cross:
            self.cross = attention(False)
            self.cross_norm = to.norm(width, rngs)
        self.mlp = MLP(width, width, to.hidden or (), activation=to.activation, rngs=rngs)
        self.mlp_norm = to.norm(width, rngs)

    def rule(
        self, attend: Sublayer, memory: Context | None, x: Points, times: Times, key: Key
    ) -> Points:
        """The block's output, given its self-attention and the context of any cross-attention."""

        def add(index: int, f: Sublayer, norm: nnx.LayerNorm, x: Points) -> Points:
            def dropped(before: Step, x: Points) -> Points:
                return drop(self.dropout, fold(key, index), f(before, x), times)

            return residual(dropped, norm, x, self.norm_first)

        x = add(0, attend, self.attention_norm, x)
        if memory is not None:
            x = add(1, _reading(self.cross, memory, times), self.cross_norm, x)
        return add(2, self.mlp._after, self.mlp_norm, x)


def _reading(gamma: Attention, context: Context, times: Times) -> Sublayer:
    """Attention to a context that the queries do not join."""
    return lambda norm, x: fused_answer(gamma, norm, context, x, times)


@final
class Stack(nnx.Module):
    """Blocks, and one more norm: after them if theirs come first, and otherwise before them."""

    def __init__(self, width: int, causal: bool, cross: bool, to: Settings, rngs: nnx.Rngs) -> None:
        self.causal = causal
        self.dropout = to.dropout
        self.norm_first = to.norm_first
        check_rngs(rngs)
        self.blocks = nnx.List([Block(width, causal, cross, to, rngs) for _ in range(to.depth)])
        self.norm = to.norm(width, rngs)

    def absorb(
        self, mu: Measure, memory: Memory = None, key: Key = None, cache: Cache | None = None
    ) -> tuple[list[Context], Points]:
        """Each block's context, and the atoms' outputs. They join the cache, if there is one."""
        contexts, tokens = self.through_blocks(mu, memory, key, cache)
        return contexts, self._finish(tokens[-1])

    def through_blocks(
        self, mu: Measure, memory: Memory = None, key: Key = None, cache: Cache | None = None
    ) -> tuple[list[Context], list[Points]]:
        """Each block's context, and the tokens after each block."""
        contexts = []

        def self_attention(index: int, norm: Step, x: Points) -> Points:
            gamma = self.blocks[index].attention
            queries, keys, values = gamma._project("QKV", x, norm)
            context = Context(keys, values, mu.weights, mu.times)
            if cache is not None:
                context = cache.joined(index, context)
            contexts.append(context)
            return gamma._gamma(x, queries, context, mu.times)

        sublayers = [functools.partial(self_attention, i) for i in range(len(self.blocks))]
        return contexts, self._run(sublayers, mu.points, mu.times, memory, key)

    def answer(self, contexts: list[Context], key: Key, x: Points, times: Times) -> Points:
        """The outputs of queries, which join no context."""
        pairs = zip(self.blocks, contexts, strict=True)
        sublayers = [_reading(block.attention, context, times) for block, context in pairs]
        return self._finish(self._run(sublayers, x, times, None, key)[-1])

    def remember(self, source: Measure) -> list[Context]:
        """The keys and values of an encoder's output, for each block's cross-attention."""
        timeless = unchecked(source.points, source.weights, None)
        return [block.cross.summarize(timeless) for block in self.blocks]

    def _run(
        self, attentions: Sequence[Sublayer], x: Points, times: Times, memory: Memory, key: Key
    ) -> list[Points]:
        """The tokens after each block."""
        if self.causal and times is None:
            raise ValueError(
                "A causal model needs times. Pass mtt.Measure(..., times=...) or "
                "mtt.sequence.tokens(ids), and times= along with any queries."
            )
        if not self.norm_first:
            x = applied(self.norm, x)
        x = drop(self.dropout, fold(key, 0), x, times)
        tokens = []
        for index, block in enumerate(self.blocks):
            source = None if memory is None else memory[index]
            x = block.rule(attentions[index], source, x, times, fold(key, index + 1))
            tokens.append(x)
        return tokens

    def _finish(self, x: Points) -> Points:
        return applied(self.norm, x) if self.norm_first else x

    def blank(self, slots: int, dtype: jnp.dtype) -> list[Context]:
        """Contexts that hold only spare atoms."""
        layers = (block.attention for block in self.blocks)
        return [
            Context(
                jnp.zeros((slots, gamma.heads, gamma.key_dim), dtype),
                jnp.zeros((slots, gamma.heads, gamma.value_dim), dtype),
                jnp.zeros(slots, float),
                jnp.zeros(slots, jnp.int32),
            )
            for gamma in layers
        ]
