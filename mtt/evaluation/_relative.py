"""The relative L² error, by which operators are trained and judged."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._util import Numbers, check_weights, float_array, is_traced
from mtt.measure import positive, square_root


def relative_l2(
    prediction: Numbers, target: Numbers, weights: Numbers | None = None
) -> Float[Array, ""]:
    """Compute the relative L² error of a predicted function, from its values at some places.

        ‖û − u‖ / ‖u‖,        where ‖u‖² = Σᵢ wᵢ |u(xᵢ)|²

    With quadrature weights the sums are integrals, so the error does not depend on the mesh. Pass
    it to `mtt.fit` as `loss=`, where it gets the weights of each example's queries. `mtt.evaluate`
    reports its mean over the examples as `relative_l2`.

    Args:
        prediction: The values of û, with a row for each place.
        target: The values of u, in the same shape. They must not all be zero.
        weights: The weight of each place. By default they are equal. A row of weight zero is
            ignored, whatever it holds.

    >>> import mtt
    >>> print(f"{mtt.relative_l2([2, 3], [2, 2], weights=[3, 1]):.2f}")
    0.25
    """
    guess, truth = float_array(prediction, "prediction"), float_array(target, "target")
    w = jnp.ones(truth.shape[:1]) if weights is None else float_array(weights, "weights")
    guess, truth = (x[:, None] if x.ndim == 1 else x for x in (guess, truth))
    if not truth.ndim or guess.shape != truth.shape or w.shape != truth.shape[:1]:
        raise ValueError(
            "prediction and target need one shape, with a row for each of the weights, got "
            f"{guess.shape}, {truth.shape} and {w.shape}."
        )
    check_weights(w)
    size = _norm(truth, w)
    if not is_traced(size) and size == 0:
        raise ValueError(
            "The target is zero everywhere, so an error relative to it has no meaning. Leave that "
            "example out, or use the squared error."
        )
    return _norm(guess - truth, w) / jnp.where(size == 0, jnp.nan, size)


def _norm(values: Float[Array, "m *d"], weights: Float[Array, " m"]) -> Float[Array, ""]:
    """Return (Σᵢ wᵢ |vᵢ|²)^½ without overflow, and with a gradient of 0 at 0."""
    rows = jnp.where(weights[:, None] == 0, 0, values.reshape(len(weights), -1))
    unit = positive(jax.lax.stop_gradient(jnp.abs(rows).max()))
    return unit * square_root((weights[:, None] * jnp.square(rows / unit)).sum())
