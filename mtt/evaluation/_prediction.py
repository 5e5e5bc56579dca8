"""`Prediction`: the interface by which a model's output says how it is scored."""

from typing import NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, Shaped

from mtt._util import AnyArray


@runtime_checkable
class Prediction(Protocol):
    """A model's output that is more than an array, such as a distribution or an interval.

    Return one from your model, and `mtt.fit` minimises its `loss`, while `mtt.evaluate` reports
    its `metrics` beside the errors of its `estimate`. `mtt.Normal` is one. This is a protocol, so
    you need not inherit from it: write any pytree, such as a `NamedTuple`, with the three methods.

    In those methods, each of the prediction's arrays has a row for each of m queries, and the
    target y has the shape of the estimate. A prediction for a whole measure is given a first axis
    of length 1. Padding rows repeat a real row, and mtt weighs the rows itself.

    A prediction may also define `aligned_with(y)`, which mtt calls first, with the target as it
    comes. It returns the prediction with a row in each array for each row of y, or raises a
    `ValueError` for a target that it cannot score.

    >>> from typing import NamedTuple
    >>> import jax
    >>> import jax.numpy as jnp
    >>> import mtt
    >>> class Poisson(NamedTuple):
    ...     log_rate: jax.Array  # (m, 1)
    ...
    ...     def estimate(self):
    ...         return jnp.exp(self.log_rate)
    ...
    ...     def loss(self, y):
    ...         return -jax.scipy.stats.poisson.logpmf(y, self.estimate()).sum(-1)
    ...
    ...     def metrics(self, y):
    ...         return {"log_likelihood": -self.loss(y)}
    >>> data = mtt.Dataset([mtt.Measure([[-1], [1]])], [3], holdout="all")
    >>> report = mtt.evaluate(lambda mu: Poisson(mu.mean()), data)
    >>> report["mean_error"], round(report["log_likelihood"], 3)
    (2.0, -2.792)
    """

    def estimate(self) -> Shaped[AnyArray, "m *d_out"]:
        """Return the best single answer at each query: numbers as floats, or an integer class."""
        ...

    def loss(self, y: Shaped[AnyArray, "m *d_out"]) -> Float[AnyArray, " m"]:
        """Return the default training loss at each query, such as the negative log-likelihood."""
        ...

    def metrics(self, y: Shaped[AnyArray, "m *d_out"]) -> dict[str, Shaped[AnyArray, " m"]]:
        """Return named values at each query, whose weighted means `mtt.evaluate` reports."""
        ...


class Numbers(NamedTuple):
    """An array that predicts numbers, and is trained by the squared error."""

    values: Float[AnyArray, "m *d_out"]

    def estimate(self) -> Float[AnyArray, "m *d_out"]:
        return self.values

    def loss(self, y: Float[AnyArray, "m *d_out"]) -> Float[Array, " m"]:
        return optax.squared_error(self.values, y).reshape(len(y), -1).mean(1)

    def metrics(self, y: Float[AnyArray, "m *d_out"]) -> dict[str, Float[AnyArray, " m"]]:
        return {}  # every estimate of numbers gets its errors measured


class Logits(NamedTuple):
    """An array that predicts classes, and is trained by the cross-entropy."""

    values: Float[AnyArray, "m classes"]

    def estimate(self) -> Int[AnyArray, " m"]:
        return self.values.argmax(-1)

    def loss(self, y: Int[AnyArray, " m"]) -> Float[Array, " m"]:
        return optax.softmax_cross_entropy_with_integer_labels(self.values, y)

    def metrics(self, y: Int[AnyArray, " m"]) -> dict[str, Shaped[AnyArray, " m"]]:
        logits = jnp.asarray(self.values, jnp.result_type(self.values, jnp.float32))
        cross_entropy = Logits(logits).loss(y)
        is_right = (self.estimate() == y) & ~jnp.isnan(cross_entropy)
        return {"accuracy": is_right, "cross_entropy": cross_entropy}


def is_float(array: AnyArray) -> bool:
    """Tell whether an array holds floats, and so no classes."""
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def are_classes(y: Shaped[AnyArray, "m *shape"], out_dim: int) -> bool:
    """Tell whether targets are classes: one integer in each row, for a model with more outputs."""
    return not is_float(y) and y.shape[1:] in [(), (1,)] and out_dim > 1
