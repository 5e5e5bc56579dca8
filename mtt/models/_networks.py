"""The transformer, and the two baselines that differ from it only in how they read the context."""

from typing import final

from flax import nnx

from mtt.kernels import Kernel
from mtt.maps import MLP, Attention, InContextMap
from mtt.mixers import Pool
from mtt.models._block import Block
from mtt.models._layers import layer_norm
from mtt.models._mixing import MixerKind, build_mixer
from mtt.models._network import Network, check_causal


def _block(mixer: InContextMap | None, width: int, hidden: int, rngs: nnx.Rngs) -> Block:
    """Return the usual pre-norm block around this mixer, with layer norms and a GELU MLP."""
    return Block(mixer, MLP(width, width, hidden, rngs=rngs), layer_norm(width, rngs))


@final
class Transformer(Network):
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
        covariates: The length of a vector c that joins every token's input. With any, the map is
            `model.given(c)`. Entries of about unit size suit it.
        mixer: The class of each block's attention, by default `mtt.Attention`. A block calls
            `mixer(width, heads, causal=, skip=False, kernel=, rngs=)`, less any argument that the
            class lacks, and adds the mixer's output to the tokens.
        condition_mixers: Whether `model.given(c)` passes c to each mixer that defines `given`.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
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
        covariates: int = 0,
        mixer: MixerKind | None = None,
        condition_mixers: bool = True,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_causal(causal, standardize)

        def build(hidden: int) -> Block:
            kind = Attention if mixer is None else mixer
            attention = build_mixer(kind, width, heads, causal, kernel, rngs)
            return _block(attention, width, hidden, rngs)

        super().__init__(
            build,
            in_dim=in_dim,
            out_dim=out_dim,
            width=width,
            depth=depth,
            hidden=hidden,
            octaves=octaves,
            residual=residual,
            standardize=standardize,
            covariates=covariates,
            rngs=rngs,
        )
        self.heads = heads
        self.causal = causal
        self.condition_mixers = condition_mixers
        self.mixer = nnx.static(mixer)

    def _mixers_take_condition(self) -> bool:
        return self.condition_mixers and super()._mixers_take_condition()


@final
class DeepSets(Network):
    """A baseline: `Transformer` with each attention replaced by an integral ∫ φ dμ.

    The arguments are those of `Transformer`, without `heads`, `causal`, `kernel` and those on
    mixers.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> mtt.DeepSets(2, 1, width=8, depth=1, rngs=nnx.Rngs(0))(mtt.Measure(np.eye(2)), [0, 0]).shape
    (1,)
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
        covariates: int = 0,
        rngs: nnx.Rngs,
    ) -> None:
        def build(hidden: int) -> Block:
            return _block(Pool(width, hidden=hidden, skip=False, rngs=rngs), width, hidden, rngs)

        super().__init__(
            build,
            in_dim=in_dim,
            out_dim=out_dim,
            width=width,
            depth=depth,
            hidden=hidden,
            octaves=octaves,
            residual=residual,
            standardize=standardize,
            covariates=covariates,
            rngs=rngs,
        )


@final
class ContextFree(Network):
    """A baseline: `Transformer` without attention, which is an MLP that never reads μ.

    The arguments are those of `Transformer`, without `heads`, `standardize`, `causal`, `kernel` and
    those on mixers.

    >>> from flax import nnx
    >>> import mtt
    >>> model = mtt.ContextFree(1, 1, width=8, depth=1, rngs=nnx.Rngs(0))
    >>> (model(mtt.Measure([[0]]), [1]) == model(mtt.Measure([[5]]), [1])).item()
    True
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
        covariates: int = 0,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            lambda hidden: _block(None, width, hidden, rngs),
            in_dim=in_dim,
            out_dim=out_dim,
            width=width,
            depth=depth,
            hidden=hidden,
            octaves=octaves,
            residual=residual,
            standardize=False,
            covariates=covariates,
            rngs=rngs,
        )
