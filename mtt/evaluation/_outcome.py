"""Runs a model on an example, and lines its prediction up with the target."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from mtt._util.checks import accepts, as_key, describe, takes_queries
from mtt.maps import InContextMap
from mtt.measure import Measure
from mtt.measure._measure import sanitised
from mtt.sequence import Embedding, EncoderDecoder
from mtt.tasks import Dataset, Task
from mtt.tasks._example import Example


class Rows(NamedTuple):
    """Predictions and targets at weighted queries. F(μ) is a single row."""

    prediction: Float[Array, "m d_out"]
    target: Shaped[Array, "m *d_out"]
    weights: Float[Array, " m"]

    @property
    def classes(self) -> bool:
        """Whether the targets are classes, and the predictions their logits."""
        return self.target.ndim < self.prediction.ndim


class Guesses(NamedTuple):
    """All that figures need of classes. The logits of a whole data set might not fit in memory."""

    prediction: Int[Array, " m"]
    target: Int[Array, " m"]
    weights: Float[Array, " m"]
    cross_entropy: Float[Array, " m"]

    @classmethod
    def of(cls, rows: Rows) -> "Guesses":
        """From logits."""
        logits = rows.prediction.astype(jnp.result_type(rows.prediction, jnp.float32))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, rows.target)
        return cls(logits.argmax(-1), rows.target, rows.weights, losses)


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
    return as_key(seed)


def answers_queries(model: Any) -> bool:
    """Whether the model is called as model(mu, x), and not as a head."""
    return isinstance(model, InContextMap) or takes_queries(model)


def run(model: Any, example: Example, key: PRNGKeyArray | None = None) -> Rows | Measures:
    """The model's prediction beside the target."""
    mu, queries, y = example.mu, example.queries, example.y

    def call(*arguments: Any, times: Array | None = None) -> Any:
        offered = {"times": times, "key": key}
        return model(*arguments, **{k: v for k, v in offered.items() if accepts(model, k)})

    def push() -> Measure:
        if isinstance(model, InContextMap):
            return model.push(mu, key=key)
        return mu.with_points(call(mu, mu.points, times=mu.times))

    if isinstance(model, EncoderDecoder):
        if queries is None or example.on_atoms or isinstance(y, Measure):
            raise ValueError(
                "An EncoderDecoder needs the decoder's tokens as the queries, and the tokens that "
                "follow them as the targets. mtt.tasks.teacher_forcing builds such a data set."
            )
        return _rows(model(mu, queries, key=key), y, queries.weights)
    if not answers_queries(model):
        prediction = call(mu)
    elif isinstance(y, Measure):
        prediction = push()
    elif queries is None:
        raise ValueError(
            f"The task has one target for each measure, but a {type(model).__name__} predicts at "
            "each query. Wrap it in mtt.Readout, or give targets with a row for each query."
        )
    else:
        rows = push().points if example.on_atoms else call(mu, queries.points, times=queries.times)
        return _rows(rows, y, queries.weights)

    if isinstance(prediction, Measure) and isinstance(y, Measure):
        return Measures(prediction, y)
    if isinstance(prediction, Measure) or isinstance(y, Measure):
        raise ValueError(
            f"The model predicts {describe(prediction)}, but the target is {describe(y)}. "
            "Pushforward and Reweighting predict a measure, and Readout numbers or a class."
        )
    prediction = jnp.atleast_1d(prediction)
    per_query = queries is not None and queries.size > 1 and y.shape[:1] == (queries.size,)
    if per_query and y.shape != prediction.shape:
        raise ValueError(
            f"The task has a target at each query, but a {type(model).__name__} predicts once for "
            "each measure. Train the map without a head, or write the target as target(mu)."
        )
    return _rows(prediction[None], y[None], jnp.ones(1))


def refusal(model: Any, example: Example) -> str | None:
    """Why the model refuses an example, if it does. Under `jit` it could only return NaN."""
    parts = nnx.iter_modules(model) if isinstance(model, nnx.Module) else ()
    if not any(isinstance(part, Embedding) for _, part in parts):
        return None  # nothing else refuses values, and running a model outside jit is slow
    try:
        run(model, example)
    except ValueError as error:
        return str(error)
    return None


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
            "Give the target a row for each query, and the model an out_dim of that row's length. "
            "Classes must be integers."
        )

    # Dead queries take a live one's row, on which any loss is defined.
    def live(array: Array) -> Array:
        dead = (weights == 0).reshape(m, *[1] * (array.ndim - 1))
        return jnp.where(dead, array[jnp.argmax(weights)], array)

    return Rows(live(prediction), live(y), weights / weights.sum())


FAULTS = (
    None,
    "has a class outside 0 to out_dim − 1, so number the classes from 0, or raise out_dim",
    "has a non-finite point or target",
    "has a weight that is negative or not finite, or only weights of zero",
)


def fault(example: Example, outcome: Rows | Measures) -> Int[Array, ""]:
    """The checks that an example's traced values have escaped, as an index into `FAULTS`."""
    measures = [mu for mu in (example.mu, example.queries, example.y) if isinstance(mu, Measure)]
    classes, finite = [], [jnp.isfinite(sanitised(mu).points) for mu in measures]
    if isinstance(outcome, Rows) and outcome.classes:
        classes = [outcome.target >= 0, outcome.target < outcome.prediction.shape[-1]]
    elif isinstance(outcome, Rows):
        finite.append(jnp.isfinite(outcome.target))
    # A later fault can cause an earlier one, so the last is named.
    kinds = enumerate([classes, finite, [mu.weights >= 0 for mu in measures]], 1)
    return jnp.stack([i * ~check.all() for i, checks in kinds for check in checks]).max()
