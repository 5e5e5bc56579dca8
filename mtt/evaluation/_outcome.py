"""Runs any model on an example, and lines its prediction up with the target.

A model predicts either once for the whole measure, as `model(mu)`, or at each query. One of the
second kind is called as `model.predict_at(mu, queries, key=key)` if it has that method, and
otherwise as `model(mu, x)`. It returns an array, a `Measure` or a `Prediction`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, Shaped

from mtt._util import AnyArray, describe
from mtt.evaluation._places import geometry_of, nearest_copies, without_unscored
from mtt.evaluation._prediction import Logits, Numbers, Prediction, are_classes, is_float
from mtt.maps import InContextMap, has_noise, query_width
from mtt.measure import Geometry, Measure
from mtt.tasks import Dataset, Example, MeasureFunction, Snapshot, Task, under_condition

Predictor = Callable[..., PyTree]  # a map, a head, or a plain function of (mu, x) or of mu
PredictAt = Callable[..., PyTree]  # (mu, queries or None for the atoms, key=) ↦ a row for each


class Rows(NamedTuple):
    """A prediction and its target at weighted queries. One for a whole measure has a single row."""

    prediction: Prediction
    target: Shaped[AnyArray, "m *d_out"]
    weights: Float[AnyArray, " m"]

    @property
    def output(self) -> PyTree:
        """The prediction in the form that the model gave it, which is how a user's loss gets it."""
        is_array = isinstance(self.prediction, Numbers | Logits)
        return self.prediction.values if is_array else self.prediction  # pyright: ignore[reportAttributeAccessIssue]

    def each(self, values: Shaped[AnyArray, "m ..."], name: str) -> Shaped[AnyArray, " m"]:
        """Check that a method of the prediction gave a row for each query, and average each row."""
        if jnp.shape(values)[:1] != self.weights.shape:
            raise ValueError(
                f"{type(self.prediction).__name__}.{name} must have a value for each of the "
                f"{len(self.weights)} queries, got {describe(values)}. Leave the averaging to mtt."
            )
        return values if values.ndim == 1 else values.reshape(len(values), -1).mean(1)


class MeasurePair(NamedTuple):
    """A predicted measure and the true one."""

    prediction: Measure
    target: Measure


def check_model(model: object) -> None:
    """Refuse what cannot be called on a measure, with a condition or without."""
    if isinstance(model, type) or not (_can_predict(model) or hasattr(model, "given")):
        raise ValueError(
            f"model must be a model such as mtt.Transformer(...), got {describe(model)}."
        )


def check_task(task: object, name: str = "task") -> None:
    """Refuse anything but a source of examples."""
    if not isinstance(task, Task | Dataset):
        raise ValueError(f"{name} must be an mtt.Task or an mtt.Dataset, got {describe(task)}.")


def for_example(model: Predictor, example: Example) -> Predictor:
    """Return the model under the example's condition, if the example has one."""
    if example.given is not None:
        conditional = under_condition(model, example.given)
        if not _can_predict(conditional):
            raise ValueError(
                f"{type(model).__name__}.given must return the model under that condition, "
                f"got {describe(conditional)}."
            )
        return conditional
    if not _can_predict(model):
        raise ValueError(
            f"This {type(model).__name__} has no __call__, and the example has no condition for "
            "its given(c). Give each example its c as given=, or pass objective= to fit."
        )
    return model


def answers_queries(model: Predictor) -> bool:
    """Tell whether a model predicts at each query, and not once for the whole measure."""
    return _as_predict_at(model) is not None


def predict(
    model: Predictor,
    example: Example,
    key: PRNGKeyArray | None = None,
    geometry: Geometry | None = None,
) -> Rows | MeasurePair:
    """Run the model under the example's condition, and pair its prediction with the target.

    The two are compared in `geometry`, which is by default that of the model's outputs.
    """
    _check_target(example.y)
    if key is None and has_noise(model):  # so that a score is the same each time
        key = jax.random.key(0)
    geometry = geometry_of(model, example.mu.dim, geometry)
    outcome = _predict(for_example(model, example), example, key, geometry)
    if isinstance(outcome, Rows):
        return on_a_torus(geometry, outcome)
    prediction, target = outcome
    points = without_unscored(geometry, prediction.points, target.dim)
    return MeasurePair(prediction.with_points(points), target)


def on_a_torus(geometry: Geometry, rows: Rows) -> Rows:
    """If there is a period, score each predicted place against the nearest copy of its target."""
    if geometry.period is None or not isinstance(rows.prediction, Numbers):
        return rows
    return rows._replace(target=nearest_copies(geometry, rows.target, rows.prediction.values))


def _predict(
    model: Predictor, example: Example, key: PRNGKeyArray | None, geometry: Geometry
) -> Rows | MeasurePair:
    """Run a model that has its condition."""
    predict_at = _as_predict_at(model)
    if predict_at is None:
        output = MeasureFunction.of_model(model)(example.mu, key=key)
        return _for_whole_measure(model, output, example)
    if isinstance(example.y, Measure):
        return MeasurePair(_pushforward(model, predict_at, example.mu, key), example.y)

    queries = example.queries
    output = predict_at(example.mu, None if example.queries_are_atoms else queries, key=key)
    if not example.per_query:
        remedy = "Write an mtt.Model whose call on mu returns an mtt.Normal or another prediction"
        if isinstance(model, InContextMap):
            remedy = "Wrap it in mtt.Readout"
        raise ValueError(
            f"The task has one target for each measure, of shape {example.y.shape}, but a "
            f"{type(model).__name__} predicts at each of its {queries.size} queries. {remedy}, or "
            "give targets with a row for each query."
        )
    if isinstance(output, AnyArray) and output.ndim == 2:
        output = without_unscored(geometry, output, math.prod(example.y.shape[1:]))
    return _with_padding_filled(as_rows(output, example.y, queries.weights))


def as_rows(output: PyTree, y: AnyArray, weights: Float[AnyArray, " m"]) -> Rows:
    """Make a `Prediction` of a model's output, and give the target the shape of its estimate."""
    prediction = output if isinstance(output, Prediction) else _from_array(output, y)
    if hasattr(prediction, "aligned_with"):
        prediction = prediction.aligned_with(y)  # pyright: ignore[reportAttributeAccessIssue]

    shapes = [jnp.shape(array) for array in jax.tree.leaves(prediction)]
    if any(shape[:1] != weights.shape for shape in shapes):
        raise ValueError(
            f"The model must predict a row for each of the {len(weights)} queries, got the shape "
            f"{', '.join(map(str, shapes))}. A prediction of your own must be a pytree of arrays."
        )
    estimate = prediction.estimate()
    if (*y.shape, 1) != estimate.shape and y.shape not in (estimate.shape, (*estimate.shape, 1)):
        raise ValueError(
            f"The model predicts shape {estimate.shape}, but the target has shape {y.shape}. "
            "Give the target a row for each query, and the model an out_dim of that row's length. "
            "Classes must be integers."
        )
    y = y.reshape(estimate.shape)
    if not is_float(y):
        y = y.astype(estimate.dtype if is_float(estimate) else int)
    return Rows(prediction, y, weights / weights.sum())


def _from_array(output: object, y: AnyArray) -> Numbers | Logits:
    """Take an array as logits if the targets are classes, and otherwise as numbers."""
    if not isinstance(output, AnyArray):
        raise ValueError(
            "A model must predict an array, or an mtt.Prediction with the methods estimate, loss "
            f"and metrics. One that takes mu alone may predict a Measure. Got {describe(output)}."
        )
    if not is_float(output):
        output = output.astype(float)
    if output.ndim == 1:
        output = output[:, None]
    if output.ndim == 2 and are_classes(y, output.shape[1]):
        return Logits(output)
    return Numbers(output)


def _can_predict(model: object) -> bool:
    return callable(model) or hasattr(model, "predict_at")


def _as_predict_at(model: Predictor) -> PredictAt | None:
    """Bring a model that answers queries to the one form, or return `None` for any other."""
    if hasattr(model, "predict_at"):
        return model.predict_at  # pyright: ignore[reportFunctionMemberAccess]
    function = MeasureFunction.of_model(model)
    if not function.takes_queries:
        return None
    return functools.partial(_map_at, model) if isinstance(model, InContextMap) else function


def _map_at(
    gamma: InContextMap, mu: Measure, queries: Measure | None, *, key: PRNGKeyArray | None
) -> Array:
    """Answer queries with a map. At the atoms, its pushforward holds the answers already."""
    if queries is None and gamma.is_pushforward():
        return gamma.push(mu, key=key).points
    queries = mu if queries is None else queries
    if queries.dim == mu.dim:  # the data may know features at queries where the map takes none
        queries = queries.with_points(queries.points[:, : query_width(gamma, mu.dim)])
    return MeasureFunction.of_model(gamma)(mu, queries, key=key)


def _check_target(y: PyTree) -> None:
    if y is None:
        raise ValueError(
            "The example has no target: its y is None. Give the task a target, or give each "
            "example a y. To train without one, pass objective= to fit."
        )
    if isinstance(y, Snapshot):
        raise ValueError(
            "The targets are snapshots, which an mtt.Flow learns with mtt.SnapshotMatching(). To "
            "score one, pass the data set to fit as validation=, or compare the measures that "
            "flow.advance returns with the samples."
        )
    if not isinstance(y, Measure) and not hasattr(y, "shape"):
        raise ValueError(
            f"The target must be an array or a Measure, got a {type(y).__name__}. "
            "To train on any other, pass objective= to fit."
        )


def _pushforward(
    model: Predictor, predict_at: PredictAt, mu: Measure, key: PRNGKeyArray | None
) -> Measure:
    """Predict a measure with a model that answers queries, by moving each atom to its answer."""
    if isinstance(model, InContextMap):
        return model.push(mu, key=key)
    images = predict_at(mu, None, key=key)
    if isinstance(images, Prediction):
        raise ValueError(
            f"The target is a measure, and a {type(images).__name__} is for values at each query. "
            "Train the map without that head."
        )
    return mu.with_points(images)


def _for_whole_measure(model: Predictor, output: PyTree, example: Example) -> Rows | MeasurePair:
    """Pair a model's one prediction for the measure with the target."""
    y = example.y
    if isinstance(output, Measure) and isinstance(y, Measure):
        return MeasurePair(output, y)
    if isinstance(output, Measure) or isinstance(y, Measure):
        raise ValueError(
            f"The model predicts {describe(output)}, but the target is {describe(y)}. "
            "Pushforward and Reweighting predict a measure, and Readout numbers or a class."
        )
    if isinstance(output, Prediction):
        return as_rows(jax.tree.map(_as_one_row, output), y[None], jnp.ones(1))
    output = jnp.atleast_1d(output)
    # A vector as long as the queries is still one target, if that is what the model predicts.
    if example.per_query and len(y) > 1 and y.shape != output.shape:
        raise ValueError(
            f"The task has a target at each query, but a {type(model).__name__} predicts once for "
            "each measure. Train the map without a head, or write the target as target(mu)."
        )
    return as_rows(output[None], y[None], jnp.ones(1))


def _as_one_row(array: AnyArray) -> Array:
    return jnp.asarray(array)[None]


def _with_padding_filled(rows: Rows) -> Rows:
    """Repeat a real row at each query of weight 0, so that any loss is finite there."""
    is_dead = rows.weights == 0
    live_row = jnp.argmax(rows.weights)

    def filled(array: AnyArray) -> Array:
        array = jnp.asarray(array)
        return jnp.where(jnp.expand_dims(is_dead, range(1, array.ndim)), array[live_row], array)

    return Rows(jax.tree.map(filled, rows.prediction), filled(rows.target), rows.weights)
