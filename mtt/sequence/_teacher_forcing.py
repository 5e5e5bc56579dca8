"""Training examples in which each token's target is the token after it."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from mtt._util import describe
from mtt.measure import Measure
from mtt.sequence._atoms import check_ids
from mtt.sequence._embedding import Embedding
from mtt.sequence._inputs import (
    SequenceLike,
    as_measure,
    ids_of,
    is_batch,
    read_each,
    right_padded,
    rows_of,
)

NextIds = Int[np.ndarray, "batch n"]


def shifted(
    embedding: Embedding,
    sequences: SequenceLike,
    start: Sequence[int] = (),
    end: Sequence[int] = (),
) -> tuple[Measure, NextIds]:
    """Put each sequence between `start` and `end`, and split it into inputs and targets.

    Returns:
        A batch of measures of all tokens but the last, and the ids of all tokens but the first.
    """
    if not is_batch(embedding, sequences):
        raise ValueError(
            f"sequences must be a list of sequences, got {describe(sequences)}. "
            "Cut a long text into windows."
        )

    def whole(sequence: SequenceLike) -> np.ndarray:
        ids = ids_of(embedding, sequence)
        check_ids(ids, embedding.vocabulary or 0, "the vocabulary")
        ids = np.concatenate([start, ids, end], dtype=np.int64, casting="unsafe")
        if len(ids) < 2:
            raise ValueError("It is too short to have a next token.")
        return ids

    rows = read_each(whole, rows_of(sequences))
    following, _ = right_padded([ids[1:] for ids in rows])
    return as_measure(embedding, [ids[:-1] for ids in rows]), following
