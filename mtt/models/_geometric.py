"""The transformer whose heads see distance, offset and mass."""

import functools
from typing import ClassVar, final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PRNGKeyArray

from mtt._util import check_counts, initial
from mtt.kernels import Kernel
from mtt.maps import (
    Conditioned,
    Function,
    InContextMap,
    Points,
    Times,
    affine,
    affines,
    as_context,
    query_function,
)
from mtt.measure import Frame, Measure, frame, known_sanitised
from mtt.mixers import Geometric, Inducing, soft_norm
from mtt.models._block import MixingBlock
from mtt.models._defaults import FitDefaults
from mtt.models._network import Covariates, Network, check_causal

# In units of a measure's spread. Hardly any mass lies beyond, where rounding would swamp distances.
_FARTHEST = 256.0


@final
class GeometricBlock(MixingBlock):
    """On points (x, h): h ← h + mixer(x, norm(h)), then h ← h + gated MLP(norm(h))."""

    def __init__(
        self, mixer: Geometric | Inducing, space: int, width: int, hidden: int, rngs: nnx.Rngs
    ) -> None:
        self.space = space
        self.mixer = mixer
        self.up = initial.linear(width, hidden, rngs)
        self.gate = initial.linear(width, hidden, rngs)
        self.down = initial.linear(hidden, width, rngs, matrix=initial.gentle)

    def _condition(
        self, mixer: InContextMap | None, mu: Measure, key: PRNGKeyArray | None
    ) -> Conditioned:
        assert mixer is not None
        mu = as_context(mu)
        x, h = self._parts(mu.points)
        # The places stay, and behind the norm nothing moves a token far.
        normed = known_sanitised(mu.with_points(jnp.hstack([x, soft_norm(h)])))
        mix, mixed = mixer.condition(normed, key)
        nu = known_sanitised(mu.with_points(self._update(x, h, mixed.points)))
        return query_function(GeometricBlock._answer, mu.dim, self, mix), nu

    def _answer(self, mix: Function, points: Points, times: Times) -> Points:
        x, h = self._parts(points)
        return self._update(x, h, mix(jnp.hstack([x, soft_norm(h)]), times))

    def _parts(self, points: Points) -> list[Points]:
        return jnp.split(points, [self.space], axis=1)

    def _update(self, x: Points, h: Points, mixed: Points) -> Points:
        _, step = self._parts(mixed)
        h = h + step
        h = h + self._gated_mlp(soft_norm(h))
        return jnp.hstack([x, h])

    def _gated_mlp(self, h: Points) -> Points:
        up, gate = affines([self.up, self.gate], h)
        return affine(self.down, up * jax.nn.silu(gate))


@final
class GeometricTransformer(Network):
    """Λ(μ, x), with heads that see the distance, the offset and the mass of the atoms near x.

    Each block receives the input points unchanged beside its tokens, and attends with
    `mtt.mixers.Geometric`. Its MLP is gated, and its norm keeps the size of small tokens. `fit`
    trains it with SOAP, and on the root loss if a function computes the targets.

    Args:
        in_dim: The dimension of the atoms and the queries.
        out_dim: The dimension of the output.
        width: The dimension of the tokens.
        depth: The number of blocks.
        heads: The heads in each block. Their reach starts spread out, for points in about [−1, 1].
        space: How many leading coordinates distance is measured in. The default is all.
        hidden: The width of each block's MLP. The default, 4/3 × width, gives it as many
            parameters as that of `Transformer`.
        octaves: As for `Transformer`.
        residual: Whether to predict a displacement, and add x to it.
        standardize: As for `Transformer`, but only for the places, which are the first `space`
            coordinates. Distances are then in units of their spread, up to 256 from their mean.
        standardize_features: Whether `standardize` takes in the coordinates after the places too.
            All then share one spread, and the output ignores a shift of any of them.
        causal: Whether a query at time t sees only the atoms with time ≤ t.
        covariates: The length of a vector c that joins every token's input. With any, the map is
            `model.given(c)`.
        inducing: A number of learned atoms, such as 32, through which each block attends. Time is
            then linear in the atoms. See `mtt.mixers.Inducing`.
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
    inducing: int | None = None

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

        def block(hidden: int) -> GeometricBlock:
            mixer = kind(
                places + width,
                heads,
                space=places,
                causal=causal,
                skip=False,
                kernel=kernel,
                rngs=rngs,
            )
            return GeometricBlock(mixer, places, width, hidden, rngs)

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
            # In the units of a narrow measure a query is huge, and only a residual scales it back.
            final_norm=standardize and not residual,
            rngs=rngs,
        )
        self.heads = heads
        self.space = places
        self.standardize_features = standardize_features
        self.causal = causal
        if inducing is not None:  # without any, it equals a model that an older mtt pickled
            self.inducing = inducing

    def _units(self, mu: Measure) -> Frame | None:
        if self.standardize_features or self.space == self.in_dim:
            return super()._units(mu)
        if not (self.standardize and self.space):
            return None
        places = mu.with_points(mu.points[:, : self.space])
        return frame(places).extended(self.in_dim)

    def _tokens(self, c: Covariates, mu: Measure) -> tuple[Frame | None, Measure]:
        units, tokens = super()._tokens(c, mu)
        # Checking them again would make XLA compute the gradient in the places, which has no use.
        return units, known_sanitised(tokens)

    def _embed(self, c: Covariates, x: Points) -> Points:
        places = x[:, : self.space]
        if self.standardize:
            places = places.clip(-_FARTHEST, _FARTHEST)
        return jnp.hstack([places, super()._embed(c, x)])

    def _tokens_in(self, points: Points) -> Points:
        _, tokens = jnp.split(points, [self.space], axis=1)
        return tokens
