"""Brings a user's loss on rows to one form: a number in which each query counts by its weight."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from mtt._util import accepts, is_traced
from mtt.evaluation import Prediction, Rows
from mtt.training._measure_losses import Scalar

Loss = Callable[..., ArrayLike]

_ROUNDING = 128  # units in the last place, by which two orders of summing the rows may differ


def weighted_loss(loss: Loss, rows: Rows) -> Scalar:
    """Return Σᵢ wᵢ loss(predictionᵢ, targetᵢ), whichever of its three forms the loss has.

    It may return a value for each row, or take `weights` and return one number, or return one
    number without knowing the weights.
    """
    prediction, target, weights = rows.output, rows.target, jnp.asarray(rows.weights)
    takes_weights = accepts(loss, "weights")
    if takes_weights:
        loss = functools.partial(loss, weights=weights)  # pyright: ignore[reportCallIssue]
    try:
        values = jnp.asarray(loss(prediction, target))
    except TypeError as error:
        if isinstance(prediction, Prediction):
            kind = type(prediction).__name__
            error.add_note(f"This model's loss gets a {kind}, and no array. Use its attributes.")
        raise
    if values.shape[:1] == weights.shape:
        return weights @ values.reshape(len(weights), -1).mean(1)
    if takes_weights or len(weights) == 1:
        return values.mean()
    return _reweighted(loss, values.mean(), prediction, target, weights)


def _reweighted(
    loss: Loss, whole: Scalar, prediction: PyTree, target: PyTree, weights: Float[Array, " m"]
) -> Scalar:
    """Make the weights count in the one number that a loss gave for all the rows.

    The loss on each row alone shows whether that number is a mean, a sum or a maximum over the
    rows. A mean or a sum is taken again with the weights. A maximum is right as it is, since
    padding repeats a real row. Any other number is refused, unless the weights are all equal.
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
        raise ValueError(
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
    """Apply the loss to each row alone. One that cannot run so is no mean, and gives NaN."""
    single_rows = jax.tree.map(lambda x: jnp.asarray(x)[:, None], (prediction, target))
    try:
        return jax.vmap(lambda *row: jnp.mean(jnp.asarray(loss(*row))))(*single_rows)
    except (TypeError, ValueError, IndexError):
        return jnp.full(len(target), jnp.nan)
