"""A guard for the tails, which gives every far point a density that falls like a power."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# The guard mixes the Gaussians N(0, s² I) with weights in proportion to s⁻³. So its tails are those
# of Student's law with three degrees of freedom, and it has a variance.
SCALES = 2.0 ** np.arange(32)
_LOG_SHARES = np.log(SCALES**-3 / np.sum(SCALES**-3))


def guard_mass(draws: Float[Array, ""]) -> Float[Array, ""]:
    """Return the mass that is set aside for what the sample has not shown: half of one draw."""
    return 0.5 / draws


def guard_log_weights(draws: Float[Array, ""]) -> Float[Array, " scales"]:
    """Return the log-weight of the Gaussian of each scale."""
    return jnp.log(guard_mass(draws)) + _LOG_SHARES.astype(draws.dtype)


def guard_log_density(z: Float[Array, "n d"], draws: Float[Array, ""]) -> Float[Array, " n"]:
    """Return the logarithm of the guard's part of the density, at whitened points."""
    scales = SCALES.astype(z.dtype)
    exponents = -jnp.square(z).sum(-1, keepdims=True) / (2 * scales**2)
    log_volumes = z.shape[1] * np.log(math.sqrt(2 * math.pi) * scales)
    return jax.nn.logsumexp(guard_log_weights(draws) + exponents - log_volumes, axis=-1)
