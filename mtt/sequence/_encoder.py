"""`Encoder`, which maps each token to a vector."""

from collections.abc import Callable
from typing import final

import jax
from flax import nnx
from jaxtyping import Array, Float

from mtt._util import Numbers, check_counts
from mtt.kernels import Kernel
from mtt.maps import (
    InContextMap,
)
from mtt.measure import Measure
from mtt.models import output_layer
from mtt.sequence._base import OneStack, check_embedding, keep_settings, pushed_points
from mtt.sequence._embedding import Embedding
from mtt.sequence._inputs import SequenceLike, as_measure, call_compiled
from mtt.sequence._stack import Settings, Stack


@final
class Encoder(OneStack):
    """The encoder of a transformer, such as BERT: it maps each token to a vector, in its context.

    Use it to label tokens, or wrap it in `mtt.Readout` to label whole sequences. With `causal=True`
    it forecasts a series. It is an in-context map, on measures whose times are the positions.

    Args:
        embedding: The first layer, which says what the atoms are and how positions enter.
        out_dim: The size of a linear output. With none, the output is the last hidden state.
        depth: The number of blocks.
        heads: The number of heads in each block. Each has size width / heads, rounded up.
        hidden: The width of each block's MLP, by default 4 × width.
        dropout: The rate of `mtt.Dropout` on the embedding and on each sublayer's output.
        norm_first: Whether a sublayer is x + f(norm(x)), with one more norm after the last block.
            If not it is norm(x + f(x)), with one more norm before the first block, as in BERT.
        activation: The MLPs' activation.
        epsilon: The number that each layer norm adds to the variance.
        causal: Whether a query at time t sees only the atoms with time ≤ t.
        fine_tuning_rate: For a pretrained model, the peak rate that `fit` takes by default.
        kernel: One of `mtt.kernels`. `None` chooses by shape, dtype and platform.
        rngs: The source of the initial parameters.

    References:
        Vaswani et al., Attention Is All You Need, 2017.

    >>> from flax import nnx
    >>> import mtt
    >>> rngs = nnx.Rngs(0)
    >>> embedding = mtt.sequence.Embedding(8, vocabulary=10, rngs=rngs)
    >>> encoder = mtt.sequence.Encoder(embedding, depth=1, rngs=rngs)
    >>> encoder.encode([3, 1, 4]).shape, encoder.pool([[3, 1, 4], [1, 5]]).shape
    ((3, 8), (2, 8))
    """

    def __init__(
        self,
        embedding: Embedding,
        out_dim: int | None = None,
        *,
        depth: int = 3,
        heads: int = 4,
        hidden: int | None = None,
        dropout: float = 0,
        norm_first: bool = True,
        activation: Callable[[Array], Array] = jax.nn.gelu,
        epsilon: float = 1e-6,
        causal: bool = False,
        fine_tuning_rate: float | None = None,
        kernel: Kernel | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_embedding(embedding, "embedding")
        if out_dim is not None:
            check_counts(out_dim=out_dim)
        settings = Settings(depth, heads, hidden, dropout, norm_first, activation, epsilon, kernel)
        settings = settings.checked(embedding.width)
        keep_settings(self, settings)
        self.embedding = embedding
        self.out_dim = out_dim
        self.causal = causal
        self.fine_tuning_rate = fine_tuning_rate
        self.stack = Stack(embedding.width, settings, causal=causal, rngs=rngs)
        self.output = None if out_dim is None else output_layer(embedding.width, out_dim, rngs)

    def encode(
        self,
        sequence: SequenceLike,
        weights: Numbers | None = None,
        *,
        times: Numbers | None = None,
    ) -> Float[Array, "*batch n d_out"]:
        """Return the output at each token.

        Args:
            sequence: Text, ids (n,), features (n, d) or a `Measure`. Or a list of them, of any
                lengths. Past a shorter one's end, its last row then repeats.
            weights: One for each token, uniform by default. For a batch, a list of such.
                Weight 0 masks a token. At either end it marks padding, which takes up no position.
            times: Likewise, and by default 0, 1, 2, … from the first live token.

        Returns:
            An array with a row for each token, and for a list a leading batch axis.
        """
        mu = as_measure(self.embedding, sequence, weights, times)
        return call_compiled(pushed_points, self, mu)

    def pool(
        self,
        sequence: SequenceLike,
        weights: Numbers | None = None,
        *,
        times: Numbers | None = None,
    ) -> Float[Array, "*batch d_out"]:
        """Return one vector for the sequence: the weighted mean of the rows of `encode`.

        The arguments are those of `encode`.
        """
        mu = as_measure(self.embedding, sequence, weights, times)
        return call_compiled(_mean, self, mu, rows=False)


def _mean(model: InContextMap, mu: Measure) -> Float[Array, " d"]:
    return model.push(mu).mean()
