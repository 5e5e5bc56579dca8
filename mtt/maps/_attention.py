"""Multi-head softmax attention on a measure, the layer Γ_θ of the paper."""

from typing import final

from jaxtyping import PRNGKeyArray

from mtt.maps._base import Conditioned
from mtt.maps._function import Points, Times, query_function
from mtt.maps._mixer import check_context, check_query_times
from mtt.maps._multihead import Context, MultiHead
from mtt.maps._norms import RowFunction
from mtt.measure import Measure, jit


@final
class Attention(MultiHead):
    """Multi-head softmax attention, in which each atom of the context counts by its weight.

        Γ_θ(μ, x) = x + Σₕ Wʰ ∫ Vʰy dμₓʰ(y),   where dμₓʰ(y) ∝ exp(⟨Qʰx, Kʰy⟩/√k) dμ(y)

    With uniform weights, this is the usual attention with its skip connection. Use the bare layer
    to study attention or to build a model by hand. `mtt.Transformer` is a whole network of them.

    The parameters are `Q` and `K` (H, k, d_tok), `V` (H, d_head, d_tok) and `W` (H, d_tok, d_head).

    Args:
        token_dim: The dimension d_tok of the atoms, the queries and the output.
        heads: The number of heads, H.
        key_dim: The size k of a head's queries and keys. The default is d_tok / H, rounded up.
        value_dim: The size d_head of a head's values, with the same default.
        causal: Whether a query at time t sees only the atoms with time ≤ t.
        skip: Whether to add x.
        bias: Whether to add `Q_bias` (H, k) to the queries, `V_bias` (H, d_head) to the values and
            `W_bias` (d_tok,) to the output. A bias on the keys would cancel in the softmax.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    References:
        Furuya, de Hoop and Peyré, Transformers are Universal In-context Learners, 2025.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> gamma = mtt.Attention(3, heads=2, key_dim=1, value_dim=5, rngs=nnx.Rngs(0))
    >>> gamma(mtt.Measure(np.eye(3)), np.zeros((7, 3))).shape
    (7, 3)
    """

    def answer(self, summary: Context, x: Points, times: Times = None) -> Points:
        """Return Γ_θ(μ, x), given the summary of μ."""
        return self.answer_after(None, summary, x, times)

    def answer_after(self, norm: RowFunction, summary: Context, x: Points, times: Times) -> Points:
        """Return Γ_θ(μ, norm(x)), with the norm fused into Q."""
        check_query_times(self, times)
        (queries,) = self.project("Q", x, norm)
        return self.join_heads(x, self.attend(queries, summary, times), norm)

    @jit
    def condition_after(
        self, norm: RowFunction, mu: Measure, key: PRNGKeyArray | None = None
    ) -> Conditioned:
        """Condition Γ_θ ⋄ norm, with one pass over the atoms for the norm, Q, K and V."""
        check_context(self, mu)
        queries, keys, values = self.project("QKV", mu.points, norm)
        context = Context(keys, values, mu.weights, mu.times)
        points = self.join_heads(mu.points, self.attend(queries, context, mu.times), norm)
        f = query_function(Attention.answer_after, mu.dim, self, norm, context)
        return f, mu.with_points(points)
