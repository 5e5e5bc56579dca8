"""The loss on one example, and its defaults."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array

from mtt._util.checks import accepts, written_in_jax
from mtt.evaluation._outcome import Measures, Rows
from mtt.measure import Measure
from mtt.transport import sinkhorn_divergence, wasserstein

Loss = Callable[..., Array]


@written_in_jax("A loss runs", "optax has the usual ones.")
def mean_loss(outcome: Rows | Measures, loss: Loss | None) -> Array:
    """The loss on one example."""
    if isinstance(outcome, Measures):
        return jnp.mean((loss or _transport_loss)(*outcome))
    classes = optax.softmax_cross_entropy_with_integer_labels
    on_rows: Any = loss or (classes if outcome.classes else optax.squared_error)
    prediction, target, weights = outcome if loss is None else _refilled(outcome)
    values = jnp.asarray(
        on_rows(prediction, target, **({"weights": weights} if accepts(on_rows, "weights") else {}))
    )
    if values.shape[:1] != weights.shape:
        return values.mean()
    return weights @ values.reshape(len(weights), -1).mean(1)


def _refilled(rows: Rows) -> Rows:
    """For a loss that looks at all the rows together, dead queries take the live ones' in turn."""
    dead, index = rows.weights == 0, jnp.arange(len(rows.weights))
    index = jnp.where(dead, jnp.nonzero(~dead, size=len(dead))[0][index % (~dead).sum()], index)
    return Rows(rows.prediction[index], rows.target[index], rows.weights)


def squared_wasserstein(prediction: Measure, target: Measure) -> Array:
    """W₂², which is exact on a line."""
    return wasserstein(prediction, target) ** 2


def _transport_loss(prediction: Measure, target: Measure) -> Array:
    if target.dim == 1:
        return squared_wasserstein(prediction, target)
    return sinkhorn_divergence(prediction, target)
