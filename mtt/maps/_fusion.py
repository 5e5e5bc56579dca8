"""Linear maps that are fused with the norm or the activation before them.

This file is only about speed. Each function equals the plain formula in its docstring, and falls
back on that for a layer of another class, or with settings that the fused kernel lacks.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mtt._util import is_symbolic
from mtt.kernels import fuses, layer
from mtt.maps._norms import LARGEST_TOKEN, RowFunction, SoftNorm, applied


class HeadMatrices(NamedTuple):
    """One matrix for each head, such as Qʰ, and their biases if they have any."""

    matrices: Float[Array, "H rows columns"]
    bias: Float[Array, "..."] | None


def affine(
    linear: nnx.Linear, x: Float[Array, "m a"], before: RowFunction = None
) -> Float[Array, "m b"]:
    """Return linear(before(x))."""
    if not _is_plain_linear(linear):
        return linear(applied(before, x))
    bias = None if linear.bias is None else linear.bias[...]
    (y,) = _product(x, linear.kernel[...], bias, before)
    return y


def affines(
    linears: Sequence[nnx.Linear], x: Float[Array, "m a"], before: RowFunction = None
) -> list[Float[Array, "m _"]]:
    """Return linear(before(x)) for each layer, in one pass over x if the matrices are small."""
    if not _can_join(linears):
        x = applied(before, x)
        return [affine(linear, x) for linear in linears]
    widths = [linear.kernel[...].shape[1] for linear in linears]
    return _product(x, *_joined(linears), before, widths)


def gated(
    up: nnx.Linear, gate: nnx.Linear, down: nnx.Linear, x: Float[Array, "m a"], before: RowFunction
) -> Float[Array, "m b"]:
    """Return down(up(h) × silu(gate(h))), where h = before(x)."""
    if not (_can_join([up, gate]) and _can_join([down])):
        values, gates = affines([up, gate], x, before)
        return affine(down, values * jax.nn.silu(gates))
    (values_and_gates,) = _product(x, *_joined([up, gate]), before)
    (y,) = layer(values_and_gates, *_joined([down]), before="gate")
    return y


def _can_join(linears: Sequence[nnx.Linear]) -> bool:
    """Tell whether the fused kernel can take these layers as one."""
    plain = all(map(_is_plain_linear, linears))
    return plain and fuses(sum(linear.kernel[...].size for linear in linears))


def _joined(linears: Sequence[nnx.Linear]) -> tuple[Float[Array, "a b"], Float[Array, " b"]]:
    """Return the layers' matrices side by side, and their biases likewise."""
    matrices = [linear.kernel[...] for linear in linears]
    biases = [
        jnp.zeros_like(matrix[0]) if linear.bias is None else linear.bias[...]
        for linear, matrix in zip(linears, matrices, strict=True)
    ]
    return jnp.hstack(matrices), jnp.hstack(biases)


def for_each_head(
    stacks: Sequence[HeadMatrices], x: Float[Array, "m d"], before: RowFunction = None
) -> list[Float[Array, "m H _"]]:
    """Return Mʰ before(x) + bʰ for each stack M, in one pass over x if the matrices are small."""
    heads, _, dim = stacks[0].matrices.shape
    matrices = [stack.matrices.reshape(-1, dim) for stack in stacks]
    widths = [len(matrix) for matrix in matrices]
    biases = [_flat_bias(stack, width) for stack, width in zip(stacks, widths, strict=True)]
    if fuses(sum(widths) * dim):
        has_bias = any(stack.bias is not None for stack in stacks)
        bias = jnp.concatenate(biases) if has_bias else None
        products = _product(x, jnp.concatenate(matrices).T, bias, before, widths)
    else:
        x = applied(before, x)
        products = [times_rows(x, M) + b for M, b in zip(matrices, biases, strict=True)]
    return [y.reshape(x.shape[0], heads, y.shape[1] // heads) for y in products]


def sum_over_heads(stack: HeadMatrices, z: Float[Array, "m H d_head"]) -> Float[Array, "m d"]:
    """Return Σₕ Wʰ zʰ + b."""
    W, bias = stack
    _, dim, head_dim = W.shape
    m = z.shape[0]
    has_few_rows = not is_symbolic(m) and m < head_dim // 2
    if has_few_rows and not fuses(W.size):  # less work than rearranging W
        y = jax.vmap(times_rows, (1, 0))(z, W).sum(0)
        return y if bias is None else y + bias
    W = W.swapaxes(1, 2).reshape(-1, dim)
    (y,) = _product(z.reshape(m, len(W)), W, bias)
    return y


def times_rows(x: Float[Array, "m a"], matrix: Float[Array, "b a"]) -> Float[Array, "m b"]:
    """Return x @ matrix.T, with no transposed copy, which for few points is most of the work."""
    return jax.lax.dot_general(matrix, x, (((1,), (1,)), ((), ()))).T


def _flat_bias(stack: HeadMatrices, width: int) -> Float[Array, " width"]:
    """Return the biases of all heads as one vector, which is zero if there are none."""
    if stack.bias is None:
        return jnp.zeros_like(stack.matrices, shape=width)
    return stack.bias.ravel()


def _product(
    x: Float[Array, "m a"],
    matrix: Float[Array, "a b"],
    bias: Float[Array, " b"] | None = None,
    before: RowFunction = None,
    widths: Sequence[int] | None = None,
) -> list[Float[Array, "m _"]]:
    """Return before(x) @ matrix + bias, cut into columns of the given widths."""
    if before is jax.nn.gelu:
        return layer(x, matrix, bias, before="gelu", widths=widths)
    if isinstance(before, SoftNorm) and fuses(matrix.size):
        # It is x / √(mean(x²) + c²) times c, and that factor moves into the matrix.
        scaled = LARGEST_TOKEN * matrix
        return layer(x, scaled, bias, before="rms", epsilon=LARGEST_TOKEN**2, widths=widths)
    if _is_plain_norm(before) and fuses(matrix.size):
        # The norm's scale and bias move into the matrix, which is much smaller than x.
        assert before.scale is not None
        assert before.bias is not None
        shift = before.bias[...] @ matrix + (0 if bias is None else bias)
        scaled = before.scale[...][:, None] * matrix
        return layer(x, scaled, shift, before="standardise", epsilon=before.epsilon, widths=widths)
    return layer(applied(before, x), matrix, bias, widths=widths)


def _is_plain_linear(linear: object) -> bool:
    """Tell whether a layer computes just x @ kernel + bias, at the default precision."""
    return (
        type(linear) is nnx.Linear
        and linear.dot_general is jax.lax.dot_general
        and (linear.dtype, linear.precision, linear.preferred_element_type) == (None, None, None)
    )


def _is_plain_norm(norm: object) -> TypeGuard[nnx.LayerNorm]:
    """Tell whether this is a layer norm over the last axis, with a scale and a bias."""
    return (
        type(norm) is nnx.LayerNorm
        and norm.scale is not None
        and norm.bias is not None
        and (norm.reduction_axes, norm.feature_axes) == (-1, -1)
        and norm.dtype is None
        and norm.axis_name is None
    )
