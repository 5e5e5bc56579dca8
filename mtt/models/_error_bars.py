"""Predictions with error bars: the head `ErrorBars`, and the `Normal` laws that it returns."""

import math
import statistics
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped

from mtt._util import is_traced, numpy_for
from mtt.maps import InContextMap, Units, parts_of
from mtt.measure import Measure, jit, rows_as_atoms
from mtt.models._heads import Head

_LEAST_DEVIATION = 1e-6  # about float32's resolution at 1; it keeps the likelihood finite
_COVERAGES = 68, 95  # per cent, of the central intervals


class Normal(NamedTuple):
    """A prediction with error bars: an independent normal law for each coordinate.

    It is an `mtt.Prediction`, so any model or function may return one. `mtt.fit` then maximises
    the likelihood, and `mtt.evaluate` reports how often the intervals cover the targets.

    Attributes:
        mean: The means.
        deviation: The standard deviations, which must be positive. One may stand for all.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> print(f"{mtt.Normal(jnp.zeros(1), jnp.ones(1)).log_density(jnp.zeros(1)):.4f}")
    -0.9189
    """

    mean: Float[Array, "*m d_out"]
    deviation: Float[Array, "*m d_out"]

    def log_density(self, y: Float[Array, "*m d_out"]) -> Float[Array, "*m"]:
        """Return log p(y) at each query, in nats."""
        z = (y - self.mean) / self.deviation
        return -(z**2 / 2 + jnp.log(self.deviation) + math.log(2 * math.pi) / 2).sum(-1)

    def estimate(self) -> Float[Array, "*m d_out"]:
        """Return the mean."""
        return self.mean

    def loss(self, y: Float[Array, "m d_out"]) -> Float[Array, " m"]:
        """Return the negative log-likelihood at each query."""
        if not is_traced(self.deviation) and (np.asarray(self.deviation) <= 0).any():
            raise ValueError(
                f"A predicted standard deviation is {np.min(self.deviation):g}, and each must be "
                "positive. Pass a network's output through jax.nn.softplus, as mtt.ErrorBars does."
            )
        return -self.log_density(y)

    def metrics(self, y: Float[Array, "m d_out"]) -> dict[str, Float[Array, " m"]]:
        """Return the log-likelihood, two coverages and the standard deviation at each query."""
        metrics = {"log_likelihood": -self.loss(y)}
        for percent in _COVERAGES:
            reach = statistics.NormalDist().inv_cdf(0.5 + percent / 200)
            metrics[f"coverage_{percent}"] = (abs(y - self.mean) <= reach * self.deviation).mean(-1)
        return metrics | {"mean_deviation": self.deviation.mean(-1)}

    def aligned_with(self, y: Shaped[Array, "m ..."]) -> "Normal":
        """Return the same laws, with both arrays of shape (m, d′) for a target of m rows."""
        xp = numpy_for(self)
        mean, deviation = xp.asarray(self.mean), xp.asarray(self.deviation)
        if mean.size != y.size:
            raise ValueError(
                f"The model predicts means of shape {mean.shape}, but the target has shape "
                f"{y.shape}. Error bars are for numbers, and the body of ErrorBars needs two "
                "outputs for each."
            )
        if deviation.size != 1 and deviation.shape not in (mean.shape[-1:], mean.shape):
            raise ValueError(
                f"The means have shape {mean.shape}, but the standard deviations {deviation.shape}."
            )
        mean, deviation = xp.broadcast_arrays(mean.astype(xp.result_type(mean, 0.0)), deviation)
        return Normal(mean.reshape(len(y), -1), deviation.reshape(len(y), -1))  # pyright: ignore[reportArgumentType]


@final
class ErrorBars(Head):
    """A head that predicts a mean and a standard deviation at each query, as an `mtt.Normal`.

    Use it when the targets are noisy, or when you need to know how large the error may be.
    `mtt.fit` trains it by maximum likelihood.

    Args:
        body: An in-context map with two outputs for each coordinate of the target. The first half
            are the means, and the softplus of the others gives the standard deviations, as
            multiples of the scale of the means in the body's `Units`.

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
        """Predict at queries of shape (m, d) or (d,). A key turns dropout on."""
        return _normal(self.body(mu, x, times=times, key=key), self.body)

    def at_atoms(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> Normal:
        """Predict at the atoms of μ, for the cost of one pushforward."""
        return _normal(self.body.push(mu, key=key).points, self.body)

    def predict_at(
        self, mu: Measure, queries: Measure | None, *, key: PRNGKeyArray | None = None
    ) -> Normal:
        """Predict at the atoms of `queries`, or with `None` at those of μ. `mtt.fit` calls this."""
        if queries is None:
            return self.at_atoms(mu, key=key)
        return self(mu, queries.points, times=queries.times, key=key)


def _normal(outputs: Float[Array, "*m both"], body: InContextMap) -> Normal:
    """Read the body's outputs as means and standard deviations."""
    if outputs.shape[-1] % 2:
        raise ValueError(
            f"ErrorBars needs a mean and a standard deviation for each coordinate of the target, "
            f"but its body has out_dim={outputs.shape[-1]}. Build the body with twice the target's "
            "length."
        )
    scale = _output_scale(body, outputs.shape[-1])
    if outputs.ndim == 2:
        # As a measure the rows are padded, so that a new number of queries compiles nothing.
        return _halves_of_points(rows_as_atoms(outputs), scale)
    return _halves(outputs, scale)


def _output_scale(body: InContextMap, out_dim: int) -> Float[Array, " both"] | None:
    """Return the scale of the outputs of the body's last network, if it has one."""
    units = [part for part in parts_of(body) if isinstance(part, Units)]
    if not units or units[-1].residual or units[-1].out_dim != out_dim:
        return None
    return units[-1].outputs.scale[...]


@jit
def _halves_of_points(rows: Measure, scale: Float[Array, " both"] | None) -> Normal:
    return _halves(rows.points, scale)


def _halves(outputs: Float[Array, "*m both"], scale: Float[Array, " both"] | None) -> Normal:
    mean, spread = jnp.split(outputs, 2, axis=-1)
    deviation = jax.nn.softplus(spread) + _LEAST_DEVIATION
    if scale is not None:  # a standard deviation has the unit of its mean
        deviation *= jax.lax.stop_gradient(scale[: mean.shape[-1]]).astype(deviation.dtype)
    return Normal(mean, deviation)
