"""Attention whose logits are squared distances."""

import math
from typing import final

import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._jax import highest_precision
from mtt.maps import Context, MultiHead, Points, Times
from mtt.measure import Measure
from mtt.mixers._centre import live_centre, precise, zero_if_early

Summary = tuple[Float[Array, "1 d"], Context]


@final
class L2(MultiHead):
    """Attention that scores a key by its squared distance from the query, not by a dot product.

        Γ(μ, x) = x + Σₕ Wʰ ∫ Vʰy dμₓʰ(y),   where dμₓʰ(y) ∝ exp(−|Qʰx − Kʰy|²/√k) dμ(y)

    With Q = K a multiple of the identity, a head is a step of mean shift. The arguments and the
    parameters are those of `mtt.Attention`.

    References:
        Kim, Papamakarios and Mnih, The Lipschitz Constant of Self-Attention, 2021.

    >>> import numpy as np
    >>> import mtt
    >>> one = np.ones((1, 1, 1))
    >>> mean_shift = mtt.mixers.L2.from_weights(one, one, one, one, skip=False)
    >>> print(np.array(mean_shift(mtt.Measure([[0], [10]]), [[1], [5]])).round(3))
    [[0.]
     [5.]]
    """

    @highest_precision
    def summarize(self, mu: Measure) -> Summary:
        """Return a centre c, the keys (k, |k|²) with k = Kʰ(y − c), and the values Vʰy."""
        centre = precise(live_centre(mu, self.causal), self.K[...])
        (k,) = self.project("K", mu.points - centre)
        (values,) = self.project("V", mu.points)
        keys = jnp.concatenate([k, jnp.square(k).sum(-1, keepdims=True)], axis=-1)
        return centre, Context(keys, values, mu.weights, mu.times)

    @highest_precision
    def answer(self, summary: Summary, x: Points, times: Times = None) -> Points:
        """Return Γ(μ, x). The logit 2⟨q, k⟩ − |k|² is −|q − k|², up to a constant for each x."""
        centre, context = summary
        (q,) = self.project("Q", x - centre)
        q += (self.Q[...] - self.K[...]) @ centre[0]  # so that q − k = Qx − Ky
        if self.causal:
            q = zero_if_early(q, times, context.weights, context.times)
        queries = jnp.concatenate([2 * q, -jnp.ones_like(q[..., :1])], axis=-1)
        queries *= math.sqrt((self.key_dim + 1) / self.key_dim)  # `attend` divides by √(k + 1)
        heads = self.attend(queries, context, times)
        return self.join_heads(x, heads.astype(context.values.dtype))
