"""The pooling of Deep Sets."""

from typing import final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._util import check_counts, check_rngs, initial
from mtt.maps import (
    Conditioned,
    Mixer,
    Points,
    Step,
    Times,
    affine,
    applied,
    check_context,
    query_function,
)
from mtt.measure import Measure, jit


@final
class Pool(Mixer):
    """Γ(μ, x) = x + A ∫ φ dμ, where φ is a linear layer and a GELU. All queries move alike.

    Args:
        token_dim: The dimension of the points.
        hidden: The number of features in φ, by default 2 × token_dim.
        skip: Whether to add x.
        rngs: The source of the initial parameters.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> pool = mtt.mixers.Pool(2, skip=False, rngs=nnx.Rngs(0))
    >>> first, second = pool(mtt.Measure(np.eye(2)), [[0, 0], [5, 5]]).tolist()
    >>> first == second
    True
    """

    condition = jit(Mixer.condition)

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

    def summarize(self, mu: Measure, norm: Step = None) -> Float[Array, " d"]:
        """Return A ∫ φ dμ, with any norm fused into φ."""
        phi = jax.nn.gelu(affine(self.features, mu.points, norm))
        return self.output(mu.with_points(phi).mean())

    def answer(self, summary: Float[Array, " d"], x: Points, times: Times = None) -> Points:
        """Add the summary to each query."""
        if self.skip:
            return x + summary
        return jnp.broadcast_to(summary, x.shape)

    def condition_after(
        self, norm: Step, mu: Measure, key: PRNGKeyArray | None = None
    ) -> Conditioned:
        """Condition Γ ⋄ norm, with the norm fused into φ."""
        check_context(self, mu)
        f = query_function(Pool._answer_after, mu.dim, self, norm, self.summarize(mu, norm))
        return f, mu.with_points(f(mu.points))

    def _answer_after(self, norm: Step, summary: Array, x: Points, times: Times) -> Points:
        return self.answer(summary, applied(norm, x))
