"""The transformer whose heads see distance, offset and mass."""

import functools
from typing import ClassVar, Literal, final

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from mtt._util import check_counts, describe
from mtt.kernels import Kernel
from mtt.maps import FitDefaults, Points, SoftNorm
from mtt.measure import Frame, Geometry, Measure, Period, frame
from mtt.mixers import Geometric, Inducing, live_centre
from mtt.models._block import Block
from mtt.models._geometric_parts import GatedMLP, SpatialResidual
from mtt.models._network import Covariates, Network, Origin, check_causal

# In units of a measure's spread. Hardly any mass lies beyond, where rounding would swamp distances.
_FARTHEST = 256.0


@final
class GeometricTransformer(Network):
    """A transformer whose heads also see the distance, the offset and the mass of nearby atoms.

    This is the network to try first for a map Λ(μ, x) on point clouds. Each block receives the
    input points unchanged beside its tokens, and attends with `mtt.mixers.Geometric`, so that one
    head can hold a kernel density or a mean shift. Its MLP is gated, and its norm keeps the size
    of small tokens. If a function computes the targets, `fit` trains it on the root of the loss.

    With `space`, a point is a place followed by features, such as the values of a function or a
    particle's charge. Standardising, `residual` and `mtt.Flow` then act on the places, and carry
    the features along.

    Args:
        in_dim: The dimension of the atoms and the queries.
        out_dim: The dimension of the output.
        width: The dimension of the tokens.
        depth: The number of blocks.
        heads: The number of heads in each block. Their bandwidths start from wide to narrow.
        space: The number of leading coordinates that are a point's place, by default all. Distance
            is measured in them. With 0, the heads see no distance.
        query_features: Whether a query has features, as an atom does. If not, it is a place alone,
            so the model answers where no features are known. `push` then takes twice as long.
        symmetry: With "translation", the network sees only the offsets between places. Its output
            then ignores any shift of all the places, or follows it if it is residual.
        period: The period of the places, if they lie on a torus. See `mtt.Geometry`. A residual
            model returns places within [0, period).
        hidden: The width of each block's MLP. The default, 4/3 × width, gives it as many
            parameters as that of `Transformer`.
        octaves: As for `Transformer`.
        residual: Whether to predict a displacement, and add it to x's place. The output is the
            whole point if `out_dim` is `in_dim`, and the moved place alone if it is `space`.
        move_features: Whether `residual` and a flow change the features too, as for particles
            whose features are their velocities.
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
        query_features: bool = True,
        symmetry: Literal["translation"] | None = None,
        period: Period = None,
        hidden: int | None = None,
        octaves: int = 0,
        residual: bool = False,
        move_features: bool = False,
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

        period = Geometry(period=period).period
        self.in_dim = in_dim
        self.out_dim = out_dim
        self.space = places
        self.query_features = query_features
        self.symmetry = symmetry
        self.period = period
        self.octaves = octaves
        self.residual = residual
        self.move_features = move_features
        self.standardize = standardize
        self.inducing = inducing
        self._check_features()
        self._check_symmetry()

        kind = functools.partial(Geometric, circles=self._circles)
        if inducing is not None:
            kind = functools.partial(Inducing, inducing=inducing)
        carried = places + self._circles  # a circle takes two columns

        def block(hidden: int) -> Block:
            mixer = kind(
                carried + width,
                heads,
                space=carried,
                causal=causal,
                skip=False,
                kernel=kernel,
                rngs=rngs,
            )
            mlp = GatedMLP(carried, width, hidden, rngs=rngs)
            return Block(mixer, mlp, SoftNorm(), residual=SpatialResidual(carried))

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
            embedded=max(carried * (symmetry is None) + in_dim - places + (not query_features), 1),
            # In the units of a narrow measure a query is huge, and only a residual scales it back.
            final_norm=standardize and not residual,
            rngs=rngs,
        )
        self.heads = heads
        self.standardize_features = standardize_features
        self.causal = causal

    def takes_query_features(self) -> bool:
        """Return `query_features`."""
        return self.query_features

    def input_geometry(self) -> Geometry:
        """Return the geometry of `space` and `period`, or with `move_features` of whole points."""
        moved = self.in_dim if self.move_features or not self.space else self.space
        periods = (*self._periods, *[None] * (moved - self.space))
        return Geometry(None if moved == self.in_dim else moved, periods)

    @property
    def _periods(self) -> tuple[float | None, ...]:
        return Geometry(period=self.period).periods(self.space)

    @property
    def _circles(self) -> int:
        """The number of coordinates that repeat."""
        return sum(period is not None for period in self._periods)

    def _origin(self, mu: Measure) -> Origin:
        """Under translations, return a live place, so that the units ignore a shift too."""
        if self.symmetry is None:
            return None
        return live_centre(mu.with_points(mu.points[:, : self.space]), self.causal)

    def _measured_from(self, origin: Origin, x: Points) -> Points:
        if origin is None and self.period is None:
            return x
        geometry = Geometry(self.space, self.period)
        places, features = geometry.split(x)
        origin = jnp.zeros_like(places) if origin is None else origin
        return jnp.hstack([geometry.displacement(origin, places), features])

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
        places = self._places(x)
        if self.standardize:
            places = places.clip(-_FARTHEST, _FARTHEST)
        return jnp.hstack([places, super()._embed(c, x)])

    def _places(self, x: Points) -> Points:
        """Return the places that the heads see, with each periodic coordinate as a circle."""
        if self.period is None:
            return x[:, : self.space]
        unit = jax.lax.stop_gradient(self.units.points.scale[0]).astype(x.dtype)
        return Geometry(period=self.period).embedded(unit * x[:, : self.space]) / unit

    def _columns_to_embed(self, x: Points) -> Points:
        """Return the place unless a symmetry hides it, the features, and whether they are known."""
        is_atom = x.shape[1] == self.in_dim
        unknown = jnp.zeros_like(x, shape=(x.shape[0], self.in_dim - self.space))
        columns = [x[:, self.space :] if is_atom else unknown]
        if self.symmetry is None:
            places = self._places(x)
            radii = jnp.hypot(*jnp.split(places[:, : 2 * self._circles], 2, axis=1))
            # A large circle then passes through the origin, near which the data lie.
            columns.insert(0, places.at[:, : self._circles].add(-radii))
        if not self.query_features or not any(part.shape[1] for part in columns):
            columns.append(jnp.full_like(x[:, :1], is_atom))
        return jnp.hstack(columns)

    def _tokens_in(self, points: Points) -> Points:
        _, tokens = jnp.split(points, [self.space + self._circles], axis=1)
        return tokens

    def _check_features(self) -> None:
        """Refuse settings for features that contradict each other."""
        if self.query_features:
            return
        if not 0 < self.space < self.in_dim:
            raise ValueError(
                "query_features=False makes a query a place alone. Pass space=, with the number "
                f"of leading coordinates that are the place, below in_dim={self.in_dim}."
            )
        if self.move_features or (self.residual and self.out_dim != self.space):
            raise ValueError(
                "With query_features=False, a query has no features to move or to carry along. "
                f"Leave out move_features, and with residual=True pass out_dim={self.space}."
            )

    def _check_symmetry(self) -> None:
        """Refuse an unknown symmetry, and any setting that would break the symmetry or period."""
        if self.symmetry not in (None, "translation"):
            raise ValueError(
                f'symmetry must be "translation" or None, got {describe(self.symmetry)}. For '
                "rotations and reflections too, use mtt.EquivariantTransformer."
            )
        if not self.space and (self.symmetry or self.period):
            raise ValueError("symmetry and period act on the places, and space=0 leaves none.")
        if self.period and self.standardize:
            raise ValueError(
                "standardize=True would break the period, as places on a torus have no mean and "
                "cannot be rescaled. Choose one."
            )
        if self.symmetry and self.inducing is not None:
            raise ValueError(
                "inducing= would break the symmetry, as the inducing atoms have fixed places. "
                "Leave it out, or ignore shifts with standardize=True in place of symmetry."
            )
        if self.symmetry and self.octaves and self.space == self.in_dim:
            raise ValueError(
                "octaves= would break the symmetry, as Fourier features of a place change when it "
                "is shifted, and these points have no other coordinates. Leave it out."
            )
