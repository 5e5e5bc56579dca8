"""Objectives, which give the number that `fit` minimises on each example, and their checks."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, final

import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from mtt._jax import highest_precision
from mtt._util import describe, written_in_jax
from mtt.evaluation import (
    MeasurePair,
    Numbers,
    Predictor,
    Rows,
    geometry_of,
    in_flat_space,
    predict,
    target_fault,
)
from mtt.measure import Geometry, square_root
from mtt.tasks import Example
from mtt.training._measure_losses import Scalar, sample_loss, transport_loss
from mtt.training._row_losses import Loss, weighted_loss

# (model, example, key) ↦ loss, or (loss, numbers by name). Each names its own kind of model.
Objective = Callable[[Any, Example, PRNGKeyArray], ArrayLike | tuple[ArrayLike, Mapping[str, Any]]]

_RESERVED = "loss", "gradient_norm", "update_norm", "step"


@final
@dataclass(frozen=True)
class Supervised:
    """The default objective of `mtt.fit`: a loss between the model's prediction and the target.

    It runs the model under the example's condition, and averages the loss over the queries by
    their weights. Call it from an objective of your own to add a term to it.

    | Prediction | Default loss |
    |---|---|
    | Numbers | The squared error |
    | Logits | The cross-entropy, or NaN for a class that the model has no output for |
    | An `mtt.Prediction` | Its own `loss`, which for `mtt.Normal` is −log p |
    | A measure, against a sample | The energy distance |
    | A measure, against an exact one | W₂² on a line, and otherwise the Sinkhorn divergence |

    The default losses follow the model's `output_geometry`, so they suit a torus or the sphere.

    Args:
        loss: `loss(prediction, target)`, such as `optax.huber_loss`. It gets one example's two
            measures, or its rows (m, d′), and should return a value for each row. If it returns
            one number, that must be a mean, a sum or a maximum over the rows, or else the loss
            needs a parameter `weights`, which receives those of the queries.
        root: Whether to take the square root of each example's loss, if the prediction is plain
            numbers. The gradient then does not fade with the error, which suits exact targets. On
            noisy ones, the best prediction is no longer their mean.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> example = mtt.Example(mtt.Measure([[0], [4]], [3, 1]), y=jnp.zeros((2, 1)))
    >>> mtt.Supervised()(mtt.Pointwise(jnp.abs), example).item()
    4.0
    >>> mtt.Supervised(root=True)(mtt.Pointwise(jnp.abs), example).item()
    2.0
    """

    loss: Loss | None = None
    _: KW_ONLY
    root: bool = False

    def __post_init__(self) -> None:
        if self.loss is not None and not callable(self.loss):
            raise ValueError(
                f"loss must be a function of (prediction, target), got {describe(self.loss)}."
            )

    def __call__(
        self, model: Predictor, example: Example, key: PRNGKeyArray | None = None
    ) -> Scalar:
        """Return the loss on one example. A key turns dropout on."""
        return self._loss_of(
            predict(model, example, key), example, geometry_of(model, example.mu.dim)
        )

    @highest_precision
    def _loss_of(self, outcome: Rows | MeasurePair, example: Example, geometry: Geometry) -> Scalar:
        """Return the loss of what `predict` gave on the example, or NaN for a faulty target."""
        with written_in_jax("A loss runs", "optax has the usual ones."):
            if isinstance(outcome, Rows):
                value = self._on_rows(outcome)
            elif self.loss is None:
                default = transport_loss if example.exact else sample_loss
                value = default(*in_flat_space(geometry, *outcome))
            else:
                value = jnp.mean(self.loss(*outcome))
        return jnp.where(target_fault(outcome) == 0, value, jnp.nan)

    def _on_rows(self, rows: Rows) -> Scalar:
        if self.loss is None:
            losses = rows.each(rows.prediction.loss(rows.target), "loss(y)")
            value = jnp.dot(rows.weights, losses)
        else:
            value = weighted_loss(self.loss, rows)
        is_rooted = self.root and isinstance(rows.prediction, Numbers)
        return square_root(value) if is_rooted else value


def objective_of(objective: Objective | None, loss: Loss | None) -> Objective | None:
    """Check `fit`'s arguments `objective` and `loss`, and return the objective that they name."""
    if objective is None:
        return None if loss is None else Supervised(loss)
    if loss is not None:
        raise ValueError(
            f"Got both loss={describe(loss)} and objective={describe(objective)}. Pass one. "
            "Inside an objective, mtt.Supervised(loss)(model, example, key) gives that loss."
        )
    try:
        inspect.signature(objective).bind(None, None, None)
    except TypeError as error:
        raise ValueError(
            f"objective must work as objective(model, example, key), got {describe(objective)}: "
            f"{error}. Pass a function of (prediction, target) as loss=."
        ) from None
    return objective


class Value(NamedTuple):
    """An objective's result on one example: the loss, and any named numbers for the history."""

    loss: Scalar
    numbers: dict[str, Scalar]


def value_of(objective: Objective, model: object, example: Example, key: PRNGKeyArray) -> Value:
    """Call an objective on one example, and check what it returns."""
    if isinstance(objective, Supervised):
        returned = objective(model, example, key)  # pyright: ignore[reportArgumentType]
    else:
        with written_in_jax("An objective runs", "To see its numbers, return them by name."):
            returned = objective(model, example, key)
    match returned:
        case (loss, Mapping() as numbers):
            pass
        case _:
            loss, numbers = returned, {}
    if not _is_scalar(loss):
        raise ValueError(
            f"The objective must return a scalar loss, or (loss, {{name: number}}), got "
            f"{describe(loss)}. It sees one example: average over its queries by their weights, "
            "as in example.queries.weights @ errors."
        )
    for name, number in numbers.items():
        _check_number(name, number)
    return Value(_real(loss), {name: _real(number) for name, number in numbers.items()})


def _check_number(name: object, number: object) -> None:
    if not isinstance(name, str) or name in _RESERVED or name.startswith("validation_"):
        raise ValueError(
            f"The objective names a number {name!r}. Choose text other than "
            f"{', '.join(_RESERVED)} and validation_…, which the history keeps for itself."
        )
    if not _is_scalar(number):
        raise ValueError(
            f"The objective's {name!r} must be one real number, got {describe(number)}. "
            "Take its mean, or give each entry a name."
        )


def _is_scalar(value: object) -> bool:
    if isinstance(value, int | float):
        return True
    dtype = getattr(value, "dtype", None)
    kinds = jnp.floating, jnp.integer, bool
    is_real = dtype is not None and any(jnp.issubdtype(dtype, kind) for kind in kinds)
    return is_real and getattr(value, "shape", None) == ()


def _real(number: Any) -> Scalar:
    return jnp.asarray(number, jnp.result_type(number, jnp.float32))
