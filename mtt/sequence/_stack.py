"""The blocks of Vaswani et al., which the encoder and the decoders share."""

import functools
from collections.abc import Callable
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from mtt._util.checks import check_counts, check_positive, check_rngs
from mtt.kernels import Kernel
from mtt.maps import MLP, Attention
from mtt.maps._attention import Context
from mtt.maps._base import Points, Times, fold
from mtt.maps._dropout import check_rate, drop
from mtt.maps._rows import Step
from mtt.measure import Measure
from mtt.models._layers import layer_norm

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

        self.dropout, self.norm_first = to.dropout, to.norm_first
        self.attention, self.attention_norm = attention(causal), to.norm(width, rngs)
        if cross:
            self.cross, self.cross_norm = attention(False), to.norm(width, rngs)
        self.mlp = MLP(width, width, to.hidden or (), activation=to.activation, rngs=rngs)
        self.mlp_norm = to.norm(width, rngs)

    def before(self, norm: nnx.LayerNorm) -> Step:
        """What a sublayer applies to its input."""
        return norm if self.norm_first else None

    def finish(
        self, x: Points, mixed: Points, times: Times, memory: Context | None, key: Key
    ) -> Points:
        """All that follows self-attention, whose output is `mixed`."""

        def add(index: int, norm: nnx.LayerNorm, x: Points, change: Points) -> Points:
            y = x + drop(self.dropout, fold(key, index), change, times)
            return y if self.norm_first else norm(y)

        x = add(0, self.attention_norm, x, mixed)
        if memory is not None:
            read = self.cross._answer(self.before(self.cross_norm), memory, x, times)
            x = add(1, self.cross_norm, x, read)
        return add(2, self.mlp_norm, x, self.mlp._after(self.before(self.mlp_norm), x))


@final
class Stack(nnx.Module):
    """Blocks, and one more norm: after them if theirs come first, and otherwise before them."""

    def __init__(self, width: int, causal: bool, cross: bool, to: Settings, rngs: nnx.Rngs) -> None:
        self.causal, self.dropout, self.norm_first = causal, to.dropout, to.norm_first
        check_rngs(rngs)
        self.blocks = nnx.List([Block(width, causal, cross, to, rngs) for _ in range(to.depth)])
        self.norm = to.norm(width, rngs)

    def absorb(
        self, mu: Measure, memory: Memory = None, key: Key = None, cache: Cache | None = None
    ) -> tuple[list[Context], Points]:
        """Each block's context, and the atoms' outputs. They join the cache, if there is one."""
        contexts = []

        def mix(index: int, block: Block, x: Points) -> Points:
            q, k, v = block.attention._project(x, block.before(block.attention_norm), "QKV")
            context = Context(k, v, mu.weights, mu.times)
            if cache is not None:
                context = cache.joined(index, context)
            contexts.append(context)
            return block.attention._attend(context, q, x, mu.times)

        return contexts, self._run(mix, mu.points, mu.times, memory, key)

    def answer(self, contexts: list[Context], key: Key, x: Points, times: Times) -> Points:
        """The outputs of queries, which join no context."""

        def mix(index: int, block: Block, x: Points) -> Points:
            before = block.before(block.attention_norm)
            return block.attention._answer(before, contexts[index], x, times)

        return self._run(mix, x, times, None, key)

    def remember(self, source: Measure) -> list[Context]:
        """The keys and values of an encoder's output, for each block's cross-attention."""
        pairs = (block.cross._project(source.points, None, "KV") for block in self.blocks)
        return [Context(k, v, source.weights, None) for k, v in pairs]

    def _run(
        self,
        mix: Callable[[int, Block, Points], Points],
        x: Points,
        times: Times,
        memory: Memory,
        key: Key,
    ) -> Points:
        if self.causal and times is None:
            raise ValueError(
                "A causal model needs times. Pass mtt.Measure(..., times=...) or "
                "mtt.sequence.tokens(ids), and times= along with any queries."
            )
        x = drop(self.dropout, fold(key, 0), x if self.norm_first else self.norm(x), times)
        for i, block in enumerate(self.blocks):
            seen = None if memory is None else memory[i]
            x = block.finish(x, mix(i, block, x), times, seen, fold(key, i + 1))
        return self.norm(x) if self.norm_first else x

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
