"""A head that says how sure it is."""

import math
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._util import first_rows, is_eager, padded_rows
from mtt.measure import Measure
from mtt.models._heads import Head

_LEAST_DEVIATION = 1e-6  # about float32's resolution at 1; it keeps the likelihood finite


class Normal(NamedTuple):
    """A prediction with error bars: independent normal laws, one for each coordinate.

    `fit` and `evaluate` take one from any model or function of (mu, x).

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> print(f"{mtt.Normal(jnp.zeros(1), jnp.ones(1)).log_density(jnp.zeros(1)):.4f}")
    -0.9189
    """

    mean: Float[Array, "*m d_out"]
    deviation: Float[Array, "*m d_out"]

    def log_density(self, y: Float[Array, "*m d_out"]) -> Float[Array, "*m"]:
        """log p(y) at each query, in nats."""
        z = (y - self.mean) / self.deviation
        return -(z**2 / 2 + jnp.log(self.deviation) + math.log(2 * math.pi) / 2).sum(-1)


@final
class ErrorBars(Head):
    """(μ, x) ↦ a mean and a deviation for each query. `fit` trains it by likelihood.

    Args:
        body: Λ, an in-context map with two outputs for each coordinate of the target. The first
            half are the means, and the softplus of the others gives the deviations.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> body = mtt.GeometricTransformer(2, 2 * 3, width=8, depth=1, rngs=nnx.Rngs(0))
    >>> mean, deviation = mtt.ErrorBars(body)(mtt.Measure(np.eye(2)), np.zeros((5, 2)))
    >>> mean.shape, deviation.shape
    ((5, 3), (5, 3))
    """

    def __call__(
        self,
        mu: Measure,
        x: ArrayLike,
        *,
        times: ArrayLike | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Normal:
        """The prediction at queries of shape (m, d) or (d,). A key turns dropout on."""
        return _normal(self.body(mu, x, times=times, key=key))

    def at_atoms(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> Normal:
        """The prediction at the atoms of μ, for the cost of one pushforward."""
        return _normal(self.body.push(mu, key=key).points)


def _normal(outputs: Float[Array, "*m both"]) -> Normal:
    if outputs.shape[-1] % 2:
        raise ValueError(
            f"ErrorBars needs a mean and a deviation for each coordinate of the target, but its "
            f"body has out_dim={outputs.shape[-1]}. Build the body with twice the target's length."
        )
    if outputs.ndim == 2 and len(outputs) and is_eager(outputs):
        return Normal(*(first_rows(x, len(outputs)) for x in _halves(padded_rows(outputs))))
    return _halves(outputs)


def _halves(outputs: Float[Array, "*m both"]) -> Normal:
    mean, spread = jnp.split(outputs, 2, axis=-1)
    return Normal(mean, jax.nn.softplus(spread) + _LEAST_DEVIATION)
