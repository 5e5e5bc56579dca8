"""Doubly stochastic attention, after Sander, Ablin, Blondel and Peyré (2022)."""

import math
from typing import Self, final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from mtt._jax import highest_precision
from mtt._util import check_counts
from mtt.kernels import Kernel, attend
from mtt.maps import Context, Mixer, MultiHead, Points, Times
from mtt.measure import Measure, jit
from mtt.mixers._centre import live_centre, precise

PerHead = Float[Array, "n H _"]
Potential = Float[Array, "n H"]


@final
class Sinkhorn(MultiHead):
    """x + Σₕ Wʰ ∫ Vʰy dμₓʰ(y), where dμₓʰ(y) ∝ exp(s(x, y) + g(y)) dμ(y) and s = ⟨Qʰx, Kʰy⟩/√k.

    The potential g depends on μ alone. It starts at 0, and each iteration after the first sets

        f(x) = −log ∫ exp(s(x, y) + g(y)) dμ(y)        g(y) = −log ∫ exp(s(x, y) + f(x)) dμ(x)

    One iteration is softmax attention. In the limit, each atom receives as much attention as it
    has mass. Each iteration costs two more passes of attention. The other arguments and the
    parameters are those of `mtt.Attention`, but it cannot be causal.

    >>> import numpy as np
    >>> import mtt
    >>> one = np.ones((1, 1, 1))
    >>> gamma = mtt.mixers.Sinkhorn.from_weights(one, one, one, one, iterations=20, skip=False)
    >>> print(f"{gamma.push(mtt.Measure([[0], [1], [2]])).mean().item():.3f}")  # the mean is kept
    1.000
    """

    condition = jit(Mixer.condition)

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
        """The layer with exactly these matrices. See `mtt.Attention.from_weights`."""
        theta = Q, K, V, W
        return cls._holding(theta, iterations=iterations, causal=causal, skip=skip, kernel=kernel)

    def summarize(self, mu: Measure) -> Context:
        """The keys (Kʰy, g(y)) and the values Vʰy."""
        q, values = self.project("QV", mu.points)
        # f would cancel a shift of the keys, but only to its own last digit.
        centre = precise(live_centre(mu, causal=False), q)
        (k,) = self.project("K", mu.points - centre)
        g = _potential(q.astype(k.dtype), k, mu.weights, self.iterations, self.kernel)
        return Context(_keys(k, g), values, mu.weights, None)

    def answer(self, summary: Context, x: Points, times: Times = None) -> Points:
        """Γ(μ, x)."""
        (q,) = self.project("Q", x)
        keys, values, weights, _ = summary
        heads = attend(_queries(precise(q, keys)), keys, values, weights, kernel=self.kernel)
        return self._with_skip(x, self.join(heads.astype(values.dtype)))


@jax.jit(static_argnames=("iterations", "kernel"))
@highest_precision
def _potential(
    q: PerHead, k: PerHead, weights: Float[Array, " n"], iterations: int, kernel: Kernel | None
) -> Potential:
    def balancing(rows: PerHead, columns: PerHead, potential: Potential) -> Potential:
        """−log ∫ exp(⟨row, column⟩/√k + potential) dμ, for each row."""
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
    return jnp.concatenate([k, potential[..., None]], axis=-1)


def _queries(q: PerHead) -> PerHead:
    """With these and `_keys`, the logits of `attend` are ⟨q, k⟩/√k + potential."""
    size = q.shape[-1]
    ones = jnp.ones_like(q[..., :1])
    return math.sqrt(size + 1) * jnp.concatenate([q / math.sqrt(size), ones], axis=-1)
