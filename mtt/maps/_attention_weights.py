"""`attention_weights`: where each head of a model looks."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mtt._util import describe, float_array
from mtt.kernels import recording
from mtt.maps._base import InContextMap, condition
from mtt.maps._function import Times
from mtt.maps._model import Model
from mtt.measure import Measure, check_measure, columns_of, jit, rows_as_atoms, time_of_each

Matrix = Float[Array, "m H n"]


def attention_weights(
    model: Model,
    mu: Measure,
    x: ArrayLike | Measure | None = None,
    *,
    times: ArrayLike | None = None,
) -> list[Matrix]:
    """Compute how much each head of each layer attends to each atom of the context.

    A head's output at a query is Σⱼ aⱼ vⱼ, for the values vⱼ of the atoms. These are the aⱼ. For
    softmax attention with the logits sⱼ they are wⱼ exp(sⱼ), scaled to sum to 1. So they include
    the atoms' own weights, and are 0 for a dead atom, and for one in a causal query's future.

    Sigmoid attention has aⱼ = wⱼ σ(sⱼ), which sum to less than 1. Pooling has aⱼ = wⱼ. Through
    inducing atoms, they are the product of the two stages. For a mixer of your own, see
    `Mixer.attention_weights`. All m × H × n numbers are held, so ask for few queries at a time.

    Args:
        model: An in-context map, or a head on one. Any other model is called as `model(mu)`, or as
            `model(mu, x)`, and each attention that it runs is returned.
        mu: The context.
        x: The queries, as an array (m, d) or as a measure. The default is the atoms of μ.
        times: One time for all the queries in an array, or one for each. A causal map needs them.

    Returns:
        An array of shape (m, H, n) for each layer of attention, in the order in which they act.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> model = mtt.GeometricTransformer(2, 1, width=8, depth=2, heads=4, rngs=nnx.Rngs(0))
    >>> layers = mtt.attention_weights(model, mtt.Measure(np.eye(2)), np.zeros((3, 2)))
    >>> [weights.shape for weights in layers]
    [(3, 4, 2), (3, 4, 2)]
    """
    if not isinstance(model, Model):
        raise ValueError(f"model must be one of mtt's models, got {describe(model)}.")
    check_measure(mu)
    if not isinstance(model, InContextMap) or not model.is_pushforward():
        model = getattr(model, "body", model)
    if x is None or isinstance(x, Measure):
        if times is not None:
            raise ValueError("times is for queries in an array x. A measure has its own.")
        if x is not None:
            check_measure(x, "x")
        return _recorded(model, mu, x, True)
    rows = float_array(x, "x")
    if rows.ndim not in (1, 2):
        raise ValueError(f"x must have shape (m, d) or (d,), got {rows.shape}.")
    queries = rows_as_atoms(jnp.atleast_2d(rows), time_of_each(rows, times))
    return _recorded(model, mu, queries, False)


@jit
def _recorded(model: Model, mu: Measure, queries: Measure | None, whole: bool) -> list[Matrix]:
    """Run the model and record it. `whole` says whether its call takes the queries as a measure."""
    matrices: list[Matrix] = []
    with jax.disable_jit():
        if isinstance(model, InContextMap):
            with recording([]):  # the atoms' own attention, which is not asked for
                f, _ = condition(model, mu, None)
            rows, times = _rows_and_times(columns_of(f).width, mu, queries)
            with recording(matrices):
                f(rows, times)
        else:
            arguments = [] if queries is None else [queries if whole else queries.points]
            with recording(matrices):
                cast(Callable[..., object], model)(mu, *arguments)
    return matrices


def _rows_and_times(width: int, mu: Measure, queries: Measure | None) -> tuple[Array, Times]:
    if queries is None:
        return mu.points[:, :width], mu.times
    return queries.points, queries.times
