"""Attention in which no point sees itself, as in leave-one-out cross-validation."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mtt.kernels import Kernel, attend

_NOTHING = -1e30  # the logarithm of no mass, which unlike −∞ keeps gradients finite


def attend_to_others(
    q: Float[Array, "m H k"],
    k: Float[Array, "n H k"],
    v: Float[Array, "n H d_head"],
    weights: Float[Array, " n"],
    query_ids: Int[Array, " m"],
    key_ids: Int[Array, " n"],
    kernel: Kernel | None,
) -> tuple[Float[Array, "m H d_head"], Float[Array, "m H"]]:
    """Return the average of v under exp⟨q, kⱼ⟩ wⱼ and the logarithm of that mass, for each query.

    A query does not see the key with its own id. Subtracting that term would cancel badly, as it
    can be nearly all of the sum. So one causal pass takes the lower ids and another the higher
    ones. `key_ids` must be ascending.
    """
    q = q * math.sqrt(q.shape[-1])  # which `attend` divides by
    lower = jnp.pad(weights.cumsum(), (1, 0))[jnp.searchsorted(key_ids, query_ids)]
    higher = jnp.pad(weights[::-1].cumsum()[::-1], (0, 1))
    higher = higher[jnp.searchsorted(key_ids, query_ids, "right")]
    seen = jnp.stack([lower, higher])[..., None]

    query_times = jnp.stack([query_ids, -query_ids]) - 1
    key_times = jnp.stack([key_ids, -key_ids])
    averages, log_masses = attend(
        q, k, v, weights, query_times, key_times, kernel, return_log_mass=True
    )
    log_masses = jnp.where(seen > 0, log_masses + jnp.log(jnp.where(seen > 0, seen, 1)), _NOTHING)
    shares = jax.nn.softmax(log_masses, axis=0)
    return (shares[..., None] * averages).sum(0), jnp.logaddexp(*log_masses)
