"""Data sets in which each token's target is the token after it."""

from collections.abc import Sequence

from jaxtyping import ArrayLike

from mtt._util import describe
from mtt.maps import Model
from mtt.measure import Measure
from mtt.tasks._dataset import Dataset


def teacher_forcing(
    model: Model,
    sequences: Sequence[object] | ArrayLike,
    *,
    sources: Sequence[object] | ArrayLike | Measure | None = None,
    holdout: float | Sequence[int] | ArrayLike = 0.2,
    seed: int = 0,
) -> Dataset:
    """Build a data set for next-token prediction by teacher forcing.

    The decoder is fed the true sequence, and the target of each token is the token after it.

    Args:
        model: The `Decoder` or `EncoderDecoder` to train. The sequences are checked against its
            vocabulary and its positions.
        sequences: A list of texts or of ids, of any lengths. A `Decoder` takes them as they are.
            For an `EncoderDecoder`, they get its `start` and `stop` tokens.
        sources: For an `EncoderDecoder`, the encoder's input for each sequence.
        holdout: The share of the examples to hold out at random, or else their indices.
        seed: The seed of the random split.

    Returns:
        A data set for `mtt.fit` and `mtt.evaluate`.

    >>> from flax import nnx
    >>> import mtt
    >>> rngs = nnx.Rngs(0)
    >>> embedding = mtt.sequence.Embedding(8, vocabulary=4, rngs=rngs)
    >>> decoder = mtt.sequence.Decoder(embedding, depth=1, rngs=rngs)
    >>> mtt.tasks.teacher_forcing(decoder, [[0, 1, 2, 3], [2, 3], [1, 2, 3]])
    Dataset(2 to train on, 1 held out, of up to 3 atoms in dimension 1)
    """
    examples_of = getattr(model, "next_token_examples", None)
    if examples_of is None:
        raise ValueError(f"model must be a Decoder or an EncoderDecoder, got {describe(model)}.")
    mu, fed, following = examples_of(sequences, sources)
    return Dataset(mu, following, queries=fed, holdout=holdout, seed=seed)
