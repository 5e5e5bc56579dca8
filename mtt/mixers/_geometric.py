"""Attention whose heads see distance, offset and mass."""

import math
from typing import NamedTuple, final

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mtt._util import check_counts
from mtt.kernels import Kernel, geometric_heads
from mtt.maps import Times
from mtt.measure import Measure, positive
from mtt.mixers._centre import live_centre, zero_if_early
from mtt.mixers._spatial import PerHead, Places, SpatialMixer

# The first and the last head's log γ in the plane: they reach across [−1, 1]², and a tenth of it.
_LOG_GAMMAS = -1.0, 3.5


class Atoms(NamedTuple):
    """A measure as geometric heads see it. The places are relative to `centre`."""

    centre: Float[Array, "1 space"]
    places: Float[Array, "n space"]
    keys: Float[Array, "n H k"]
    values: Float[Array, "n H d_head"]
    weights: Float[Array, " n"]
    times: Times


@final
class Geometric(SpatialMixer[Atoms]):
    """Attention that also weighs atoms by their distance, and tells how much mass it found.

    Softmax attention sees where the nearby mass lies, but not how much there is. Use this layer
    where that matters. It is the attention of `mtt.GeometricTransformer`. With x and y the places
    of a query and an atom, and a learned γₕ > 0, head h has

        s = ⟨q, k⟩/√k − γₕ|x − y|²        Z = ∫ exp(s) dμ        share = Z / (Z + 1)

    It returns the share, and the share times the averages of the values and of √γₕ (y − x) under
    exp(s) dμ. So one head holds a kernel density and a mean shift. A linear layer joins the heads.

    Args:
        token_dim: The dimension of the points.
        heads: The number of heads.
        key_dim: The size k of a head's queries and keys. The default is half that of the values,
            rounded up, because distance does part of their work.
        value_dim: The size of a head's values. The default is the token's width divided by heads.
        space: How many leading coordinates are set apart as a point's place. They are never moved,
            and q, k and the values come from the others. By default the whole point serves as both.
        circles: For a torus, how many circles the places begin with, as `Geometry.embedded` lays
            them out. Offsets are then given along and across each circle at the query's place, so
            that the layer ignores a turn of all the places around it.
        causal: Whether a query at time t sees only the atoms with time ≤ t.
        skip: Whether to add the point itself.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> gamma = mtt.mixers.Geometric(10, heads=2, space=2, rngs=nnx.Rngs(0))
    >>> gamma(mtt.Measure(np.eye(10)), np.arange(10))[:2].tolist()
    [0.0, 1.0]
    """

    def __init__(
        self,
        token_dim: int,
        heads: int = 1,
        key_dim: int | None = None,
        value_dim: int | None = None,
        *,
        space: int | None = None,
        circles: int = 0,
        causal: bool = False,
        skip: bool = True,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = token_dim, heads, key_dim, value_dim
        super().__init__(*sizes, space=space, causal=causal, skip=skip, kernel=kernel, rngs=rngs)
        place_dim = token_dim if space is None else space
        check_counts(least=0, circles=circles)
        if 2 * circles > place_dim:
            raise ValueError(
                f"circles={circles} takes two coordinates for each, and a place has {place_dim}."
            )
        self.circles = circles
        # Squared distances grow with the dimension.
        crowding = math.log(max((place_dim - circles) / 2, 1))
        self.log_gamma = nnx.Param(jnp.linspace(*_LOG_GAMMAS, heads, dtype=jnp.float32) - crowding)

    def _context(self, mu: Measure, places: Places, k: PerHead, v: PerHead) -> Atoms:
        centre = live_centre(mu.with_points(places), self.causal)
        return Atoms(centre, places - centre, k, v, mu.weights, mu.times if self.causal else None)

    def _heads(self, context: Atoms, q: PerHead, places: Places, times: Times) -> PerHead:
        centre, y, k, v, weights, atom_times = context
        x = zero_if_early(places - centre, times, weights, atom_times)
        both_times = None if times is None or atom_times is None else (times, atom_times)
        kernel, log_gamma = self._precise_kernel, self.log_gamma[...]
        heads = geometric_heads(q, k, v, weights, both_times, kernel, x=x, y=y, log_gamma=log_gamma)
        return self._in_frame_of(places, heads) if self.circles else heads

    def _in_frame_of(self, places: Places, heads: PerHead) -> PerHead:
        """Turn the heads' offsets, in the plane of each circle, by minus the query's angle."""
        cos, sin = jnp.split(places[:, None, : 2 * self.circles], 2, axis=-1)
        radius = jnp.hypot(cos, sin)
        cos, sin = cos / positive(radius), sin / positive(radius)
        cuts = [self.value_dim + i * self.circles for i in range(3)]
        values, first, second, rest = jnp.split(heads, cuts, axis=-1)
        across, along = cos * first + sin * second, cos * second - sin * first
        return jnp.concatenate([values, across, along, rest], axis=-1)
