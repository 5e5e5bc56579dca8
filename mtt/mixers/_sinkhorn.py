"""Attention whose matrix is made doubly stochastic."""

import math
from typing import Self, final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from mtt._jax import highest_precision
from mtt._util import check_counts
from mtt.kernels import Kernel, attend
from mtt.maps import Context, MultiHead, Points, Times
from mtt.measure import Measure
from mtt.mixers._centre import live_centre, precise

PerHead = Float[Array, "n H _"]
Potential = Float[Array, "n H"]


@final
class Sinkhorn(MultiHead):
    """Attention that Sinkhorn's iterations balance, so that no atom draws more than its share.

        Γ(μ, x) = x + Σₕ Wʰ ∫ Vʰy dμₓʰ(y),   where dμₓʰ(y) ∝ exp(s(x, y) + g(y)) dμ(y)

    Here s = ⟨Qʰx, Kʰy⟩/√k. The potential g depends on μ alone, so queries do not see each other.
    It starts at 0, and each iteration after the first sets

        f(x) = −log ∫ exp(s(x, y) + g(y)) dμ(y)        g(y) = −log ∫ exp(s(x, y) + f(x)) dμ(x)

    One iteration is softmax attention. In the limit, each atom receives as much attention as it
    has mass. The other arguments and the parameters are those of `mtt.Attention`, but the layer
    cannot be causal.

    Args:
        iterations: The number of iterations. Each after the first costs two passes of attention.

    References:
        Sander, Ablin, Blondel and Peyré, Sinkformers: Transformers with Doubly Stochastic
        Attention, 2022.

    >>> import numpy as np
    >>> import mtt
    >>> one = np.ones((1, 1, 1))
    >>> gamma = mtt.mixers.Sinkhorn.from_weights(one, one, one, one, iterations=20, skip=False)
    >>> print(f"{gamma.push(mtt.Measure([[0], [1], [2]])).mean().item():.3f}")  # the mean is kept
    1.000
    """

    def __init__(
        self,
        token_dim: int,
        heads: int = 1,
        key_dim: int | None = None,
        value_dim: int | None = None,
        *,
        iterations: int = 5,
        causal: bool = False,
        skip: bool = True,
        bias: bool = False,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(iterations=iterations)
        if causal:
            raise ValueError(
                "Sinkhorn attention cannot be causal: it balances each key over all the queries, "
                "so the future would reach the past. Use Attention, L2 or Sigmoid."
            )
        sizes = token_dim, heads, key_dim, value_dim
        super().__init__(*sizes, skip=skip, bias=bias, kernel=kernel, rngs=rngs)
        self.iterations = iterations

    @classmethod
    def from_weights(
        cls,
        Q: ArrayLike,
        K: ArrayLike,
        V: ArrayLike,
        W: ArrayLike,
        iterations: int = 5,
        *,
        causal: bool = False,
        skip: bool = True,
        kernel: Kernel | None = None,
    ) -> Self:
        """Build the layer with exactly these matrices. See `mtt.Attention.from_weights`."""
        check_counts(iterations=iterations)
        gamma = super().from_weights(Q, K, V, W, causal=causal, skip=skip, kernel=kernel)
        gamma.iterations = iterations
        return gamma

    def summarize(self, mu: Measure) -> Context:
        """Return the keys (Kʰy, g(y)) and the values Vʰy."""
        q, values = self.project("QV", mu.points)
        # f would cancel a shift of the keys, but only to its own last digit.
        centre = precise(live_centre(mu, causal=False), q)
        (k,) = self.project("K", mu.points - centre)
        g = _potential(q.astype(k.dtype), k, mu.weights, self.iterations, self.kernel)
        return Context(_keys(k, g), values, mu.weights, None)

    def answer(self, summary: Context, x: Points, times: Times = None) -> Points:
        """Return Γ(μ, x), given the summary of μ."""
        (q,) = self.project("Q", x)
        heads = self.attend(_queries(precise(q, summary.keys)), summary, None)
        return self.join_heads(x, heads.astype(summary.values.dtype))


@jax.jit(static_argnames=("iterations", "kernel"))
@highest_precision
def _potential(
    q: PerHead, k: PerHead, weights: Float[Array, " n"], iterations: int, kernel: Kernel | None
) -> Potential:
    """Run the iterations, and return the potential g at each atom, for each head."""

    def balancing(rows: PerHead, columns: PerHead, potential: Potential) -> Potential:
        """Return −log ∫ exp(⟨row, column⟩/√k + potential) dμ, for each row."""
        keys = _keys(columns, potential)
        no_values = keys[..., :0]
        _, log_mass = attend(
            _queries(rows), keys, no_values, weights, kernel=kernel, return_log_mass=True
        )
        return -log_mass

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def iterate(_: int, g: Potential) -> Potential:
        f = balancing(q, k, g)
        return balancing(k, q, f)

    return jax.lax.fori_loop(1, iterations, iterate, jnp.zeros_like(k[..., 0]))


def _keys(k: PerHead, potential: Potential) -> PerHead:
    """Append the potential to the keys, as one more coordinate."""
    return jnp.concatenate([k, potential[..., None]], axis=-1)


def _queries(q: PerHead) -> PerHead:
    """Extend queries so that, against `_keys`, the logits are ⟨q, k⟩/√k + potential."""
    size = q.shape[-1]
    ones = jnp.ones_like(q[..., :1])
    return math.sqrt(size + 1) * jnp.concatenate([q / math.sqrt(size), ones], axis=-1)
