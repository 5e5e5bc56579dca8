"""The transformer, and the two baselines that differ from it only in how they read the context."""

from collections.abc import Callable
from typing import final

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._util.checks import check_counts, check_rngs
from mtt.kernels import Kernel
from mtt.maps import Attention, Chain, InContextMap
from mtt.maps._base import Conditioned, Function, Points, Times, as_context, query_function
from mtt.maps._rows import affine
from mtt.measure import Measure
from mtt.measure._frame import Frame, frame
from mtt.models._block import Block, Pool
from mtt.models._layers import input_layer, layer_norm, output_layer


def fourier_features(x: Points, octaves: int) -> Float[Array, "m features"]:
    """x, then sin(2ʲπx) and cos(2ʲπx) for each j < octaves."""
    angles = [2.0**j * jnp.pi * x for j in range(octaves)]
    return jnp.concatenate([x, *map(jnp.sin, angles), *map(jnp.cos, angles)], axis=-1)


class _Network(InContextMap):
    """An embedding, pre-norm blocks, and a linear output."""

    def __init__(
        self,
        mixer: Callable[[int], InContextMap | None],
        in_dim: int,
        out_dim: int,
        width: int,
        depth: int,
        hidden: int | None,
        octaves: int,
        residual: bool,
        standardize: bool,
        rngs: nnx.Rngs,
    ) -> None:
        check_rngs(rngs)
        check_counts(in_dim=in_dim, out_dim=out_dim, width=width, depth=depth)
        hidden = 2 * width if hidden is None else hidden
        check_counts(hidden=hidden)
        check_counts(least=0, octaves=octaves)
        if residual and in_dim != out_dim:
            raise ValueError(
                f"residual=True adds x to the output, so in_dim and out_dim must be equal, "
                f"got {in_dim} and {out_dim}."
            )
        self.in_dim, self.out_dim, self.width, self.depth = in_dim, out_dim, width, depth
        self.hidden, self.octaves = hidden, octaves
        self.residual, self.standardize = residual, standardize

        self.embedding = input_layer(in_dim * (1 + 2 * octaves), width, rngs)
        self.blocks = Chain(*(Block(mixer(hidden), width, hidden, rngs) for _ in range(depth)))
        self.norm = layer_norm(width, rngs)
        # A residual model starts as the identity.
        self.output = output_layer(width, out_dim, rngs, zero=residual)

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return f = Λ(μ, ·) and ν = f♯μ."""
        mu = as_context(mu, self, self.in_dim)
        units = frame(mu) if self.standardize else None
        seen = mu if units is None else as_context(mu.with_points(units(mu.points)))
        blocks, tokens = self.blocks.condition(mu.with_points(self._embed(seen.points)), key)
        f = query_function(_Network._answer, mu.dim, self, units, blocks)
        return f, mu.with_points(self._read(units, mu.points, tokens.points))

    def _answer(self, units: Frame | None, blocks: Function, x: Points, times: Times) -> Points:
        return self._read(units, x, blocks(self._embed(x if units is None else units(x)), times))

    def _embed(self, x: Points) -> Points:
        return affine(self.embedding, fourier_features(x, self.octaves))

    def _read(self, units: Frame | None, x: Points, tokens: Points) -> Points:
        y = affine(self.output, tokens, self.norm)
        if not self.residual:
            return y
        return x + (y if units is None else units.scale * y)


@final
class Transformer(_Network):
    """Λ(μ, x): pre-norm blocks of attention and MLPs, between a linear embedding and output.

    Args:
        in_dim: The dimension of the atoms and the queries.
        out_dim: The dimension of the output.
        width: The dimension of the tokens.
        depth: The number of blocks.
        heads: The heads in each block. Each has size width / heads, rounded up.
        hidden: The width of each block's MLP, by default 2 × width.
        octaves: How many octaves of Fourier features to add, from sin(πx) up. They help with
            fine detail, and suit points in about [−1, 1].
        residual: Whether to predict a displacement, and add x to it.
        standardize: Whether to show the network points with the measure's mean taken off, and
            divided by its root-mean-square spread. The output then ignores any shift and scaling
            of μ and x, or follows them if it is residual.
        causal: Whether a query at time t sees only the atoms with time ≤ t.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    >>> model = mtt.Transformer(2, 3, width=16, depth=2, rngs=nnx.Rngs(0))
    >>> model.push(mtt.Measure(np.ones((5, 2)))).points.shape
    (5, 3)
    """

    def __init__(
        self,
        in_dim: int,
        out_dim: int,
        *,
        width: int = 64,
        depth: int = 3,
        heads: int = 4,
        hidden: int | None = None,
        octaves: int = 0,
        residual: bool = False,
        standardize: bool = False,
        causal: bool = False,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if causal and standardize:
            raise ValueError(
                "standardize=True reads the whole measure, which causal=True forbids. Choose one."
            )

        def mixer(_: int) -> Attention:
            return Attention(width, heads, causal=causal, skip=False, kernel=kernel, rngs=rngs)

        super().__init__(
            mixer, in_dim, out_dim, width, depth, hidden, octaves, residual, standardize, rngs
        )
        self.heads, self.causal = heads, causal


@final
class DeepSets(_Network):
    """A baseline: `Transformer` with each attention replaced by an integral ∫ φ dμ.

    The arguments are those of `Transformer`, without `heads`, `causal` and `kernel`.
    """

    def __init__(
        self,
        in_dim: int,
        out_dim: int,
        *,
        width: int = 64,
        depth: int = 3,
        hidden: int | None = None,
        octaves: int = 0,
        residual: bool = False,
        standardize: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        def mixer(hidden: int) -> Pool:
            return Pool(width, hidden, rngs)

        super().__init__(
            mixer, in_dim, out_dim, width, depth, hidden, octaves, residual, standardize, rngs
        )


@final
class ContextFree(_Network):
    """A baseline: `Transformer` without attention, which is an MLP that never reads μ.

    The arguments are those of `Transformer`, without `heads`, `standardize`, `causal` and `kernel`.
    """

    def __init__(
        self,
        in_dim: int,
        out_dim: int,
        *,
        width: int = 64,
        depth: int = 3,
        hidden: int | None = None,
        octaves: int = 0,
        residual: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            lambda _: None, in_dim, out_dim, width, depth, hidden, octaves, residual, False, rngs
        )
