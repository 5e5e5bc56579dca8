"""The skip connection, which joins each sublayer of a block to the tokens."""

from flax import nnx
from jaxtyping import PRNGKeyArray

from mtt.maps import (
    Conditioned,
    Function,
    InContextMap,
    Points,
    Times,
    applied,
    check_rate,
    drop,
    fold,
    query_function,
)
from mtt.measure import Measure

Norm = nnx.Module | None
Key = PRNGKeyArray | None


class Residual(nnx.Module):
    """The rule by which a `Block` adds each of its sublayers f to the tokens.

        x ← x + dropout(f(norm(x)))      or, with norm_first=False,
        x ← norm(x + dropout(f(x)))

    A block's default is the first rule, without dropout. To weigh the sum in another way, subclass
    this and override `add`.

    Args:
        norm_first: Whether the norm comes before the sublayer, as in GPT-2, or after the sum, as
            in the original transformer and BERT.
        dropout: The rate of `mtt.Dropout` on the sublayer's output.

    >>> import numpy as np
    >>> from flax import nnx
    >>> import mtt
    >>> rngs = nnx.Rngs(0)
    >>> block = mtt.Block(
    ...     mixer=mtt.Attention(4, skip=False, rngs=rngs),
    ...     mlp=mtt.MLP(4, 4, rngs=rngs),
    ...     norm=nnx.LayerNorm(4, rngs=rngs),
    ...     residual=mtt.Residual(norm_first=False, dropout=0.1),
    ... )
    >>> print(f"{block(mtt.Measure(np.eye(4)), [9, 0, 0, 0]).std():.2f}")
    1.00
    """

    def __init__(self, *, norm_first: bool = True, dropout: float = 0) -> None:
        check_rate(dropout, "dropout")
        self.norm_first = norm_first
        self.dropout = float(dropout)

    def around(self, layer: InContextMap, norm: Norm, mu: Measure, key: Key) -> Conditioned:
        """Condition the layer, with its norm and its skip connection, on a measure of tokens."""
        before, after = (norm, None) if self.norm_first else (None, norm)
        f, update = layer.condition_after(before, mu, fold(key, 0))
        if update.size != mu.size:
            raise ValueError("A block adds one row to each token, so no sublayer can split atoms.")
        if update.dim != mu.dim:
            raise ValueError(
                f"A block adds each sublayer's output to tokens of width {mu.dim}, but this "
                f"{type(layer).__name__} returns dimension {update.dim}. The two must agree."
            )
        key = fold(key, 1)
        points = self._join(after, key, mu.points, update.points, mu.times)
        return query_function(Residual._answer, mu.dim, self, after, key, f), mu.with_points(points)

    def add(self, x: Points, update: Points) -> Points:
        """Return the tokens x with a sublayer's output added."""
        return x + update

    def _join(self, norm: Norm, key: Key, x: Points, update: Points, times: Times) -> Points:
        return applied(norm, self.add(x, drop(self.dropout, key, update, times)))

    def _answer(self, norm: Norm, key: Key, layer: Function, x: Points, times: Times) -> Points:
        return self._join(norm, key, x, layer(x, times), times)
