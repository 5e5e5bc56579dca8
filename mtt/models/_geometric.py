"""The transformer whose heads see distance, offset and mass."""

import functools
from typing import ClassVar, final

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from mtt._util import check_counts
from mtt.kernels import Kernel
from mtt.maps import FitDefaults, Points, SoftNorm
from mtt.measure import Frame, Measure, frame
from mtt.mixers import Geometric, Inducing
from mtt.models._block import Block
from mtt.models._geometric_parts import GatedMLP, SpatialResidual
from mtt.models._network import Covariates, Network, check_causal

# In units of a measure's spread. Hardly any mass lies beyond, where rounding would swamp distances.
_FARTHEST = 256.0


@final
class GeometricTransformer(Network):
    """A transformer whose heads also see the distance, the offset and the mass of nearby atoms.

    This is the network to try first for a map Λ(μ, x) on point clouds. Each block receives the
    input points unchanged beside its tokens, and attends with `mtt.mixers.Geometric`, so that one
    head can hold a kernel density or a mean shift. Its MLP is gated, and its norm keeps the size
    of small tokens. If a function computes the targets, `fit` trains it on the root of the loss.

    Args:
        in_dim: The dimension of the atoms and the queries.
        out_dim: The dimension of the output.
        width: The dimension of the tokens.
        depth: The number of blocks.
        heads: The number of heads in each block. Their bandwidths start from wide to narrow.
        space: The number of leading coordinates in which distance is measured, by default all.
        hidden: The width of each block's MLP. The default, 4/3 × width, gives it as many
            parameters as that of `Transformer`.
        octaves: As for `Transformer`.
        residual: Whether to predict a displacement, and add x to it.
        standardize: As for `Transformer`, but only for the places, which are the first `space`
            coordinates. Distances are then in units of their spread, up to 256 from their mean.
        standardize_features: Whether `standardize` covers the coordinates after the places too.
            All then share one spread, and the output ignores a shift of any of them.
        causal: Whether a query at time t sees only the atoms with time ≤ t.
        covariates: As for `Transformer`.
        inducing: A number of learned atoms, such as 32, through which each block attends. Time is
            then linear in the atoms. See `mtt.mixers.Inducing`.
        dtype: As for `Transformer`. Distances and averages stay in float32.
        remat: As for `Transformer`.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> model = mtt.GeometricTransformer(2, 3, width=16, depth=2, rngs=nnx.Rngs(0))
    >>> model.push(mtt.Measure(np.ones((5, 2)))).points.shape
    (5, 3)
    """

    fit_defaults: ClassVar[FitDefaults] = FitDefaults("soap", root_loss=True)

    def __init__(
        self,
        in_dim: int,
        out_dim: int,
        *,
        width: int = 64,
        depth: int = 3,
        heads: int = 4,
        space: int | None = None,
        hidden: int | None = None,
        octaves: int = 0,
        residual: bool = False,
        standardize: bool = False,
        standardize_features: bool = False,
        causal: bool = False,
        covariates: int = 0,
        inducing: int | None = None,
        dtype: DTypeLike | None = None,
        remat: bool = False,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_causal(causal, standardize)
        if standardize_features and not standardize:
            raise ValueError("standardize_features=True needs standardize=True. Pass both.")
        check_counts(in_dim=in_dim, width=width)
        places = in_dim if space is None else space
        check_counts(least=0, space=places)
        if places > in_dim:
            raise ValueError(
                f"space={space} counts the leading coordinates in which distance is measured, "
                f"and the points have only in_dim={in_dim}."
            )

        kind = Geometric if inducing is None else functools.partial(Inducing, inducing=inducing)

        def block(hidden: int) -> Block:
            mixer = kind(
                places + width,
                heads,
                space=places,
                causal=causal,
                skip=False,
                kernel=kernel,
                rngs=rngs,
            )
            mlp = GatedMLP(places, width, hidden, rngs=rngs)
            return Block(mixer, mlp, SoftNorm(), residual=SpatialResidual(places))

        super().__init__(
            block,
            in_dim=in_dim,
            out_dim=out_dim,
            width=width,
            depth=depth,
            hidden=4 * width // 3 if hidden is None else hidden,
            octaves=octaves,
            residual=residual,
            standardize=standardize,
            covariates=covariates,
            dtype=dtype,
            remat=remat,
            space=places,
            standardized=None if standardize_features or not standardize else places,
            # In the units of a narrow measure a query is huge, and only a residual scales it back.
            final_norm=standardize and not residual,
            rngs=rngs,
        )
        self.heads = heads
        self.space = places
        self.standardize_features = standardize_features
        self.causal = causal
        self.inducing = inducing

    def _frame(self, mu: Measure) -> Frame | None:
        """Return the mean and spread of the places alone, unless the features are covered too."""
        if self.standardize_features or self.space == self.in_dim:
            return super()._frame(mu)
        if not (self.standardize and self.space):
            return None
        places = mu.with_points(mu.points[:, : self.space])
        return frame(places).extended(self.in_dim)

    def _embed(self, c: Covariates, x: Points) -> Points:
        """Return each point's place, followed by its token."""
        places = x[:, : self.space]
        if self.standardize:
            places = places.clip(-_FARTHEST, _FARTHEST)
        return jnp.hstack([places, super()._embed(c, x)])

    def _tokens_in(self, points: Points) -> Points:
        _, tokens = jnp.split(points, [self.space], axis=1)
        return tokens
