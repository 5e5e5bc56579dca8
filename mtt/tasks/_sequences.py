"""Data sets in which each token's target is the token after it."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike

from mtt._util import describe
from mtt.sequence import (
    Decoder,
    EncoderDecoder,
    Given,
    as_measure,
    check_ids,
    each,
    ids_of,
    is_batch,
    numbered,
    right_padded,
)
from mtt.tasks._dataset import Dataset


def teacher_forcing(
    model: Decoder | EncoderDecoder,
    sequences: Given,
    *,
    sources: Given | None = None,
    holdout: float | Sequence[int] | ArrayLike = 0.2,
    seed: int = 0,
) -> Dataset:
    """A data set that feeds a decoder the true sequence, and asks for each next token.

    Args:
        model: The model that is to learn. Its vocabulary and its positions are checked.
        sequences: A list of texts or of ids, of any lengths. A `Decoder` takes them as they are.
            For an `EncoderDecoder`, they get its `start` and `stop` tokens.
        sources: For an `EncoderDecoder`, the encoder's input for each sequence.
        holdout: The share of the examples to hold out at random, or else their indices.
        seed: Chooses the random share.

    >>> from flax import nnx
    >>> import mtt
    >>> rngs = nnx.Rngs(0)
    >>> embedding = mtt.sequence.Embedding(8, vocabulary=4, rngs=rngs)
    >>> decoder = mtt.sequence.Decoder(embedding, depth=1, rngs=rngs)
    >>> mtt.tasks.teacher_forcing(decoder, [[0, 1, 2, 3], [2, 3], [1, 2, 3]])
    Dataset(2 to train on, 1 held out, of up to 3 atoms in dimension 1)
    """
    if not isinstance(model, Decoder | EncoderDecoder):
        raise ValueError(f"model must be a Decoder or an EncoderDecoder, got {describe(model)}.")
    if isinstance(model, Decoder) != (sources is None):
        raise ValueError("An EncoderDecoder needs sources=, and a Decoder takes none.")
    embedding, _ = model._parts()
    if not is_batch(embedding, sequences):
        raise ValueError(
            f"sequences must be a list of sequences, got {describe(sequences)}. "
            "Cut a long text into windows."
        )

    def whole(sequence: Given) -> np.ndarray:
        ids = ids_of(embedding, sequence)
        check_ids(ids, embedding.vocabulary or 0, "the vocabulary")
        if isinstance(model, EncoderDecoder):
            end = [] if model.stop is None else [model.stop]
            ids = np.array([model.start, *ids, *end])
        if len(ids) < 2:
            raise ValueError("It is too short to have a next token.")
        return ids

    rows = numbered(whole, each(sequences))
    fed = as_measure(embedding, [ids[:-1] for ids in rows])
    following, _ = right_padded([ids[1:] for ids in rows])
    mu = fed
    if isinstance(model, EncoderDecoder) and sources is not None:
        mu = as_measure(model.source, sources)
        if mu.batch_shape != fed.batch_shape:
            raise ValueError(f"{len(rows)} sequences need a list of {len(rows)} sources, got {mu}.")
    return Dataset(mu, following, queries=fed, holdout=holdout, seed=seed)
