"""The small layers that networks put around their blocks."""

from flax import nnx

from mtt._util import initial


def layer_norm(width: int, rngs: nnx.Rngs, epsilon: float = 1e-6) -> nnx.LayerNorm:
    """Return a layer norm that takes the variance in two passes, to survive a large offset."""
    return nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


def input_layer(in_dim: int, width: int, rngs: nnx.Rngs) -> nnx.Linear:
    """Return a linear layer with a large bias, so that a layer norm keeps the input's length."""
    return initial.linear(in_dim, width, rngs, bias=initial.normal(0.5))


def output_layer(width: int, out_dim: int, rngs: nnx.Rngs, zero: bool = False) -> nnx.Linear:
    """Return a linear layer that starts at zero, or else small, to make the first steps gentle."""
    return initial.linear(width, out_dim, rngs, gain=0 if zero else 0.1)
