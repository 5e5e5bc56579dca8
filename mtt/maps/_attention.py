"""Γ_θ."""

from collections.abc import Callable
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._util.checks import check_counts, check_rngs, float_array
from mtt.kernels import Kernel, attend
from mtt.kernels._kernel import check_kernel
from mtt.kernels._layer import fuses
from mtt.maps._base import Conditioned, InContextMap, Points, Times, as_context, query_function
from mtt.maps._rows import Step, project, times_rows
from mtt.measure import Measure


class Context(NamedTuple):
    """All that attention needs of a measure."""

    keys: Float[Array, "n H k"]
    values: Float[Array, "n H d_head"]
    weights: Float[Array, " n"]
    times: Times


@final
class Attention(InContextMap):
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
        share = -(-token_dim // heads)
        key_dim = share if key_dim is None else key_dim
        value_dim = share if value_dim is None else value_dim
        check_counts(key_dim=key_dim, value_dim=value_dim)
        check_kernel(kernel)
        self.token_dim, self.heads = token_dim, heads
        self.key_dim, self.value_dim = key_dim, value_dim
        self.causal, self.skip, self.kernel = causal, skip, kernel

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
        kernel: Kernel | None = None,
    ) -> "Attention":
        """Γ_θ with exactly these matrices, the skip included.

        Args:
            Q: Each head's matrix for the queries, (H, k, d_tok).
            K: For the keys, (H, k, d_tok).
            V: For the values, (H, d_head, d_tok).
            W: For the output, (H, d_tok, d_head).
            causal: Whether a query at time t sees only the atoms with time ≤ t.
            kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.

        >>> zero, one = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
        >>> add_the_mean = mtt.Attention.from_weights(zero, zero, one, one)
        >>> add_the_mean(mtt.Measure([[1], [3]]), [10]).tolist()
        [12.0]
        """
        theta = {name: float_array(x, name) for name, x in zip("QKVW", (Q, K, V, W), strict=True)}
        shapes = [x.shape for x in theta.values()]
        fits = all(len(shape) == 3 for shape in shapes)
        (H, k, d_tok), d_head = (shapes[0], shapes[2][1]) if fits else ((0, 0, 0), 0)
        if shapes != [(H, k, d_tok), (H, k, d_tok), (H, d_head, d_tok), (H, d_tok, d_head)]:
            raise ValueError(
                "Q and K must have shape (H, k, d_tok), V (H, d_head, d_tok) and W (H, d_tok, "
                f"d_head), got {', '.join(f'{name} {x.shape}' for name, x in theta.items())}."
            )
        gamma = nnx.eval_shape(
            lambda: cls(d_tok, H, k, d_head, causal=causal, kernel=kernel, rngs=nnx.Rngs(0))
        )
        for name, matrices in theta.items():
            setattr(gamma, name, nnx.Param(matrices))
        return gamma

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Compute the context's keys and values once."""
        return self._condition(mu, None)

    def _condition(self, mu: Measure, norm: Step) -> Conditioned:
        """With `norm` applied to the atoms and the queries on their way into Q, K and V."""
        mu = as_context(mu, self, self.token_dim)
        if self.causal and mu.times is None:
            raise ValueError(
                "Causal attention needs times, and the measure has none. "
                "Pass mtt.Measure(..., times=...)."
            )
        q, k, v = self._project(mu.points, norm, "QKV")
        context = Context(k, v, mu.weights, mu.times)
        f = query_function(Attention._answer, mu.dim, self, norm, context)
        return f, mu.with_points(self._attend(context, q, mu.points, mu.times))

    def _answer(self, norm: Step, context: Context, x: Points, times: Times) -> Points:
        if self.causal and times is None:
            raise ValueError(
                "Causal attention needs the queries' times. Pass times= along with x. In a task "
                "or a data set, give the queries as mtt.Measure(x, times=...)."
            )
        return self._attend(context, self._project(x, norm, "Q")[0], x, times)

    def _project(self, x: Points, norm: Step, names: str) -> list[Float[Array, "m H _"]]:
        """Each head's matrix in each named stack, times each point."""
        stacks = [getattr(self, name)[...].reshape(-1, self.token_dim) for name in names]
        widths = [len(stack) for stack in stacks]
        biases = [self._bias(name, stack) for name, stack in zip(names, stacks, strict=True)]
        if fuses(sum(widths) * self.token_dim):
            bias = jnp.concatenate(biases) if self.bias else None
            parts = project(x, jnp.concatenate(stacks).T, bias, norm, widths)
        else:
            x = x if norm is None else norm(x)
            parts = [times_rows(x, stack) + b for stack, b in zip(stacks, biases, strict=True)]
        return [y.reshape(len(x), self.heads, y.shape[1] // self.heads) for y in parts]

    def _bias(self, name: str, stack: Float[Array, "rows d_tok"]) -> Float[Array, " rows"]:
        if self.bias and name != "K":
            return getattr(self, f"{name}_bias")[...].ravel()
        return jnp.zeros_like(stack, shape=len(stack))

    def _attend(self, context: Context, q: Array, x: Points, times: Times) -> Points:
        if not self.causal:
            context, times = context._replace(times=None), None
        if self._watcher:
            self._watcher(q, context, times)
        k, v, weights, key_times = context
        y = self._combine(attend(q, k, v, weights, times, key_times, self.kernel))
        return x + y if self.skip else y

    def _combine(self, averages: Float[Array, "m H d_head"]) -> Points:
        """Σₕ Wʰ averagesʰ."""
        W, bias, m = self.W[...], self.W_bias[...] if self.bias else None, len(averages)
        if m < self.value_dim // 2 and not fuses(W.size):  # less work than rearranging W
            y = jax.vmap(times_rows, (1, 0))(averages, W).sum(0)
            return y if bias is None else y + bias
        W = W.swapaxes(1, 2).reshape(-1, self.token_dim)
        return project(averages.reshape(m, len(W)), W, bias)[0]
