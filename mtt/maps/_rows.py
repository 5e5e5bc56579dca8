"""Flax's linear layers and layer norm, on the fused layer of `mtt.kernels`.

A layer of another class, or with settings that the fused one lacks, is simply called.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float

from mtt.kernels._layer import fuses, layer

Step = Callable[[Array], Array] | None  # what comes before a linear layer


def project(
    x: Float[Array, "m a"],
    matrix: Float[Array, "a b"],
    bias: Float[Array, " b"] | None = None,
    before: Step = None,
    widths: Sequence[int] | None = None,
) -> list[Float[Array, "m _"]]:
    """before(x) @ matrix + bias, cut into columns of the given widths."""
    if before is jax.nn.gelu:
        return layer(x, matrix, bias, before="gelu", widths=widths)
    if not (_is_plain_norm(before) and fuses(matrix.size)):
        return layer(x if before is None else before(x), matrix, bias, widths=widths)
    # The norm's scale and bias move into the matrix, which is much smaller than x.
    norm: Any = before
    shift = norm.bias[...] @ matrix + (0 if bias is None else bias)
    scaled = norm.scale[...][:, None] * matrix
    return layer(x, scaled, shift, before="standardise", epsilon=norm.epsilon, widths=widths)


def times_rows(x: Float[Array, "m a"], matrix: Float[Array, "b a"]) -> Float[Array, "m b"]:
    """x @ matrix.T, without a transposed copy of the matrix, which would outweigh a few points."""
    return jax.lax.dot_general(matrix, x, (((1,), (1,)), ((), ()))).T


def affine(linear: nnx.Linear, x: Float[Array, "m a"], before: Step = None) -> Float[Array, "m b"]:
    """linear(before(x))."""
    if not _is_plain_linear(linear):
        return linear(x if before is None else before(x))
    bias = None if linear.bias is None else linear.bias[...]
    return project(x, linear.kernel[...], bias, before)[0]


def _is_plain_linear(linear: Any) -> bool:
    return (
        type(linear) is nnx.Linear
        and linear.dot_general is jax.lax.dot_general
        and (linear.dtype, linear.precision, linear.preferred_element_type) == (None, None, None)
    )


def _is_plain_norm(norm: Any) -> bool:
    return (
        type(norm) is nnx.LayerNorm
        and norm.scale is not None
        and norm.bias is not None
        and (norm.reduction_axes, norm.feature_axes) == (-1, -1)
        and norm.dtype is None
        and norm.axis_name is None
    )
