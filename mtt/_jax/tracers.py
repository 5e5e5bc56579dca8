"""Tells a value that is being traced from one that is known."""

from jax.core import Tracer


def is_tracer(value: object) -> bool:
    """Whether this stands for an array inside `jit`, `vmap` or `grad`."""
    return isinstance(value, Tracer)
