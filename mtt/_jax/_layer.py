"""Ties a linear layer to its two derivatives, so that both passes of a gradient can use C++."""

from collections.abc import Hashable, Sequence

import jax.numpy as jnp
from jax.interpreters import ad, batching
from jaxtyping import Array

from mtt._jax._batching import Axes
from mtt._jax._linear import Tangent, instantiated, where_unknown
from mtt._jax._shortcut import Arrays, Definition, Plain, batch_plainly, with_shortcut


def define_layer(value: Definition, jvp: Definition, vjp: Definition) -> Plain:
    """Build the function f(x, matrix, bias, form=) of a layer, from its value and its derivatives.

    The layer must act on each row of x alone, and add its bias last.

    Args:
        value: The layer itself.
        jvp: (x, matrix, dx, dmatrix, dbias) ↦ the tangents of the outputs.
        vjp: (x, matrix, *cotangents) ↦ the gradients in x, the matrix and the bias.
    """
    layer = with_shortcut(value)
    push = with_shortcut(jvp)
    pull = with_shortcut(vjp)

    def differentiate(
        arrays: Arrays, tangents: Sequence[Tangent], form: Hashable
    ) -> tuple[Arrays, Arrays]:
        x, matrix, _ = arrays
        outputs = layer.bind(*arrays, form=form)
        return outputs, push.bind(x, matrix, *instantiated(tangents), form=form)

    def transpose_push(
        cotangents: Sequence[Tangent], x: Array, matrix: Array, *tangents: object, form: Hashable
    ) -> list[Array | None]:
        gradients = pull.bind(x, matrix, *instantiated(cotangents), form=form)
        return [None, None, *where_unknown(tangents, gradients)]

    def transpose_pull(
        tangents: Sequence[Tangent], x: Array, matrix: Array, *cotangents: object, form: Hashable
    ) -> list[Array | None]:
        pushed = push.bind(x, matrix, *instantiated(tangents), form=form)
        return [None, None, *where_unknown(cotangents, pushed)]

    def batch(arrays: Arrays, axes: Axes, form: Hashable) -> tuple[Arrays, list[int]]:
        x, matrix, bias = arrays
        x_axis, matrix_axis, bias_axis = axes
        if x_axis is None or matrix_axis is not None or bias_axis is not None:
            return batch_plainly(value.plain, arrays, axes, form)
        # Examples that share the parameters are just more rows.
        outputs = layer.bind(jnp.moveaxis(x, x_axis, 0), matrix, bias, form=form)
        return outputs, [0] * len(outputs)

    ad.primitive_jvps[layer] = differentiate
    ad.primitive_transposes[push] = transpose_push
    ad.primitive_transposes[pull] = transpose_pull
    batching.primitive_batchers[layer] = batch
    return layer.bind
