"""Runs a model on an example, and lines its prediction up with the target."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from mtt._util import AnyArray, accepts, describe, takes_queries
from mtt.maps import InContextMap
from mtt.measure import Measure
from mtt.models import ErrorBars, Normal
from mtt.sequence import EncoderDecoder
from mtt.tasks import Dataset, Example, Task, asks_at_atoms, has_rows, under_condition

Predictor = Callable[..., PyTree]  # a map, a head, or a plain function of (mu, x) or of mu


class Rows(NamedTuple):
    """Predictions and targets at weighted queries. F(μ) is a single row."""

    prediction: Float[AnyArray, "m d_out"]
    target: Shaped[AnyArray, "m *d_out"]
    weights: Float[AnyArray, " m"]
    deviation: Float[AnyArray, "m d_out"] | None = None  # of a prediction with error bars

    @property
    def classes(self) -> bool:
        """Whether the targets are classes, and the predictions their logits."""
        return self.target.ndim < self.prediction.ndim


class Guesses(NamedTuple):
    """All that metrics need of classes. The logits of a whole data set might not fit in memory."""

    prediction: Int[AnyArray, " m"]
    target: Int[AnyArray, " m"]
    weights: Float[AnyArray, " m"]
    cross_entropy: Float[AnyArray, " m"] | None  # none if only the classes were predicted

    @classmethod
    def of(cls, rows: Rows) -> "Guesses":
        """From logits."""
        logits = jnp.asarray(rows.prediction, jnp.result_type(rows.prediction, jnp.float32))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, rows.target)
        return cls(logits.argmax(-1), rows.target, rows.weights, losses)


class Measures(NamedTuple):
    """A predicted measure and the true one."""

    prediction: Measure
    target: Measure


def check_model(model: object) -> None:
    """Refuse what cannot be called on a measure, with a condition or without."""
    if not (callable(model) or callable(getattr(model, "given", None))) or isinstance(model, type):
        raise ValueError(
            f"model must be a model such as mtt.Transformer(...), got {describe(model)}."
        )


def check_task(task: object, name: str = "task") -> None:
    """Refuse anything but a source of examples."""
    if not isinstance(task, Task | Dataset):
        raise ValueError(f"{name} must be an mtt.Task or an mtt.Dataset, got {describe(task)}.")


def answers_queries(model: Predictor) -> bool:
    """Whether the model is called as model(mu, x), and not as a head."""
    return isinstance(model, InContextMap) or takes_queries(model)


def for_example(model: Predictor, example: Example) -> Predictor:
    """The model under the example's condition, if that has one."""
    if example.given is not None:
        return under_condition(model, example.given)
    if not callable(model):
        raise ValueError(
            f"This {type(model).__name__} has no __call__, and the example has no condition for "
            "its given(c). Give each example its c as given=, or pass objective= to fit."
        )
    return model


def run(model: Predictor, example: Example, key: PRNGKeyArray | None = None) -> Rows | Measures:
    """The model's prediction beside the target."""
    _check_target(example.y)
    model = for_example(model, example)
    if isinstance(model, EncoderDecoder):
        return _next_tokens(model, example, key)
    if not answers_queries(model):
        return _for_the_whole(model, _call(model, example.mu, key=key), example)
    if isinstance(example.y, Measure):
        return Measures(_push(model, example.mu, key), example.y)
    if isinstance(model, ErrorBars) and not has_rows(example):
        raise ValueError(
            "The task has one target for each measure, but ErrorBars predicts at each query. "
            "Write an mtt.Model whose call on mu returns an mtt.Normal."
        )
    if not has_rows(example):
        raise ValueError(
            f"The task has one target for each measure, but a {type(model).__name__} predicts at "
            "each query. Wrap it in mtt.Readout, or give targets with a row for each query."
        )
    queries = example.queries
    if asks_at_atoms(example):
        prediction = _at_atoms(model, example.mu, key)
    else:
        prediction = _call(model, example.mu, queries.points, times=queries.times, key=key)
    return _rows(prediction, example.y, queries.weights)


def _check_target(y: PyTree) -> None:
    if y is None:
        raise ValueError(
            "The example has no target: its y is None. Give the task a target, or give each "
            "example a y. To train without one, pass objective= to fit."
        )
    if not isinstance(y, Measure) and not hasattr(y, "shape"):
        raise ValueError(
            f"The target must be an array or a Measure, got a {type(y).__name__}. "
            "To train on any other, pass objective= to fit."
        )


def _call(model: Predictor, *arguments: Measure | Array, **offered: Array | None) -> PyTree:
    """With those of the offered keywords that the model takes."""
    taken = {name: value for name, value in offered.items() if accepts(model, name)}
    return model(*arguments, **taken)


def _at_atoms(model: Predictor, mu: Measure, key: PRNGKeyArray | None) -> Array | Normal:
    if isinstance(model, InContextMap):
        return model.push(mu, key=key).points
    if isinstance(model, ErrorBars):
        return model.at_atoms(mu, key=key)
    prediction = _call(model, mu, mu.points, times=mu.times, key=key)
    if isinstance(prediction, Normal):
        return prediction
    return mu.with_points(prediction).points


def _push(model: Predictor, mu: Measure, key: PRNGKeyArray | None) -> Measure:
    if isinstance(model, InContextMap):
        return model.push(mu, key=key)
    images = _at_atoms(model, mu, key)
    if isinstance(images, Normal):
        raise ValueError(
            "The target is a measure, and error bars are for numbers at each query. "
            "Train the map without them."
        )
    return mu.with_points(images)


def _next_tokens(model: EncoderDecoder, example: Example, key: PRNGKeyArray | None) -> Rows:
    if asks_at_atoms(example) or not has_rows(example):
        raise ValueError(
            "An EncoderDecoder needs the decoder's tokens as the queries, and the tokens that "
            "follow them as the targets. mtt.tasks.teacher_forcing builds such a data set."
        )
    queries = example.queries
    return _rows(model(example.mu, queries, key=key), example.y, queries.weights)


def _for_the_whole(head: Predictor, prediction: PyTree, example: Example) -> Rows | Measures:
    """A head's one prediction beside the target."""
    y = example.y
    if isinstance(prediction, Measure) and isinstance(y, Measure):
        return Measures(prediction, y)
    if isinstance(prediction, Measure) or isinstance(y, Measure):
        raise ValueError(
            f"The model predicts {describe(prediction)}, but the target is {describe(y)}. "
            "Pushforward and Reweighting predict a measure, and Readout numbers or a class."
        )
    if isinstance(prediction, Normal):
        return _rows(
            prediction._replace(mean=jnp.atleast_2d(prediction.mean)), y[None], jnp.ones(1)
        )
    prediction = jnp.atleast_1d(prediction)
    count = example.queries.size
    per_query = has_rows(example) and count > 1 and y.shape[:1] == (count,)
    if per_query and y.shape != prediction.shape:
        raise ValueError(
            f"The task has a target at each query, but a {type(head).__name__} predicts once for "
            "each measure. Train the map without a head, or write the target as target(mu)."
        )
    return _rows(prediction[None], y[None], jnp.ones(1))


def _rows(prediction: Array | Normal, y: Array, weights: Array) -> Rows:
    deviation = None
    if isinstance(prediction, Normal):
        prediction, deviation = prediction
        _check_error_bars(prediction, deviation, y)
        deviation = jnp.broadcast_to(deviation, prediction.shape).reshape(len(prediction), -1)
        prediction = prediction.reshape(deviation.shape)
    m = prediction.shape[0]
    width = prediction.shape[-1]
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

    return Rows(live(prediction), live(y), weights / weights.sum(), jax.tree.map(live, deviation))


def _check_error_bars(mean: Array, deviation: Array, y: Array) -> None:
    if mean.size != y.size:
        raise ValueError(
            f"The model predicts means of shape {mean.shape}, but the target has shape {y.shape}. "
            "Error bars are for numbers, and the body of ErrorBars needs two outputs for each."
        )
    if jnp.shape(deviation) not in ((), mean.shape[-1:], mean.shape):
        raise ValueError(
            f"The means have shape {mean.shape}, but their deviations {jnp.shape(deviation)}."
        )
