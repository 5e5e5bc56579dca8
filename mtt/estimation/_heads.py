"""What a Gaussian can learn by attention: the moments of the atoms near it, and its peers."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mtt.estimation._attention import attend_to_others
from mtt.estimation._context import Context
from mtt.estimation._matrices import exponent, monomials, outer, packed, unpacked
from mtt.estimation._tails import guard_log_density
from mtt.kernels import Kernel

PerHead = Float[Array, "k H"]


class Gaussians(NamedTuple):
    """One Gaussian for each anchor, as the heads see them."""

    mean: Float[Array, "k d"]
    covariance: Float[Array, "k d d"]
    precision: Float[Array, "k d d"]
    log_determinant: Float[Array, " k"]
    log_gain: Float[Array, " k"]  # its weight in the mixture, over the mass of its anchor

    def log_volume(self) -> Float[Array, " k"]:
        """Return the logarithm of the integral of exp(−(y − m)ᵀP(y − m) / 2)."""
        return (self.log_determinant + self.mean.shape[1] * math.log(2 * math.pi)) / 2

    def coefficients(self) -> Float[Array, "k 1 _"]:
        """Return the coefficients of `monomials` in log(gain × density)."""
        coefficients = exponent(self.mean[:, None], self.precision)
        return coefficients.at[:, 0, -1].add(self.log_gain - self.log_volume())


def held_out_log_density(
    context: Context, gaussians: Gaussians, kernel: Kernel | None
) -> Float[Array, " n"]:
    """Return the mixture's log-density at each atom, without the Gaussian that it anchors."""
    queries, keys = monomials(context.points)[:, None], gaussians.coefficients()
    atoms = jnp.arange(len(queries))
    _, log_density = attend_to_others(
        queries, keys, keys[..., :0], context.masses, atoms, context.anchors, kernel
    )
    return jnp.logaddexp(log_density[:, 0], guard_log_density(context.points, context.draws))


class Windows(NamedTuple):
    """H weightings of the atoms for each Gaussian: exp(−β (y − c)ᵀP(y − c) / 2) / p(y)^α.

    With c as the mean and α = β = 1, these are the responsibilities of the EM algorithm. With
    α = 0, they are a plain neighbourhood.
    """

    centre: Float[Array, "k H d"]
    log_beta: PerHead
    alpha: PerHead


class Moments(NamedTuple):
    """What each window holds of the sample."""

    mean: Float[Array, "k H d"]
    covariance: Float[Array, "k H d d"]
    log_count: PerHead  # of the draws that share its mass
    log_copies: PerHead  # the mean log-weight of its atoms, in draws
    log_density: PerHead  # the mean of log p
    log_excess: PerHead  # its mass, over what the mixture p expects there if α = 1


def moments_in(
    windows: Windows, context: Context, gaussians: Gaussians, kernel: Kernel | None
) -> Moments:
    """Attend from each window to all the atoms but its own anchor."""
    k, H, d = windows.centre.shape
    log_density = held_out_log_density(context, gaussians, kernel)
    log_copies = jnp.log(jnp.where(context.weights > 0, context.weights * context.draws, 1))
    keys = jnp.column_stack([monomials(context.points), log_density])
    values = jnp.column_stack([keys, log_copies])
    queries = jnp.exp(windows.log_beta)[..., None] * exponent(windows.centre, gaussians.precision)
    queries = jnp.concatenate([queries, -windows.alpha[..., None]], axis=-1)

    # All heads share their keys, so they run as further queries of one head.
    found, log_mass = attend_to_others(
        queries.reshape(k * H, 1, -1),
        keys[:, None],
        values[:, None],
        context.weights,
        context.anchors.repeat(H),
        jnp.arange(len(keys)),
        kernel,
    )
    found, log_mass = found.reshape(k, H, -1), log_mass.reshape(k, H)
    mean_key, mean_log_copies = found[..., :-1], found[..., -1]
    mean_monomials, mean_log_density = mean_key[..., :-1], mean_key[..., -1]
    squares, mean, _ = jnp.split(mean_monomials, np.cumsum([d * (d + 1) // 2, d]), axis=-1)
    entropy = log_mass - (queries * mean_key).sum(-1)  # relative to the sample, so ≤ 0
    log_volume = gaussians.log_volume()[:, None] - d / 2 * windows.log_beta
    return Moments(
        mean=mean,
        covariance=unpacked(squares, d) - outer(mean),
        log_count=jnp.log(context.draws) + entropy.clip(-20, 0),
        log_copies=mean_log_copies,
        log_density=mean_log_density,
        log_excess=log_mass + (windows.alpha - 1) * mean_log_density - log_volume,
    )


class Peers(NamedTuple):
    """Two averages over the other Gaussians."""

    mean: Float[Array, "k 2 d"]
    covariance: Float[Array, "k 2 d d"]
    message: Float[Array, "k 2 _"]


def peers_of(
    gaussians: Gaussians,
    context: Context,
    sharpness: Float[Array, "k 2"],
    queries: Float[Array, "k 2 _"],
    keys: Float[Array, "k 2 _"],
    messages: Float[Array, "k 2 _"],
    kernel: Kernel | None,
) -> Peers:
    """Attend to the Gaussians that explain one's anchor, and to those whose mean one explains."""
    d = gaussians.mean.shape[1]
    coefficients = gaussians.coefficients()
    anchors = monomials(context.points[context.anchors])[:, None]
    means = monomials(gaussians.mean)[:, None]
    geometric_queries = sharpness[..., None] * jnp.concatenate([anchors, coefficients], axis=1)
    geometric_keys = jnp.concatenate([coefficients, means], axis=1)
    shapes = jnp.hstack([gaussians.mean, packed(gaussians.covariance)])[:, None].repeat(2, axis=1)

    ids = jnp.arange(len(shapes))
    found, _ = attend_to_others(
        jnp.concatenate([geometric_queries, queries], axis=-1),
        jnp.concatenate([geometric_keys, keys], axis=-1),
        jnp.concatenate([shapes, messages], axis=-1),
        context.masses,
        ids,
        ids,
        kernel,
    )
    mean, covariance, message = jnp.split(found, [d, shapes.shape[-1]], axis=-1)
    return Peers(mean, unpacked(covariance, d), message)
