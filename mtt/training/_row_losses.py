"""Averages a loss on rows by the weights of their queries."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree

from mtt._util import accepts, is_traced
from mtt.evaluation import Rows
from mtt.models import Normal
from mtt.training._measure_losses import Scalar

Loss = Callable[..., ArrayLike]

_ROUNDING = 128  # last digits, by which two orders of summing the rows may differ


class UnweightedLoss(ValueError):
    """A loss that gives one number, from which the queries' weights cannot be made to count."""


def mean_over_queries(loss: Loss | None, rows: Rows) -> Scalar:
    """Σᵢ wᵢ ℓ(predictionᵢ, targetᵢ)."""
    if loss is None:
        loss = _default_loss(rows)
    else:
        rows = _refilled(rows)
    prediction, target, weights, deviation = rows
    weights = jnp.asarray(weights)
    if deviation is not None:
        prediction = Normal(jnp.asarray(prediction), jnp.asarray(deviation))
    takes_weights = accepts(loss, "weights")
    if takes_weights:
        loss = functools.partial(loss, weights=weights)  # pyright: ignore[reportCallIssue]
    try:
        values = jnp.asarray(loss(prediction, target))
    except TypeError as error:
        if deviation is not None:
            error.add_note("With error bars, a loss gets a Normal. Use its .mean and .deviation.")
        raise
    if values.shape[:1] == weights.shape:
        return weights @ values.reshape(len(weights), -1).mean(1)
    if takes_weights or len(weights) == 1:
        return values.mean()
    return _weighted(loss, values.mean(), prediction, target, weights)


def _surprise(prediction: Normal, target: Float[Array, "m d_out"]) -> Float[Array, " m"]:
    return -prediction.log_density(target)


def _default_loss(rows: Rows) -> Loss:
    if rows.classes:
        return optax.softmax_cross_entropy_with_integer_labels
    if rows.deviation is not None:
        return _surprise
    return optax.squared_error


def _refilled(rows: Rows) -> Rows:
    """For a loss that looks at all the rows together, dead queries take the live ones' in turn."""
    live = rows.weights != 0
    places = jnp.arange(len(live))
    (live_places,) = jnp.nonzero(live, size=len(live))
    index = jnp.where(live, places, live_places[places % live.sum()])
    return jax.tree.map(lambda array: array[index], rows)._replace(weights=rows.weights)


def _weighted(
    loss: Loss, whole: Scalar, prediction: PyTree, target: PyTree, weights: Float[Array, " m"]
) -> Scalar:
    """The one number that a loss gave for all the rows, as it would be under their weights.

    The loss on each row alone tells whether that number is a mean, a sum or a maximum over rows.
    The weights have no place in any other, which so is refused unless they are all equal.
    """
    each = _row_by_row(loss, jax.lax.stop_gradient(prediction), target)
    rounding = _ROUNDING * jnp.finfo(each.dtype).eps * jnp.abs(each).mean()
    is_mean = jnp.abs(whole - each.mean()) <= rounding
    is_sum = jnp.abs(whole - each.sum()) <= len(each) * rounding
    is_maximum = jnp.abs(whole - each.max()) <= len(each) * rounding
    are_equal = (weights == weights[0]).all()
    is_additive = (is_mean | is_sum) & ~are_equal
    is_refused = ~(are_equal | is_mean | is_sum | is_maximum) & jnp.isfinite(whole)
    if not is_traced(is_refused) and is_refused:
        raise UnweightedLoss(
            "The loss returns one number that is no mean, sum or maximum over the rows, so the "
            "padding or the weights of the queries cannot count in it. Return a value for each "
            "row, or give the loss a parameter weights, which gets them, with 0 for padding."
        )

    # On one row alone, another kind of loss may have a gradient of NaN, which must not get out.
    guarded = jax.tree.map(
        lambda x: jnp.where(is_additive, x, jax.lax.stop_gradient(x)), prediction
    )
    mean = weights @ _row_by_row(loss, guarded, target)
    additive = jnp.where(is_mean, 1, jnp.count_nonzero(weights)) * mean
    return jnp.where(is_refused, jnp.nan, jnp.where(is_additive, additive, whole))


def _row_by_row(loss: Loss, prediction: PyTree, target: PyTree) -> Float[Array, " m"]:
    """NaN for a loss that needs all the rows to run at all."""
    single_rows = jax.tree.map(lambda x: jnp.asarray(x)[:, None], (prediction, target))
    try:
        return jax.vmap(lambda *row: jnp.mean(jnp.asarray(loss(*row))))(*single_rows)
    except (TypeError, ValueError, IndexError):
        return jnp.full(len(target), jnp.nan)
