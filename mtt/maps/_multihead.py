"""The matrices θ = (Q, K, V, W) and the sum over heads, which most kinds of attention share."""

import functools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PyTree

from mtt._util import check_counts, check_rngs, float_array, initial
from mtt.kernels import Kernel, attend, check_kernel
from mtt.maps._function import Points, Times
from mtt.maps._fusion import HeadMatrices, for_each_head, sum_over_heads
from mtt.maps._mixer import CompiledMixer
from mtt.maps._norms import RowFunction, applied
from mtt.measure import Measure


class Context(NamedTuple):
    """A measure as attention sees it: the keys, values, weights and times of its atoms."""

    keys: Float[Array, "n H k"]
    values: Float[Array, "n H d_head"]
    weights: Float[Array, " n"]
    times: Times


class MultiHead(CompiledMixer):
    """A layer x + Σₕ Wʰ headₕ, in which a subclass says what a head makes of Qʰx, Kʰy and Vʰy.

    The arguments and the parameters are described in `Attention`.
    """

    def __init__(
        self,
        token_dim: int,
        heads: int = 1,
        key_dim: int | None = None,
        value_dim: int | None = None,
        *,
        causal: bool = False,
        skip: bool = True,
        bias: bool = False,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_rngs(rngs)
        check_counts(token_dim=token_dim, heads=heads)
        share = math.ceil(token_dim / heads)
        if key_dim is None:
            key_dim = share
        if value_dim is None:
            value_dim = share
        check_counts(key_dim=key_dim, value_dim=value_dim)
        check_kernel(kernel)
        self.token_dim: int = token_dim  # pyright: ignore[reportIncompatibleVariableOverride]
        self.heads = heads
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.causal = causal
        self.skip = skip
        self.bias = bias
        self.kernel = kernel
        self.product_dtype: str | None = None  # a network's `dtype` sets it

        def matrices(rows: int, columns: int, fan_in: int) -> nnx.Param[Array]:
            draw = initial.normal(fan_in**-0.5)
            return nnx.Param(draw(rngs.params(), (heads, rows, columns), jnp.float32))

        self.Q = matrices(key_dim, token_dim, token_dim)
        self.K = matrices(key_dim, token_dim, token_dim)
        self.V = matrices(value_dim, token_dim, token_dim)
        self.W = matrices(token_dim, value_dim, heads * value_dim)
        if bias:
            self.Q_bias = nnx.Param(jnp.zeros((heads, key_dim), jnp.float32))
            self.V_bias = nnx.Param(jnp.zeros((heads, value_dim), jnp.float32))
            self.W_bias = nnx.Param(jnp.zeros(token_dim, jnp.float32))

    @classmethod
    def from_weights(
        cls,
        Q: ArrayLike,
        K: ArrayLike,
        V: ArrayLike,
        W: ArrayLike,
        *,
        causal: bool = False,
        skip: bool = True,
        kernel: Kernel | None = None,
    ) -> Self:
        """Build the layer with exactly these matrices, as for a construction from a proof.

        Args:
            Q: The heads' matrices for the queries, (H, k, d_tok).
            K: Their matrices for the keys, (H, k, d_tok).
            V: Their matrices for the values, (H, d_head, d_tok).
            W: Their matrices for the output, (H, d_tok, d_head).
            causal: Whether a query at time t sees only the atoms with time ≤ t.
            skip: Whether to add x.
            kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.

        >>> import numpy as np
        >>> import mtt
        >>> zero, one = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
        >>> add_the_mean = mtt.Attention.from_weights(zero, zero, one, one)
        >>> add_the_mean(mtt.Measure([[1], [3]]), [10]).tolist()
        [12.0]
        """
        theta = {name: float_array(x, name) for name, x in zip("QKVW", (Q, K, V, W), strict=True)}
        H, k, d_tok, d_head = _sizes_of(theta)
        build = functools.partial(cls, d_tok, H, k, d_head, causal=causal, skip=skip, kernel=kernel)
        gamma = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
        for name, matrices in theta.items():
            setattr(gamma, name, nnx.Param(matrices))
        return gamma

    def summarize(self, mu: Measure) -> PyTree:
        """Return a `Context` of the atoms' keys Kʰy and values Vʰy, with weights and times."""
        keys, values = self.project("KV", mu.points)
        return Context(keys, values, mu.weights, mu.times)

    def project(
        self, names: str, x: Points, norm: RowFunction = None
    ) -> list[Float[Array, "m H _"]]:
        """Return Mʰ norm(x) for each matrix M in `names`, such as "QKV", in one pass over x."""
        if self.product_dtype is not None:
            x, norm = applied(norm, x).astype(self.product_dtype), None
        return for_each_head([self._stack(name) for name in names], x, norm)

    def attend(
        self, queries: Float[Array, "m H k"], context: Context, times: Times
    ) -> Float[Array, "m H d_head"]:
        """Return each head's softmax average of the values, ∫ Vʰy dμₓʰ(y), for these queries."""
        keys, values, weights, key_times = context
        if not self.causal:
            times = key_times = None
        return attend(queries, keys, values, weights, times, key_times, self.kernel)

    def join_heads(
        self, x: Points, heads: Float[Array, "m H d_head"], norm: RowFunction = None
    ) -> Points:
        """Return Σₕ Wʰ headₕ, plus the layer's input norm(x) if it has a skip connection."""
        if self.product_dtype is not None:
            heads = heads.astype(self.product_dtype)
        update = sum_over_heads(self._stack("W"), heads)
        return applied(norm, x) + update if self.skip else update

    def _stack(self, name: str) -> HeadMatrices:
        """Return the matrices of this name, with their biases. The keys never have any."""
        bias = getattr(self, f"{name}_bias")[...] if self.bias and name != "K" else None
        stack = HeadMatrices(getattr(self, name)[...], bias)
        return jax.tree.map(lambda array: array.astype(self.product_dtype or array.dtype), stack)


def _sizes_of(theta: dict[str, Array]) -> tuple[int, int, int, int]:
    """Return H, k, d_tok and d_head, and refuse matrices that disagree on them."""
    shapes = [matrices.shape for matrices in theta.values()]
    if all(len(shape) == 3 for shape in shapes):
        H, k, d_tok = theta["Q"].shape
        d_head = theta["V"].shape[1]
        if shapes == [(H, k, d_tok), (H, k, d_tok), (H, d_head, d_tok), (H, d_tok, d_head)]:
            return H, k, d_tok, d_head
    got = ", ".join(f"{name} {matrices.shape}" for name, matrices in theta.items())
    raise ValueError(
        "Q and K must have shape (H, k, d_tok), V (H, d_head, d_tok) and W (H, d_tok, "
        f"d_head), got {got}."
    )
