"""Lets `attention_weights` see the matrices of attention, which no kernel ever stores."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._jax import highest_precision
from mtt.kernels._softmax import clean, logits, peak, quotient, tilt
from mtt.kernels._types import Inputs

Matrix = Float[Array, "*batch m H n"]

_RECORDED: contextvars.ContextVar[list[Matrix] | None] = contextvars.ContextVar(
    "recorded", default=None
)


@contextlib.contextmanager
def recording(into: list[Matrix] | None) -> Iterator[None]:
    """Within the block, append each matrix of attention to this list. `None` pauses that.

    Turn `jit` off around it, or the arrays could not leave the compiled functions that make them.
    """
    token = _RECORDED.set(into)
    try:
        yield
    finally:
        _RECORDED.reset(token)


def is_recording() -> bool:
    """Tell whether anyone wants the matrices of attention."""
    return _RECORDED.get() is not None


def record(matrix: Matrix) -> None:
    """Hand over the matrix of one layer. There must be a recording."""
    matrices = _RECORDED.get()
    assert matrices is not None
    matrices.append(matrix)


@highest_precision
def attention_matrix(inputs: Inputs, space: int) -> Matrix:
    """Return the share that each key has in each query's average. It is 0 if none is visible."""
    q, k, v, w, times = inputs
    k, _ = clean(k, v, w, times)
    s = logits(q, k, times, space)
    w = w[..., None, None, :]
    p = tilt(s, w, peak(s, w))
    return jnp.swapaxes(quotient(p, p.sum(-1, keepdims=True)), -3, -2)
