"""A linear layer, fused with the norm or the activation in front of it.

The layer and its two derivatives are plain functions. On a CPU, two of them have a shortcut in C++.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mtt._jax import Arrays, Attributes, Definition, define_layer, varying
from mtt.kernels._library import library
from mtt.measure import nan_if_infinite

Before = Literal["nothing", "standardise", "rms", "gelu", "gate"]

_LARGEST_MATRIX = 2**16  # entries; a larger one leaves the cache, and XLA's product is then quicker


class _Form(NamedTuple):
    """The static settings of a layer."""

    before: Before
    epsilon: float
    widths: tuple[int, ...]
    precision: str | None = None  # JAX's setting at the call, as the product is traced later


def fuses(entries: int) -> bool:
    """Tell whether a matrix with so many entries is small enough for the C++."""
    return 0 < entries <= _LARGEST_MATRIX


def layer(
    x: Float[Array, "m _"],
    matrix: Float[Array, "a b"],
    bias: Float[Array, " b"] | None = None,
    *,
    before: Before = "nothing",
    epsilon: float = 0,
    widths: Sequence[int] | None = None,
) -> list[Float[Array, "m _"]]:
    """Compute before(x) @ matrix + bias, and cut it into blocks of columns of these widths.

    Args:
        x: The rows.
        matrix: The layer's matrix.
        bias: The layer's bias. The default is zero.
        before: What to do to each row first. "standardise" is a layer norm with no parameters,
            and "rms" is that without the centring. With "gate", a row has 2a entries (u, g), and
            becomes u × silu(g).
        epsilon: The number that a norm adds to the mean square.
        widths: The number of columns in each result. The default is one result with all of them.
    """
    if bias is None:
        bias = _zero_bias(matrix)
    dtype = jnp.result_type(x, matrix, bias)
    arrays = varying([array.astype(dtype) for array in (x, matrix, bias)])
    precision = jax.default_matmul_precision.value
    form = _Form(before, float(epsilon), tuple(widths or matrix.shape[1:]), precision)
    return list(_layer(*arrays, form=form))


def _apply(x: Array, matrix: Array, bias: Array, *, form: _Form) -> Arrays:
    """Compute the layer in plain JAX."""
    z = _before(x, form)
    *cuts, _ = itertools.accumulate(form.widths)
    with jax.default_matmul_precision(form.precision):
        return jnp.split(z @ matrix + bias, cuts, axis=-1)


def _before(x: Array, form: _Form) -> Array:
    """Apply the step that comes before the product."""
    if form.before == "gelu":
        return jax.nn.gelu(x)
    if form.before == "standardise":
        return _standardise(x, form.epsilon)
    if form.before == "rms":
        return _by_root_mean_square(x, form.epsilon)
    if form.before == "gate":
        values, gates = jnp.split(x, 2, axis=-1)
        return values * jax.nn.silu(gates)
    return x


def _standardise(x: Float[Array, "m a"], epsilon: float) -> Float[Array, "m a"]:
    """Compute (x − mean) / √(variance + ε) in each row."""
    # The squares of half-precision numbers overflow too soon.
    precise = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    variance = precise.var(-1, keepdims=True)  # in two passes, to survive a large offset
    variance = nan_if_infinite(variance)
    return jax.nn.standardize(precise, variance=variance, epsilon=epsilon).astype(x.dtype)


def _by_root_mean_square(x: Float[Array, "m a"], epsilon: float) -> Float[Array, "m a"]:
    """Compute x / √(mean(x²) + ε) in each row."""
    precise = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    mean_square = nan_if_infinite((precise * precise).mean(-1, keepdims=True))
    return (precise * jax.lax.rsqrt(mean_square + epsilon)).astype(x.dtype)


def _zero_bias(matrix: Float[Array, "a b"]) -> Float[Array, " b"]:
    """Return a bias of zeros that suits the matrix."""
    return jnp.zeros_like(matrix, shape=matrix.shape[1])


def _push(x: Array, matrix: Array, dx: Array, dmatrix: Array, db: Array, *, form: _Form) -> Arrays:
    """Compute the tangents of the outputs, which do not depend on the bias."""
    apply = functools.partial(_apply, form=form)
    _, tangents = jax.jvp(apply, (x, matrix, jnp.zeros_like(db)), (dx, dmatrix, db))
    return tangents


def _pull(x: Array, matrix: Array, *cotangents: Array, form: _Form) -> Arrays:
    """Compute the gradients in x, the matrix and the bias."""
    apply = functools.partial(_apply, form=form)
    _, pullback = jax.vjp(apply, x, matrix, _zero_bias(matrix))
    return pullback(list(cotangents))


def _pull_afresh(x: Array, matrix: Array, *cotangents: Array, form: _Form) -> Arrays:
    """Like `_pull`, but compute the step before the product again, to save its memory.

    XLA would store that, to compute it only once. On a CPU it sees through a barrier, but not into
    a branch. The other branch is for a matrix of NaNs, whose gradients are of no use. The sums over
    the rows stay outside: devices may start the exchanges of two branches in different orders.
    """

    def by_rows() -> tuple[Array, Array]:
        dx, _, _ = _pull(x, matrix, *cotangents, form=form)
        return dx, _before(x, form)

    def nans() -> tuple[Array, Array]:
        return jnp.full_like(x, jnp.nan), jnp.full_like(x[..., : len(matrix)], jnp.nan)

    if form.before == "nothing":
        return _pull(x, matrix, *cotangents, form=form)
    dx, z = jax.lax.cond(jnp.isnan(matrix).all(), nans, by_rows)
    _, dmatrix, dbias = _pull(z, matrix, *cotangents, form=form._replace(before="nothing"))
    return dx, dmatrix, dbias


def _shortcut(x: Array, matrix: Array, *_: Array, form: _Form) -> Attributes | None:
    """Return the attributes of the call to C++, or `None` if it does not suit these arrays."""
    suits = x.dtype == jnp.float32 and x.size > 0 and fuses(matrix.size)
    if not suits or library().problem:
        return None
    return {
        "instruction_set": library().instruction_sets[0],
        "before": form.before,
        "epsilon": np.float32(form.epsilon),
    }


_layer = define_layer(
    value=Definition("mtt_layer_forward", _apply, _shortcut),
    jvp=Definition("mtt_layer_tangent", _push),
    vjp=Definition("mtt_layer_backward", _pull, _shortcut, split_on_cpu=_pull_afresh),
)
