"""What the networks on measures and those on sequences share."""

from collections.abc import Callable

from flax import nnx

from mtt._util import initial
from mtt.maps import Points, Step, applied

Sublayer = Callable[[Step, Points], Points]  # (norm, x) ↦ f(norm(x)), so that f can fuse the norm


def residual(f: Sublayer, norm: nnx.LayerNorm, x: Points, norm_first: bool = True) -> Points:
    """The rule of every block: x + f(norm(x)), or else norm(x + f(x))."""
    if norm_first:
        return x + f(norm, x)
    return applied(norm, x + f(None, x))


def layer_norm(width: int, rngs: nnx.Rngs, epsilon: float = 1e-6) -> nnx.LayerNorm:
    """Layer norm with the two-pass variance, which survives a large common offset."""
    return nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


def input_layer(in_dim: int, width: int, rngs: nnx.Rngs) -> nnx.Linear:
    """It has a large bias, without which the first layer norm would erase the input's length."""
    return initial.linear(in_dim, width, rngs, bias=initial.normal(0.5))


def output_layer(width: int, out_dim: int, rngs: nnx.Rngs, zero: bool = False) -> nnx.Linear:
    """It starts small, which makes the first steps gentle, or else at `zero`."""
    start = initial.normal(0 if zero else 0.1 * width**-0.5)
    return initial.linear(width, out_dim, rngs, matrix=start)
