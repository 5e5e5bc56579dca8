"""The pooling of Deep Sets."""

from typing import final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mtt._util import check_counts, check_rngs, initial
from mtt.maps import CompiledMixer, Points, Times, affine
from mtt.measure import Measure


@final
class Pool(CompiledMixer):
    """Mean pooling, as in Deep Sets: every query gets the same summary of the context.

        Γ(μ, x) = x + A ∫ φ dμ,   where φ is a linear layer followed by a GELU

    It takes time linear in the atoms. Use it as a baseline that shows what attention adds.

    Args:
        token_dim: The dimension of the points.
        hidden: The number of features in φ, by default 2 × token_dim.
        skip: Whether to add x.
        rngs: The source of the initial parameters.

    References:
        Zaheer et al., Deep Sets, 2017.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> pool = mtt.mixers.Pool(2, skip=False, rngs=nnx.Rngs(0))
    >>> first, second = pool(mtt.Measure(np.eye(2)), [[0, 0], [5, 5]]).tolist()
    >>> first == second
    True
    """

    def __init__(
        self, token_dim: int, *, hidden: int | None = None, skip: bool = True, rngs: nnx.Rngs
    ) -> None:
        check_rngs(rngs)
        check_counts(token_dim=token_dim)
        if hidden is None:
            hidden = 2 * token_dim
        check_counts(hidden=hidden)
        self.token_dim = token_dim
        self.hidden = hidden
        self.skip = skip
        self.features = initial.linear(token_dim, hidden, rngs)
        self.output = initial.linear(hidden, token_dim, rngs)

    def summarize(self, mu: Measure) -> Float[Array, " d"]:
        """Return A ∫ φ dμ."""
        phi = jax.nn.gelu(affine(self.features, mu.points))
        return self.output(mu.with_points(phi).mean())

    def answer(self, summary: Float[Array, " d"], x: Points, times: Times = None) -> Points:
        """Return the summary for each query, plus the query if the layer has a skip connection."""
        if self.skip:
            return x + summary
        return jnp.broadcast_to(summary, x.shape)

    def attention_weights(
        self, mu: Measure, x: Points, times: Times = None
    ) -> Float[Array, "m 1 n"]:
        """Return the atoms' own weights, as one head that is the same for every query."""
        return jnp.broadcast_to(mu.weights, (x.shape[0], 1, mu.size))
