"""Tells a value that is being traced from one that is known."""

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import find_top_trace


def is_tracer(value: object) -> bool:
    """Whether this stands for an array inside `jit`, `vmap` or `grad`."""
    return isinstance(value, Tracer)


def is_outermost() -> bool:
    """Whether no transformation is under way, so that operations run at once."""
    return type(find_top_trace(())).__name__ == "EvalTrace"


def current_program() -> object | None:
    """What records the operations: that of the nearest `jit` or loop, but no `grad` or `vmap`."""
    if is_outermost():
        return None
    return getattr(jax.lax.neg(np.float32(0)), "_trace", None)
