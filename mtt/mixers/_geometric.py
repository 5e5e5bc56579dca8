"""Attention whose heads see distance, offset and mass."""

import math
from typing import final

import jax.numpy as jnp
from flax import nnx

from mtt.kernels import Kernel
from mtt.measure import Measure
from mtt.mixers._centre import live_centre
from mtt.mixers._spatial import Context, PerHead, Places, SpatialMixer, sharpness

# The first and the last head's log γ in the plane: they reach across [−1, 1]², and a tenth of it.
_LOG_GAMMAS = -1.0, 3.5


@final
class Geometric(SpatialMixer):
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
        causal: bool = False,
        skip: bool = True,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = token_dim, heads, key_dim, value_dim
        super().__init__(*sizes, space=space, causal=causal, skip=skip, kernel=kernel, rngs=rngs)
        place_dim = token_dim if space is None else space
        crowding = math.log(max(place_dim / 2, 1))  # squared distances grow with the dimension
        self.log_gamma = nnx.Param(jnp.linspace(*_LOG_GAMMAS, heads, dtype=jnp.float32) - crowding)

    def _context(self, mu: Measure, places: Places, k: PerHead, v: PerHead) -> Context:
        centre = live_centre(mu.with_points(places), self.causal)
        return self._atoms(mu, centre, places, k, v, sharpness(self.log_gamma))
