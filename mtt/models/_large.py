"""What lets a larger network fit on a device: layers in bfloat16, and blocks that are run again."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from mtt._jax import anywhere
from mtt._util import describe
from mtt.maps import Conditioned, Function, InContextMap, MultiHead, Points, Times, query_function
from mtt.measure import Measure
from mtt.models._residual import Key


def dtype_name(dtype: DTypeLike | None) -> str | None:
    """Return "bfloat16" or `None`, which a saved model can hold, and refuse any other type."""
    name = getattr(dtype, "__name__", str(dtype))
    if dtype is None or name == "float32":
        return None
    if name == "bfloat16":
        return name
    raise ValueError(
        f"dtype must be jnp.bfloat16 or None, got {describe(dtype)}. Gradients underflow in "
        "float16, and for float64 it is enough to set jax_enable_x64."
    )


def compute_in(dtype: str, blocks: nnx.Module) -> None:
    """Make the blocks' linear maps round their factors and their results to this type."""
    for _, part in nnx.iter_modules(blocks):
        if isinstance(part, nnx.Linear) and part.dtype is None:
            part.dtype = dtype
        elif isinstance(part, MultiHead):
            part.product_dtype = dtype


def rematerialised(block: InContextMap, mu: Measure, key: Key) -> Conditioned:
    """Condition the block, and keep only its input for the gradient, which runs it again."""

    def push(points: Points) -> Points:
        _, nu = block.condition_after(None, mu.with_points(points), key)
        return nu.points

    f, _ = block.condition_after(None, mu, key)  # XLA keeps just the work that queries need
    return query_function(_answer, mu.dim, f), mu.with_points(_run_again(push, mu.points))


def _answer(f: Function, x: Points, times: Times) -> Points:
    return _run_again(lambda x: f(x, times), x)


def _run_again(f: Callable[[Points], Points], x: Points) -> Points:
    """Return f(x), with a gradient that computes f a second time."""
    f = jax.checkpoint(f)
    if jax.default_backend() != "cpu":
        return f(x)
    # On a CPU, XLA would start all the second runs early, and so save nothing. But it cannot move
    # work out of a branch. The other branch is for an input that holds nothing but NaN.
    dtype = jax.eval_shape(f, x).dtype
    return jax.lax.cond(anywhere(~jnp.isnan(x)), f, lambda x: x.astype(dtype), x)
