"""The usual notation for transformers, in which the context is a matrix X of n tokens, (n, d).

Each function is the measure-theoretic form at μ = (1/n) Σ δ(xᵢ). Row i has time i, so a causal map
gets the usual triangular mask.
"""

import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mtt._util import describe, real_array
from mtt.maps import Attention, InContextMap, require_map
from mtt.measure import Measure

__all__ = ["G", "MAtt", "T"]


def _empirical(X: ArrayLike) -> Measure:
    """Make the measure that has an equally heavy atom at each row, whose time is its index."""
    tokens = real_array(X, "X")
    if tokens.ndim != 2:
        raise ValueError(f"X must have shape (n, d), with a token in each row, got {tokens.shape}.")
    return Measure(tokens, times=np.arange(len(tokens)))


def G(
    gamma: InContextMap, X: ArrayLike, x: ArrayLike, *, times: ArrayLike | None = None
) -> Float[Array, "*m d_out"]:
    """Compute G_θ(X, x), the output at the queries x in the context of the tokens X.

    Args:
        gamma: Any in-context map.
        X: The tokens, (n, d).
        x: The queries, (m, d) or (d,).
        times: The queries' times, for a causal map. One at time i sees the rows up to i.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> gamma = mtt.Attention(2, 1, 2, 2, rngs=nnx.Rngs(0))
    >>> mtt.discrete.G(gamma, np.ones((3, 2)), np.zeros((5, 2))).shape
    (5, 2)
    """
    require_map(gamma, "gamma")
    return gamma(_empirical(X), x, times=times)


def MAtt(gamma: Attention, X: ArrayLike) -> Float[Array, "n d"]:
    """Compute multi-head self-attention with its skip connection. Row i is G_θ(X, xᵢ).

    Args:
        gamma: One attention layer.
        X: The tokens, (n, d).

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> gamma = mtt.Attention(2, 1, 2, 2, rngs=nnx.Rngs(0))
    >>> X = np.eye(2)
    >>> np.allclose(mtt.discrete.MAtt(gamma, X), mtt.discrete.G(gamma, X, X), atol=1e-6)
    True
    """
    if not isinstance(gamma, Attention):
        raise ValueError(f"MAtt takes one Attention, got {describe(gamma)}. For any map, use T.")
    return T(gamma, X)


def T(model: InContextMap, X: ArrayLike) -> Float[Array, "n d_out"]:
    """Apply a whole transformer to the tokens. Row i of the result is Λ(μ, xᵢ).

    Args:
        model: Any in-context map.
        X: The tokens, (n, d).

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> mtt.discrete.T(mtt.Transformer(2, 5, rngs=nnx.Rngs(0)), np.ones((3, 2))).shape
    (3, 5)
    """
    require_map(model, "model")
    return model.push(_empirical(X)).points
