"""Γ_θ."""

import math
from collections.abc import Callable
from typing import NamedTuple, final

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._util.checks import check_counts, check_rngs, float_array
from mtt.kernels import Kernel, attend
from mtt.kernels._kernel import check_kernel
from mtt.maps._base import Conditioned
from mtt.maps._function import Points, Times, query_function
from mtt.maps._fusion import HeadMatrices, Step, for_each_head, sum_over_heads
from mtt.maps._mixer import Mixer, check_query_times, checked_context
from mtt.measure import Measure


class Context(NamedTuple):
    """All that attention needs of a measure."""

    keys: Float[Array, "n H k"]
    values: Float[Array, "n H d_head"]
    weights: Float[Array, " n"]
    times: Times


@final
class Attention(Mixer):
    """Γ_θ(μ, x) = x + Σₕ Wʰ ∫ Vʰy dμₓʰ(y), where dμₓʰ(y) ∝ exp(⟨Qʰx, Kʰy⟩/√k) dμ(y).

    The parameters are `Q` and `K` (H, k, d_tok), `V` (H, d_head, d_tok) and `W` (H, d_tok, d_head).

    Args:
        token_dim: d_tok.
        heads: H.
        key_dim: k. The default is d_tok / H, rounded up.
        value_dim: d_head, with the same default.
        causal: Whether a query at time t sees only the atoms with time ≤ t.
        skip: Whether to add x.
        bias: Whether to add `Q_bias` (H, k) to the queries, `V_bias` (H, d_head) to the values and
            `W_bias` (d_tok,) to the output. A bias on the keys would cancel in the softmax.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    >>> gamma = mtt.Attention(3, heads=2, key_dim=1, value_dim=5, rngs=nnx.Rngs(0))
    >>> gamma(mtt.Measure(np.eye(3)), np.zeros((7, 3))).shape
    (7, 3)
    """

    bias = False  # not set on a plain layer, which so equals one that an older mtt pickled
    _watcher: Callable[[Array, Context, Times], None] | None = None  # sees what is attended to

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
        self.kernel = kernel

        def matrices(rows: int, columns: int, fan_in: int) -> nnx.Param[Array]:
            draw = nnx.initializers.normal(fan_in**-0.5)
            return nnx.Param(draw(rngs.params(), (heads, rows, columns), jnp.float32))

        self.Q = matrices(key_dim, token_dim, token_dim)
        self.K = matrices(key_dim, token_dim, token_dim)
        self.V = matrices(value_dim, token_dim, token_dim)
        self.W = matrices(token_dim, value_dim, heads * value_dim)
        if bias:
            self.bias = True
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
    ) -> "Attention":
        """Γ_θ with exactly these matrices.

        Args:
            Q: Each head's matrix for the queries, (H, k, d_tok).
            K: For the keys, (H, k, d_tok).
            V: For the values, (H, d_head, d_tok).
            W: For the output, (H, d_tok, d_head).
            causal: Whether a query at time t sees only the atoms with time ≤ t.
            skip: Whether to add x.
            kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.

        >>> zero, one = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
        >>> add_the_mean = mtt.Attention.from_weights(zero, zero, one, one)
        >>> add_the_mean(mtt.Measure([[1], [3]]), [10]).tolist()
        [12.0]
        """
        theta = {name: float_array(x, name) for name, x in zip("QKVW", (Q, K, V, W), strict=True)}
        H, k, d_tok, d_head = _sizes_of(theta)
        gamma = nnx.eval_shape(
            lambda: cls(
                d_tok, H, k, d_head, causal=causal, skip=skip, kernel=kernel, rngs=nnx.Rngs(0)
            )
        )
        for name, matrices in theta.items():
            setattr(gamma, name, nnx.Param(matrices))
        return gamma

    def summarize(self, mu: Measure) -> Context:
        """The keys Kʰy and the values Vʰy of the atoms, with their weights and times."""
        keys, values = self._project("KV", mu.points)
        return Context(keys, values, mu.weights, mu.times)

    def answer(self, summary: Context, x: Points, times: Times = None) -> Points:
        """Γ_θ(μ, x)."""
        return fused_answer(self, None, summary, x, times)

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """As for any mixer, but with one pass over the atoms for Q, K and V."""
        return fused_condition(self, mu, None)

    def _gamma(self, x: Points, q: Float[Array, "m H k"], context: Context, times: Times) -> Points:
        """Γ_θ(μ, x) = x + Σₕ Wʰ ∫ Vʰy dμₓʰ(y), given qʰ = Qʰx."""
        integrals = self._integrals(q, context, times)
        y = sum_over_heads(self._stack("W"), integrals)
        return x + y if self.skip else y

    def _integrals(
        self, q: Float[Array, "m H k"], context: Context, times: Times
    ) -> Float[Array, "m H d_head"]:
        """∫ Vʰy dμₓʰ(y), where dμₓʰ(y) ∝ exp(⟨qʰ, Kʰy⟩/√k) dμ(y)."""
        if not self.causal:
            context = context._replace(times=None)
            times = None
        if self._watcher:
            self._watcher(q, context, times)
        keys, values, weights, key_times = context
        return attend(q, keys, values, weights, times, key_times, self.kernel)

    def _project(self, names: str, x: Points, norm: Step = None) -> list[Float[Array, "m H _"]]:
        """Mʰ norm(x), for each M that is named among Q, K and V."""
        return for_each_head([self._stack(name) for name in names], x, norm)

    def _stack(self, name: str) -> HeadMatrices:
        matrices = getattr(self, name)[...]
        if self.bias and name != "K":
            return HeadMatrices(matrices, getattr(self, f"{name}_bias")[...])
        return HeadMatrices(matrices, None)


def fused_condition(gamma: Attention, mu: Measure, norm: Step) -> Conditioned:
    """Condition Γ_θ, with a norm on the way into Q, K and V whose output is never stored."""
    mu = checked_context(gamma, mu)
    queries, keys, values = gamma._project("QKV", mu.points, norm)
    context = Context(keys, values, mu.weights, mu.times)
    f = query_function(fused_answer, mu.dim, gamma, norm, context)
    return f, mu.with_points(gamma._gamma(mu.points, queries, context, mu.times))


def fused_answer(gamma: Attention, norm: Step, context: Context, x: Points, times: Times) -> Points:
    """Γ_θ(μ, x), with a norm on the way into Q."""
    check_query_times(gamma, times)
    (queries,) = gamma._project("Q", x, norm)
    return gamma._gamma(x, queries, context, times)


def _sizes_of(theta: dict[str, Array]) -> tuple[int, int, int, int]:
    """H, k, d_tok and d_head, from matrices that must agree on them."""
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
