"""Attention that weighs each atom on its own, with no softmax."""

import math
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Real

from mtt._jax import on_automatic_axes
from mtt._util import BLOCK, in_blocks
from mtt.kernels import warn_if_attention_is_slow
from mtt.maps import Context, MultiHead, Points, Times
from mtt.measure import Measure, comparable, positive


@final
class Sigmoid(MultiHead):
    """Attention that gates each atom with the logistic function σ, in place of a softmax.

        Γ(μ, x) = x + Σₕ Wʰ ∫ σ(⟨Qʰx, Kʰy⟩/√k) Vʰy dμ(y)

    The gates are not normalised, so the output shrinks when few atoms match the query. If the layer
    is causal, μ is the visible atoms, renormalised.

    The arguments and the parameters are those of `mtt.Attention`, but `kernel` changes nothing.
    The layer runs in plain JAX, on a block of queries at a time.

    >>> import numpy as np
    >>> import mtt
    >>> zero, one = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
    >>> half_the_mean = mtt.mixers.Sigmoid.from_weights(zero, zero, one, one, skip=False)
    >>> half_the_mean(mtt.Measure([[2], [6]]), [0]).tolist()
    [2.0]
    """

    def answer(self, summary: Context, x: Points, times: Times = None) -> Points:
        """Return Γ(μ, x), given the summary of μ."""
        (q,) = self.project("Q", x)
        size = self.key_dim + self.value_dim
        warn_if_attention_is_slow(x.shape[0], summary.keys.shape[0], self.heads, size)
        heads = on_automatic_axes(_integrals, q, summary, times if self.causal else None, kept=1)
        return self.join_heads(x, heads)

    def attention_weights(
        self, mu: Measure, x: Points, times: Times = None
    ) -> Float[Array, "m H n"]:
        """Return each visible atom's gate, times its weight among the visible atoms."""
        keys, _, weights, key_times = self.summarize(mu)
        (q,) = self.project("Q", x)
        visible = jnp.ones((x.shape[0], 1), bool)
        if self.causal and times is not None and key_times is not None:
            times, key_times = comparable(times, key_times)
            visible = key_times <= times[:, None]
        return jax.vmap(_gated_weights, (0, None, None, 0))(q, keys, weights, visible)


def _gated_weights(
    q: Float[Array, "H k"],
    keys: Float[Array, "n H k"],
    weights: Float[Array, " n"],
    visible: Bool[Array, " #n"] | bool,
) -> Float[Array, "H n"]:
    """Return σ(⟨q, k⟩/√k) dμ for one query, where μ is the visible atoms."""
    logits = jnp.einsum("hk,nhk->hn", q / math.sqrt(q.shape[-1]), keys)
    seen = jnp.where(visible, weights, 0)
    return jnp.where(visible, jax.nn.sigmoid(logits), 0) * (seen / positive(seen.sum()))


@jax.jit
def _integrals(q: Float[Array, "m H k"], context: Context, times: Times) -> Float[Array, "m H _"]:
    """Return ∫ σ(⟨q, k⟩/√k) v dμ, for each query and head."""
    keys, values, weights, key_times = context
    dtype = jnp.result_type(q, keys, values)
    precise = jnp.promote_types(dtype, jnp.float32)
    # A value that is not finite moves into its key, so that it spoils just the queries that see it.
    finite = jnp.isfinite(values).all(-1, keepdims=True)
    keys = jnp.where(finite, keys, jnp.nan).astype(precise)
    values = jnp.where(finite, values, 0).astype(precise)
    weights = weights.astype(precise)

    def integral(q: Float[Array, "H k"], time: Real[Array, ""] | None = None) -> Array:
        visible = True if time is None or key_times is None else key_times <= time
        return jnp.einsum(
            "hn,nhd->hd", _gated_weights(q.astype(precise), keys, weights, visible), values
        )

    rows = BLOCK // math.prod(keys.shape[:2])
    if times is None or key_times is None:
        return in_blocks(integral, rows, q).astype(dtype)
    times, key_times = comparable(times, key_times)
    return in_blocks(integral, rows, q, times).astype(dtype)
