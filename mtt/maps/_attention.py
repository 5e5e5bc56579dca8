"""Γ_θ."""

from collections.abc import Callable
from typing import final

from jaxtyping import Array, Float, PRNGKeyArray

from mtt.kernels import attend
from mtt.maps._base import Conditioned, as_context
from mtt.maps._function import Points, Times, query_function
from mtt.maps._fusion import Step
from mtt.maps._mixer import check_context, check_query_times
from mtt.maps._multihead import Context, MultiHead
from mtt.measure import Measure, jit


@final
class Attention(MultiHead):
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

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> gamma = mtt.Attention(3, heads=2, key_dim=1, value_dim=5, rngs=nnx.Rngs(0))
    >>> gamma(mtt.Measure(np.eye(3)), np.zeros((7, 3))).shape
    (7, 3)
    """

    _watcher: Callable[[Array, Context, Times], None] | None = None  # sees what is attended to

    def summarize(self, mu: Measure) -> Context:
        """Return the keys Kʰy and the values Vʰy of the atoms, with their weights and times."""
        keys, values = self.project("KV", mu.points)
        return Context(keys, values, mu.weights, mu.times)

    def answer(self, summary: Context, x: Points, times: Times = None) -> Points:
        """Return Γ_θ(μ, x), given the summary of μ."""
        return self.answer_after(None, summary, x, times)

    def answer_after(self, norm: Step, summary: Context, x: Points, times: Times) -> Points:
        """Return Γ_θ(μ, norm(x)), with the norm fused into Q."""
        check_query_times(self, times)
        (queries,) = self.project("Q", x, norm)
        return self._with_skip(x, self.attend(queries, summary, times), norm)

    @jit
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return f = Γ_θ(μ, ·) and ν = f♯μ."""
        return self.condition_after(None, as_context(mu))

    def condition_after(
        self, norm: Step, mu: Measure, key: PRNGKeyArray | None = None
    ) -> Conditioned:
        """Condition Γ_θ ⋄ norm, with one pass over the atoms for the norm, Q, K and V."""
        check_context(self, mu)
        queries, keys, values = self.project("QKV", mu.points, norm)
        context = Context(keys, values, mu.weights, mu.times)
        points = self._with_skip(mu.points, self.attend(queries, context, mu.times), norm)
        f = query_function(Attention.answer_after, mu.dim, self, norm, context)
        return f, mu.with_points(points)

    def attend(self, queries: Float[Array, "m H k"], context: Context, times: Times) -> Points:
        """Return Σₕ Wʰ ∫ Vʰy dμₓʰ(y) for the queries Qʰx. This is Γ_θ without its skip."""
        context = context._replace(times=self._masking(context.times))
        times = self._masking(times)
        if self._watcher:
            self._watcher(queries, context, times)
        keys, values, weights, key_times = context
        return self.join(attend(queries, keys, values, weights, times, key_times, self.kernel))
