"""One block of the density network, which is a learnt step of the EM algorithm."""

import math
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mtt._util import AnyArray, initial
from mtt.estimation import _invariants as invariants
from mtt.estimation._context import Context
from mtt.estimation._heads import Gaussians, Moments, Peers, Windows, moments_in, peers_of
from mtt.estimation._matrices import inverse_and_log_determinant, outer, trace
from mtt.kernels import Kernel
from mtt.maps import SoftNorm, affine, affines, gated

# The windows start as a step of EM, a test of the fit at the anchor, and a wide neighbourhood.
_TO_ANCHOR = np.array([-2, 2, 0], np.float32)
_LOG_BETA = np.array([0, 0.3, -1.2], np.float32)
_ALPHA = np.array([1.5, 1.5, -1.5], np.float32)
_WINDOWS, _PEERS = 3, 2
_KEY, _MESSAGE = 8, 16
_PARTS = _WINDOWS + _PEERS + 1  # the vectors that a block finds, and likewise the matrices


class Tokens(NamedTuple):
    """What each anchor carries from block to block."""

    scalars: Float[Array, "k width"]
    mean: Float[Array, "k d"]
    covariance: Float[Array, "k d d"]  # without the blur that hides rounding
    log_gain: Float[Array, " k"]


def least_variance(mean_square: AnyArray | float, dtype: DTypeLike) -> AnyArray | float:
    """Return the least variance that a Gaussian may have, given its mean of |y|².

    In float32, an expanded logit is rounded by about 1e-7 |y|² / variance.
    """
    at_origin, relative = (1e-15, 2e-12) if dtype == np.float64 else (1e-9, 2e-6)
    return at_origin + relative * mean_square


def resolvable(mean: Float[Array, "*k d"], covariance: Float[Array, "*k d d"]) -> Array:
    """Add the least variance that the floats can tell from none, for a Gaussian at this place."""
    floor = jnp.asarray(least_variance(jnp.square(mean).sum(-1) + trace(covariance), mean.dtype))
    return covariance + floor[..., None, None] * jnp.eye(mean.shape[-1], dtype=mean.dtype)


@final
class DensityBlock(nnx.Module):
    """Attention to the atoms and to the other Gaussians, and an MLP that decides how to move.

    The new mean adds vectors that the heads found, and the new covariance is a positive sum of
    matrices that they found. The MLP sees scalars and gives scalars, so rotations are respected.
    """

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = SoftNorm()
        self.windows = initial.linear(width, 3 * _WINDOWS, rngs, gain=0.05)
        self.sharpness = initial.linear(width, _PEERS, rngs, gain=0.05)
        self.query = initial.linear(width, _PEERS * _KEY, rngs, gain=0.1)
        self.key = initial.linear(width, _PEERS * _KEY, rngs, gain=0.5)
        self.message = initial.linear(width, _PEERS * _MESSAGE, rngs)

        found = _PEERS * _MESSAGE + _PARTS * (_PARTS + 2) + 6 * _WINDOWS + 3
        self.output = initial.linear(found, width, rngs, gain=0.5)
        self.overall = initial.linear(width, width, rngs, gain=0.2, bias=None)
        self.up = initial.linear(width, 3 * width // 2, rngs)
        self.gate = initial.linear(width, 3 * width // 2, rngs)
        self.down = initial.linear(3 * width // 2, width, rngs, gain=0.5)

        self.move = initial.linear(width, _PARTS, rngs, gain=0.02)
        self.blend = initial.linear(width, _PARTS + _WINDOWS + 2, rngs, gain=0.05)
        self.reweigh = initial.linear(width, _WINDOWS + 1, rngs, gain=0.02)

    def __call__(self, tokens: Tokens, context: Context, kernel: Kernel | None) -> Tokens:
        h, mean, _, log_gain = tokens
        k, d = mean.shape
        anchor = context.points[context.anchors]
        covariance = resolvable(mean, tokens.covariance + context.blurs)
        gaussians = Gaussians(mean, covariance, *inverse_and_log_determinant(covariance), log_gain)
        windows, moments, peers = self._attend(h, gaussians, context, kernel)

        vectors = jnp.concatenate(
            [moments.mean - windows.centre, peers.mean - mean[:, None], (anchor - mean)[:, None]], 1
        )
        ball = (d / trace(gaussians.precision))[:, None, None] * jnp.eye(d, dtype=mean.dtype)
        matrices = jnp.concatenate([moments.covariance, peers.covariance, ball[:, None]], axis=1)

        log_sizes, shapes = invariants.of_matrices(matrices, gaussians.precision)
        found = [
            peers.message.reshape(k, -1),
            invariants.of_vectors(vectors, gaussians.precision),
            jnp.arcsinh(log_sizes[:, :-1]),
            shapes,
            invariants.of_windows(windows, moments, log_sizes[:, :_WINDOWS], gaussians),
            jnp.arcsinh(gaussians.log_determinant / d / 2),
            jnp.arcsinh(gaussians.log_determinant / d - jnp.log(ball[:, 0, 0])),
            jnp.sqrt(jnp.abs((context.blurs * gaussians.precision).sum((1, 2))) + 0.01),
            jnp.arcsinh(log_gain),
        ]
        h += affine(self.output, jnp.column_stack(found))
        h += self.overall(context.masses @ self.norm(h))
        h += gated(self.up, self.gate, self.down, h, self.norm)

        move, blend, reweigh = self._gates([self.move, self.blend, self.reweigh], h)
        offsets = moments.mean - anchor[:, None]
        return Tokens(
            scalars=h,
            mean=mean + (_steps(move)[..., None] * vectors).sum(1),
            covariance=_blended(blend, tokens.covariance, matrices, offsets),
            log_gain=_reweighed(reweigh, log_gain, moments, context),
        )

    def _gates(self, layers: list[nnx.Linear], h: Float[Array, "k width"]) -> list[Array]:
        """Apply layers whose outputs steer the geometry. The factor makes them learn gently."""
        return [gates / 4 for gates in affines(layers, h, self.norm)]

    def _attend(
        self,
        h: Float[Array, "k width"],
        gaussians: Gaussians,
        context: Context,
        kernel: Kernel | None,
    ) -> tuple[Windows, Moments, Peers]:
        """Set each head from the scalars, and run it."""
        k, d = gaussians.mean.shape
        settings, sharpness, queries = self._gates([self.windows, self.sharpness, self.query], h)
        for_peers = queries, *affines([self.key, self.message], h, self.norm)
        to_anchor, log_beta, alpha = jnp.split(settings, 3, axis=1)
        to_anchor = jax.nn.sigmoid(_TO_ANCHOR + 2 * to_anchor)
        offset = context.points[context.anchors] - gaussians.mean
        softer = math.log(1 + d / 8)  # distances spread more in a high dimension
        windows = Windows(
            centre=gaussians.mean[:, None] + to_anchor[..., None] * offset[:, None],
            log_beta=_bounded(log_beta, 2.5) + _LOG_BETA - softer,
            alpha=1.2 * math.exp(-softer / 2) * jax.nn.sigmoid(_ALPHA + 2 * alpha),
        )
        moments = moments_in(windows, context, gaussians, kernel)
        sharpness = jnp.exp(_bounded(sharpness, 2.5) - softer)
        queries, keys, messages = (part.reshape(k, _PEERS, -1) for part in for_peers)
        peers = peers_of(gaussians, context, sharpness, queries, keys, messages, kernel)
        return windows, moments, peers


def _steps(gates: Float[Array, "k _"]) -> Float[Array, "k _"]:
    """Return how far to go along each vector. Bounded steps keep the blocks from diverging."""
    along_windows = _bounded(gates[:, :_WINDOWS], 2)
    shares = jax.nn.softmax(jnp.pad(2 * gates[:, _WINDOWS:] - 2.5, [(0, 0), (0, 1)]))
    return jnp.hstack([along_windows, shares[:, :-1]])


def _blended(
    gates: Float[Array, "k _"],
    old: Float[Array, "k d d"],
    matrices: Float[Array, "k M d d"],
    offsets: Float[Array, "k H d"],
) -> Float[Array, "k d d"]:
    """Return a multiple of an average of the old covariance, the matrices and v vᵀ of offsets."""
    start = np.array([1.5] + [0] * _PARTS + [-1.5] * _WINDOWS, np.float32)
    weights = jax.nn.softmax(start + 2 * gates[:, 1:]) * jnp.exp(_bounded(gates[:, :1], 2))
    candidates = jnp.concatenate([old[:, None], matrices, outer(offsets)], axis=1)
    return (weights[..., None, None] * candidates).sum(1)


def _reweighed(
    gates: Float[Array, "k _"], log_gain: Float[Array, " k"], moments: Moments, context: Context
) -> Float[Array, " k"]:
    """Move weight to the Gaussians whose windows hold more than expected. It still sums to 1."""
    change = gates[:, 0] + (gates[:, 1:] * jnp.tanh(moments.log_excess)).sum(1)
    log_gain += _bounded(change, 3)
    return log_gain - jnp.log(context.masses @ jnp.exp(log_gain))


def _bounded(x: Array, bound: float) -> Array:
    return bound * jnp.tanh(x / bound)
