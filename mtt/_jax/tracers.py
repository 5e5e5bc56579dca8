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


def is_staged() -> bool:
    """Whether operations go into a program: under `jit`, but not `grad` or `vmap` alone."""
    return not is_outermost() and is_tracer(jax.lax.neg(np.float32(0)))
