"""A mixture of Gaussians, which may be folded into a box.

A Gaussian is a product of conditionals, one for each column given those before it. Folding a
conditional at a column's bounds, and normalising it again, keeps the product's integral at 1.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import erf
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._jax import highest_precision
from mtt._util import BLOCK, in_blocks
from mtt.estimation._matrices import log_determinant, times
from mtt.estimation._whitening import Whitening

Box = Float[Array, "2 d"]  # the lower and the upper bounds, which may be infinite

_NO_BOUND = 1e18  # standard deviations. Unlike ∞, it keeps gradients finite.


class Mixture(NamedTuple):
    """Gaussians in whitened coordinates z. In each one, root (z − mean) is standard normal."""

    frame: Whitening
    log_weights: Float[Array, " k"]
    means: Float[Array, "k d"]
    roots: Float[Array, "k d d"]  # lower triangular

    @highest_precision
    def log_prob(self, x: Float[Array, "m d"], box: Box | None) -> Float[Array, " m"]:
        """Return the log-density at rows inside the box, in memory that does not grow with m."""
        k, d = self.means.shape
        roots = self.roots.transpose(2, 1, 0).reshape(d, d * k)
        shifts = times(self.roots, self.means).T
        levels = self.log_weights + log_determinant(self.roots) + log_determinant(self.frame.matrix)
        levels -= d / 2 * math.log(2 * math.pi)
        slopes = (jnp.diagonal(self.roots, axis1=1, axis2=2) * jnp.diag(self.frame.matrix)).T

        def at(point: Float[Array, " d"]) -> Float[Array, ""]:
            residuals = (self.frame(point) @ roots).reshape(d, k) - shifts
            if box is None:
                return jax.nn.logsumexp(levels - jnp.square(residuals).sum(0) / 2)
            low, high = box
            below = _in_deviations((point - low)[:, None], slopes)
            above = _in_deviations((high - point)[:, None], slopes)
            return jax.nn.logsumexp(levels + _folded(residuals, below, above).sum(0))

        return in_blocks(at, 4 * BLOCK // (k * d), x)

    def marginal(self, columns: int) -> "Mixture":
        """Return the mixture of the first columns, which the triangular matrices keep apart."""
        centre, W = self.frame
        frame = Whitening(centre[:columns], W[:columns, :columns])
        roots = self.roots[:, :columns, :columns]
        return Mixture(frame, self.log_weights, self.means[:, :columns], roots)

    @highest_precision
    def sample(self, key: PRNGKeyArray, n: int, box: Box | None) -> Float[Array, "n d"]:
        """Choose a Gaussian for each draw, and then draw its columns one after another."""
        d = self.means.shape[1]
        centre, W = self.frame
        choice_key, noise_key = jax.random.split(key)
        parts = jax.random.choice(choice_key, len(self.means), (n,), p=jnp.exp(self.log_weights))
        rows, shifts = self.roots @ W, times(self.roots, self.means)
        low, high = jnp.array([[-jnp.inf] * d, [jnp.inf] * d], W.dtype) if box is None else box

        def draw_column(j: Array, x: Float[Array, "n d"]) -> Float[Array, "n d"]:
            """Fill in column j. Those from j on still hold the centre."""
            slope = rows[parts, j, j]
            mean = centre[j] + (shifts[parts, j] - (rows[parts, j] * (x - centre)).sum(1)) / slope
            width = high[j] - low[j]
            mean = jnp.clip(mean, low[j] - width, high[j] + width)
            lowest = -_in_deviations(mean - low[j] + width, slope)
            highest = _in_deviations(high[j] + width - mean, slope)
            noise = jax.random.truncated_normal(
                jax.random.fold_in(noise_key, j), lowest, highest, dtype=x.dtype
            )
            value = mean + noise / slope
            folded = value + 2 * jax.nn.relu(low[j] - value) - 2 * jax.nn.relu(value - high[j])
            return x.at[:, j].set(folded)

        x = jax.lax.fori_loop(0, d, draw_column, jnp.broadcast_to(centre, (n, d)))
        # A draw stays inside the bounds even when it is shifted and rounded once more.
        margin = 4 * jnp.finfo(x.dtype).eps
        return jnp.clip(x, low * (1 + margin * jnp.sign(low)), high * (1 - margin * jnp.sign(high)))


log_prob = jax.jit(Mixture.log_prob)
sample = jax.jit(Mixture.sample, static_argnums=2)


@jax.jit
def score(mixture: Mixture, x: Float[Array, "m d"], box: Box | None) -> Float[Array, "m d"]:
    """Return the gradient of the log-density at each row."""
    return jax.grad(lambda x: mixture.log_prob(x, box).sum())(x)


def _in_deviations(gap: Array, slope: Array) -> Array:
    """Measure a distance to a bound in standard deviations, of which `slope` fit into a unit."""
    is_finite = jnp.isfinite(gap)
    deviations = jnp.where(is_finite, gap, 0) * slope
    # A gap that is negative by rounding counts as 0, and keeps its gradient.
    deviations -= jax.lax.stop_gradient(deviations.clip(max=0))
    return jnp.where(is_finite, deviations, _NO_BOUND).clip(max=_NO_BOUND)


def _folded(residual: Array, below: Array, above: Array) -> Array:
    """Return log(√(2π) × the folded standard normal density) at a point between two bounds.

    The normal law is cut to three widths of the box, and its two outer parts are mirrored inwards.
    """
    width = below + above
    residual = jnp.clip(residual, -above - width, below + width)  # the mean is within the cut
    images = jnp.stack([residual, residual - 2 * below, residual + 2 * above])
    ends = jnp.stack([below + width - residual, above + width + residual])
    mass = erf(ends / math.sqrt(2)).mean(0)
    return jax.nn.logsumexp(-jnp.square(images) / 2, axis=0) - jnp.log(mass)
