"""What `fit` minimises: a number for each example."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, final

import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from mtt._jax import unrounded
from mtt._util import describe, written_in_jax
from mtt.evaluation import Measures, Predictor, Rows, run, target_fault
from mtt.tasks import Example
from mtt.training._measure_losses import Scalar, sample_loss, transport_loss
from mtt.training._row_losses import Loss, mean_over_queries

# (model, example, key) ↦ loss, or (loss, numbers by name). Each names its own kind of model.
Objective = Callable[[Any, Example, PRNGKeyArray], ArrayLike | tuple[ArrayLike, Mapping[str, Any]]]

_RESERVED = "loss", "gradient_norm", "update_norm", "step"


@final
@dataclass(frozen=True)
class Supervised:
    """The objective that `fit` has by default: a loss between the prediction and the target.

    It runs the model under the example's condition. Call it from an objective of your own to add
    to it. A class that the model has no output for gives NaN.

    Args:
        loss: `loss(prediction, target)`, on one example's two measures, or on its rows (m, d′).
            With error bars, the prediction is a `Normal` of such rows.
            A result with a value for each row is averaged by the queries' weights. These count
            in a mean or a sum over the rows too, and a loss gets them if it has a parameter
            `weights`. The default is the squared error for numbers, −log p for a `Normal` and the
            cross-entropy for classes. For a measure that may be a sample it is the energy
            distance. For an exact one it is W₂² on a line, and otherwise the Sinkhorn divergence.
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
        """The loss on one example. A key turns dropout on."""
        return self._loss_of(run(model, example, key), example)

    @unrounded
    def _loss_of(self, outcome: Rows | Measures, example: Example) -> Scalar:
        with written_in_jax("A loss runs", "optax has the usual ones."):
            if isinstance(outcome, Measures):
                default = transport_loss if example._form.y_is_exact else sample_loss
                value = jnp.mean((self.loss or default)(*outcome))
            else:
                value = mean_over_queries(self.loss, outcome)
                if self.root and not outcome.classes and outcome.deviation is None:
                    value = _root(value)
        return jnp.where(target_fault(outcome) == 0, value, jnp.nan)


def _root(value: Scalar) -> Scalar:
    """With the slope 0 at 0, which an example that is answered exactly reaches."""
    is_zero = value == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, value)))


def objective_of(objective: Objective | None, loss: Loss | None) -> Objective | None:
    """From `fit`'s two arguments, if either is given."""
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
    """What an objective returned."""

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
