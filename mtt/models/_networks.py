"""The transformer, and the two baselines that differ from it only in how they read the context."""

from typing import final

from flax import nnx
from jax.typing import DTypeLike

from mtt.kernels import Kernel
from mtt.maps import MLP, Attention, InContextMap
from mtt.mixers import Pool
from mtt.models._block import Block
from mtt.models._layers import layer_norm
from mtt.models._mixing import MixerKind, in_full_form
from mtt.models._network import Network, check_causal


def _block(mixer: InContextMap | None, width: int, hidden: int, rngs: nnx.Rngs) -> Block:
    """Return the usual pre-norm block around this mixer, with layer norms and a GELU MLP."""
    return Block(mixer, MLP(width, width, hidden, rngs=rngs), layer_norm(width, rngs))


@final
class Transformer(Network):
    """The standard pre-norm transformer, as a map Λ(μ, x) of a measure and a query point.

    A linear layer embeds each point as a token. Each `Block` then applies attention and an MLP,
    and a layer norm and a linear layer give the output. With uniform weights, this is an ordinary
    transformer encoder without positions.

    Use it to study the model of the paper, or to try a mixer of your own. To learn a map from data,
    `GeometricTransformer` is usually more accurate. `fit` scales the inputs and outputs of both.

    Args:
        in_dim: The dimension of the atoms and the queries.
        out_dim: The dimension of the output.
        width: The dimension of the tokens.
        depth: The number of blocks.
        heads: The number of heads in each block. Each has size width / heads, rounded up.
        hidden: The width of each block's MLP, by default 2 × width.
        octaves: How many octaves of Fourier features to add, from sin(πx) up. They help with
            fine detail. Here x is in the network's own units, in which the data span about [−1, 1].
        residual: Whether to predict a displacement, and add x to it.
        standardize: Whether to centre the points on each measure's mean, and divide them by its
            root-mean-square spread. The output then ignores any shift and scaling of μ and x, or
            follows them if it is residual.
        causal: Whether a query at time t sees only the atoms with time ≤ t.
        covariates: The length of a vector c, such as a dose or a class, that is appended to every
            point. If it is not 0, call the network as `model.given(c)(mu, x)`.
        mixer: The class of each block's attention, by default `mtt.Attention`. A block calls
            `mixer(width, heads, causal=, skip=False, kernel=, rngs=)`, less any argument that the
            class lacks, and adds the mixer's output to the tokens.
        condition_mixers: Whether `model.given(c)` passes c to each mixer that defines `given`.
        dtype: With `jnp.bfloat16`, the blocks' linear layers compute in that type, which is meant
            for a wide network on an accelerator. Parameters, places, the running sum of the
            tokens, the embedding and the output stay in float32.
        remat: Whether a gradient runs each block again, in place of storing what is inside it.
            That saves memory and costs time, and changes no value.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    References:
        Furuya, de Hoop and Peyré, Transformers are Universal In-context Learners, 2025.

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
        dtype: DTypeLike | None = None,
        remat: bool = False,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_causal(causal, standardize)
        kind = in_full_form(Attention if mixer is None else mixer)

        def build(hidden: int) -> Block:
            attention = kind(width, heads, causal=causal, skip=False, kernel=kernel, rngs=rngs)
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
            dtype=dtype,
            remat=remat,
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
    """A baseline: `Transformer` with each attention replaced by mean pooling, ∫ φ dμ.

    Every query gets the same summary of the context, so the time is linear in the atoms. Train it
    beside a transformer to see what attention adds. The arguments are those of `Transformer`,
    without `heads`, `causal`, `kernel`, `mixer` and `condition_mixers`.

    References:
        Zaheer et al., Deep Sets, 2017.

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
        dtype: DTypeLike | None = None,
        remat: bool = False,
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
            dtype=dtype,
            remat=remat,
            rngs=rngs,
        )


@final
class ContextFree(Network):
    """A baseline: `Transformer` without attention, which is an MLP that never reads μ.

    Train it beside a transformer to see whether the context matters at all. The arguments are those
    of `DeepSets`, without `standardize`.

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
        dtype: DTypeLike | None = None,
        remat: bool = False,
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
            dtype=dtype,
            remat=remat,
            rngs=rngs,
        )
