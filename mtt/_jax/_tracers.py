"""Tells whether a value is being traced, and which transformations are under way."""

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import find_top_trace


def is_tracer(value: object) -> bool:
    """Tell whether this value stands for an array inside `jit`, `vmap` or `grad`."""
    return isinstance(value, Tracer)


def current_trace() -> object:
    """Return what interprets operations now. Each `jit`, loop, `vmap` or `grad` has its own."""
    return find_top_trace(())


def belongs_to(tree: object, *traces: object) -> bool:
    """Tell whether every traced value in the tree comes from one of these traces."""
    tracers = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Tracer)]
    return all(any(tracer._trace is trace for trace in traces) for tracer in tracers)


def is_outermost() -> bool:
    """Tell whether no transformation is under way, so that operations run at once."""
    return type(current_trace()).__name__ == "EvalTrace"


def current_program() -> object | None:
    """Return the trace of the nearest `jit` or loop, or `None` under `grad` or `vmap` alone."""
    if is_outermost():
        return None
    return getattr(jax.lax.neg(np.float32(0)), "_trace", None)
