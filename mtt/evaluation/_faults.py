"""Finds what is wrong with an example.

Under `jit` no check of a value can raise an error. So each check here returns a code, which the
host turns into a message as `FAULTS[code]`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from mtt._util import AnyArray
from mtt.evaluation._outcome import MeasurePair, Rows
from mtt.evaluation._prediction import Logits
from mtt.measure import Measure, sanitised
from mtt.tasks import Example, is_measure

Code = Int[Array, ""]

# A later fault can cause an earlier one, so the largest code is the one to report.
FAULTS = (
    None,
    "has a class outside 0 to out_dim − 1, so number the classes from 0, or raise out_dim",
    "has a non-finite point or target",
    "has a condition that is not finite",
    "has a weight that is negative or not finite, or only weights of zero",
)
_CLASS, _POINT, _CONDITION, _WEIGHT = range(1, 5)


def measure_fault(example: Example) -> Code:
    """Check the points and the weights of the queries, and of every measure in the example."""
    parts = jax.tree.leaves((example.mu, example.queries, example.y, example.given), is_measure)
    measures = [part for part in parts if isinstance(part, Measure)]
    points = [_unless(jnp.isfinite(sanitised(mu).points), _POINT) for mu in measures]
    weights = [_unless(mu.weights >= 0, _WEIGHT) for mu in measures]
    return jnp.stack(points + weights).max()


def array_fault(example: Example) -> Code:
    """Check that the arrays in the target and the condition are finite.

    A user's objective may expect NaN there, so training asks this only if its loss is not finite.
    """
    codes = [jnp.array(0)]
    for tree, code in ((example.y, _POINT), (example.given, _CONDITION)):
        arrays = [x for x in jax.tree.leaves(tree, is_measure) if not isinstance(x, Measure)]
        codes += [_unless(jnp.isfinite(array), code) for array in arrays]
    return jnp.stack(codes).max()


def target_fault(outcome: Rows | MeasurePair) -> Code:
    """Check that the target is finite, and that the model has an output for each class in it."""
    if isinstance(outcome, MeasurePair):
        return jnp.array(0)
    if isinstance(outcome.prediction, Logits):
        count = outcome.prediction.values.shape[-1]
        return _unless((outcome.target >= 0) & (outcome.target < count), _CLASS)
    return _unless(jnp.isfinite(outcome.target), _POINT)


def _unless(is_fine: Bool[AnyArray, "..."], code: int) -> Code:
    return jnp.where(is_fine.all(), 0, code)


def refusal(call: Callable[[], object]) -> str | None:
    """Repeat outside `jit` a call that gave NaN inside it, and return the text of its `ValueError`.

    A model or a loss that checks values, as an embedding checks its ids, can raise only where the
    values are concrete. The result is `None` if nothing is refused.
    """
    try:
        call()
    except ValueError as error:
        return str(error)
    return None
