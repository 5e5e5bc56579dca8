"""Γ_θ."""

from typing import final

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._checks import check_counts, float_array
from mtt.kernels import Kernel, attend
from mtt.kernels._kernel import check_kernel
from mtt.maps._base import Conditioned, InContextMap, Points, Times, admit, function
from mtt.maps._rows import Step, project
from mtt.measure import Measure

_Context = tuple[Array, Array, Array, Times]  # keys, values, weights and times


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
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    >>> gamma = mtt.Attention(3, heads=2, key_dim=1, value_dim=5, rngs=nnx.Rngs(0))
    >>> gamma(mtt.Measure(np.eye(3)), np.zeros((7, 3))).shape
    (7, 3)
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
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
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
        mu = admit(mu, self, self.token_dim)
        if self.causal and mu.times is None:
            raise ValueError(
                f"Causal attention needs times, got {mu}. Pass mtt.Measure(..., times=...)."
            )
        q, k, v = _project(mu.points, norm, self.Q[...], self.K[...], self.V[...])
        context = k, v, mu.weights, mu.times
        f = function(Attention._answer, mu.dim, self, norm, context)
        return f, mu.with_points(self._attend(context, q, mu.points, mu.times))

    def _answer(self, norm: Step, context: _Context, x: Points, times: Times) -> Points:
        if self.causal and times is None:
            raise ValueError("Causal attention needs the queries' times. Pass times= along with x.")
        return self._attend(context, _project(x, norm, self.Q[...])[0], x, times)

    def _attend(self, context: _Context, q: Array, x: Points, times: Times) -> Points:
        k, v, weights, key_times = context
        query_times, key_times = (times, key_times) if self.causal else (None, None)
        averages = attend(q, k, v, weights, query_times, key_times, self.kernel)
        W = self.W[...].swapaxes(1, 2).reshape(-1, self.token_dim)
        (y,) = project(averages.reshape(len(x), len(W)), W)
        return x + y if self.skip else y


def _project(x: Points, norm: Step, *stacks: Float[Array, "H _ d"]) -> list[Float[Array, "m H _"]]:
    """Each head's matrix in each stack times each point, all as one matrix product."""
    flat = [stack.reshape(-1, x.shape[-1]) for stack in stacks]
    parts = project(x, jnp.concatenate(flat).T, first=norm, widths=[len(rows) for rows in flat])
    return [y.reshape(len(x), *stack.shape[:2]) for y, stack in zip(parts, stacks, strict=True)]
