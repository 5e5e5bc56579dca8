"""Runs a model on an example, and lines its prediction up with the target."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from mtt._checks import check_counts, describe
from mtt.maps import InContextMap
from mtt.measure import Measure, tamed
from mtt.tasks import Dataset, Task
from mtt.tasks._example import Example
from mtt.transport import sinkhorn_divergence, wasserstein

Loss = Callable[[Any, Any], Array]


class Rows(NamedTuple):
    """Predictions and targets at weighted queries. F(μ) is a single row."""

    prediction: Float[Array, "m d_out"]
    target: Shaped[Array, "m *d_out"]
    weights: Float[Array, " m"]

    @property
    def classes(self) -> bool:
        """Whether the targets are classes, and the predictions their logits."""
        return self.target.ndim < self.prediction.ndim


class Measures(NamedTuple):
    """A predicted measure and the true one."""

    prediction: Measure
    target: Measure


def check_call(model: Any, task: Any, seed: Any) -> PRNGKeyArray:
    """Check the arguments that `fit` and `evaluate` share, and return the seed as a key."""
    if not callable(model) or isinstance(model, type):
        raise ValueError(
            f"model must be a model such as mtt.Transformer(...), got {describe(model)}."
        )
    if not isinstance(task, Task | Dataset):
        raise ValueError(f"task must be an mtt.Task or an mtt.Dataset, got {describe(task)}.")
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return seed
    check_counts(least=0, seed=seed)
    return jax.random.key(seed)


def run(model: Any, example: Example, key: PRNGKeyArray | None = None) -> Rows | Measures:
    """The model's prediction beside the target."""
    mu, queries, y = example.mu, example.queries, example.y
    if not isinstance(model, InContextMap):
        prediction = model(mu) if key is None else model(mu, key=key)
    elif isinstance(y, Measure):
        prediction = model.push(mu, key=key)
    elif queries is None:
        raise ValueError(
            f"The task has one target for each measure, but a {type(model).__name__} predicts at "
            "each query. Wrap it in mtt.Readout, or give targets with a row for each query."
        )
    elif example.on_atoms:
        return _rows(model.push(mu, key=key).points, y, queries.weights)
    else:
        return _rows(model(mu, queries.points, times=queries.times, key=key), y, queries.weights)

    if isinstance(prediction, Measure) and isinstance(y, Measure):
        return Measures(prediction, y)
    if isinstance(prediction, Measure) or isinstance(y, Measure):
        raise ValueError(
            f"The model predicts {describe(prediction)}, but the target is {describe(y)}. "
            "Pushforward and Reweighting predict a measure, and Readout numbers or a class."
        )
    return _rows(jnp.atleast_1d(prediction)[None], y[None], jnp.ones(1))


def _rows(prediction: Array, y: Array, weights: Array) -> Rows:
    m, width = prediction.shape[0], prediction.shape[-1]
    whole = not jnp.issubdtype(y.dtype, jnp.floating)
    if whole and width > 1 and y.shape in [(m,), (m, 1)]:
        y = y.reshape(m).astype(int)
    elif y.shape == prediction.shape or (y.shape == (m,) and prediction.shape == (m, 1)):
        y = y.reshape(prediction.shape).astype(jnp.result_type(y, prediction))
    else:
        raise ValueError(
            f"The model predicts shape {prediction.shape}, but the target has shape {y.shape}. "
            "Give the target a row for each query, and the model an out_dim of that row's length."
        )

    def live(rows: Array) -> Array:
        """A dead query takes a live one's row, on which any loss is defined."""
        return rows[jnp.where(weights == 0, jnp.argmax(weights), jnp.arange(m))]

    return Rows(live(prediction), live(y), weights / weights.sum())


def targets_are_valid(outcome: Rows | Measures) -> Array:
    """Whether the targets are finite, or else classes that the model has logits for."""
    if isinstance(outcome, Measures):
        return (
            jnp.isfinite(tamed(outcome.target).points).all()
            & jnp.isfinite(outcome.target.weights).all()
        )
    if outcome.classes:
        return ((outcome.target >= 0) & (outcome.target < outcome.prediction.shape[-1])).all()
    return jnp.isfinite(outcome.target).all()


def mean_loss(outcome: Rows | Measures, loss: Loss | None) -> Array:
    """The loss on one example."""
    if isinstance(outcome, Measures):
        return jnp.mean((loss or _transport_loss)(*outcome))
    classes = optax.softmax_cross_entropy_with_integer_labels
    on_rows = loss or (classes if outcome.classes else optax.squared_error)
    # One row at a time, so that the queries' weights count even if the loss takes its own mean.
    each = jax.vmap(lambda p, y: jnp.mean(on_rows(p[None], y[None])))
    return outcome.weights @ each(outcome.prediction, outcome.target)


def _transport_loss(prediction: Measure, target: Measure) -> Array:
    if target.dim == 1:
        return wasserstein(prediction, target) ** 2
    return sinkhorn_divergence(prediction, target)
