"""What is wrong with an example. Under `jit` no check can raise, so each gives a code instead."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Int, PyTree

from mtt._util import AnyArray
from mtt.evaluation._outcome import Measures, Rows
from mtt.maps import Flow
from mtt.measure import Measure, sanitised
from mtt.sequence import Embedding
from mtt.tasks import Example, is_measure

Code = Int[Array, ""]

# A later fault can cause an earlier one, so the last is the one to name.
FAULTS = (
    None,
    "has a class outside 0 to out_dim − 1, so number the classes from 0, or raise out_dim",
    "has a non-finite point or target",
    "has a condition that is not finite",
    "has a weight that is negative or not finite, or only weights of zero",
)
_CLASS, _POINT, _CONDITION, _WEIGHT = range(1, 5)


def measure_fault(example: Example) -> Code:
    """A fault in any of the example's measures or queries, as an index into `FAULTS`."""
    parts = jax.tree.leaves((example.mu, example.queries, example.y, example.given), is_measure)
    measures = [part for part in parts if isinstance(part, Measure)]
    points = [_unless(jnp.isfinite(sanitised(mu).points), _POINT) for mu in measures]
    weights = [_unless(mu.weights >= 0, _WEIGHT) for mu in measures]
    return jnp.stack(points + weights).max()


def array_fault(example: Example) -> Code:
    """A number that is not finite in the target or the condition. An objective may expect one."""
    codes = [jnp.array(0)]
    for tree, code in ((example.y, _POINT), (example.given, _CONDITION)):
        arrays = [x for x in jax.tree.leaves(tree, is_measure) if not isinstance(x, Measure)]
        codes += [_unless(jnp.isfinite(array), code) for array in arrays]
    return jnp.stack(codes).max()


def target_fault(outcome: Rows | Measures) -> Code:
    """A target that the prediction cannot be compared with."""
    if isinstance(outcome, Measures):
        return jnp.array(0)
    if outcome.classes:
        count = outcome.prediction.shape[-1]
        return _unless((outcome.target >= 0) & (outcome.target < count), _CLASS)
    return _unless(jnp.isfinite(outcome.target), _POINT)


def _unless(fine: Bool[AnyArray, "..."], code: int) -> Code:
    return jnp.where(fine.all(), 0, code)


def refusal(model: object, call: Callable[[], PyTree]) -> str | None:
    """Why the model refuses a call outside `jit`, if it does. Inside, it could only return NaN."""
    parts = nnx.iter_modules(model) if isinstance(model, nnx.Module) else ()
    if not any(isinstance(part, Embedding | Flow) for _, part in parts):
        return None  # nothing else refuses values, and running a model outside jit is slow
    try:
        call()
    except ValueError as error:
        return str(error)
    return None
