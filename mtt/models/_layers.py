"""Flax's layers, set up as the networks on measures and those on sequences both need them."""

from flax import nnx


def layer_norm(width: int, rngs: nnx.Rngs, epsilon: float = 1e-6) -> nnx.LayerNorm:
    """Layer norm with the two-pass variance, which survives a large common offset."""
    return nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


def input_layer(in_dim: int, width: int, rngs: nnx.Rngs) -> nnx.Linear:
    """It has a large bias, without which the first layer norm would erase the input's length."""
    return nnx.Linear(in_dim, width, bias_init=nnx.initializers.normal(0.5), rngs=rngs)


def output_layer(width: int, out_dim: int, rngs: nnx.Rngs, zero: bool = False) -> nnx.Linear:
    """It starts small, which makes the first steps gentle, or else at `zero`."""
    start = nnx.initializers.normal(0 if zero else 0.1 * width**-0.5)
    return nnx.Linear(width, out_dim, kernel_init=start, rngs=rngs)
