"""Turns the forms in which users give a sequence into a measure, and calls a model on it."""

import functools
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import TypeVar, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from mtt._util import Numbers, describe, is_traced, next_power_of_two, numpy_for, real_array
from mtt.measure import Measure, stack, unchecked
from mtt.sequence._atoms import default_times, id_array, tokens
from mtt.sequence._embedding import Embedding

# Text, ids (n,), features (n, d) or a measure, or a batch of any of them.
SequenceLike = str | Numbers | Measure | Sequence[object]
T = TypeVar("T")


def is_batch(embedding: Embedding, given: object) -> bool:
    """Tell whether these are several sequences. A `Measure` keeps its own batch axes."""
    rank = 0
    inner = given
    while isinstance(inner, list | tuple) and inner:
        rank += 1
        inner = inner[0]
    if isinstance(inner, str | Measure):
        return rank > 0
    if hasattr(inner, "__array__") and not isinstance(inner, jax.Array):
        inner = np.asarray(inner)  # such as a column of a frame
        if inner.dtype.kind in "OUT":
            return rank + inner.ndim > 0
    rank_of_one = 1 if embedding.features is None else 2
    return rank + np.ndim(cast(Numbers, inner)) > rank_of_one


def rows_of(given: object, **options: object) -> list[tuple[object, ...]]:
    """List the sequences of a batch, each with its own entry of each option."""
    batch = cast(Sequence[object], given)
    if not len(batch):
        raise ValueError("The batch is empty. Give it at least one sequence.")
    columns = [batch]
    for name, values in options.items():
        if values is None:
            values = [None] * len(batch)
        if not isinstance(values, Sized) or len(values) != len(batch):
            raise ValueError(
                f"A batch of {len(batch)} sequences needs {name} for each, got {describe(values)}."
            )
        columns.append(cast(Sequence[object], values))
    return list(zip(*columns, strict=True))


def read_each(read: Callable[..., T], rows: Iterable[tuple[object, ...]]) -> list[T]:
    """Call read(*row) for each row, and put the row's number in any error."""
    results = []
    for i, row in enumerate(rows):
        try:
            results.append(read(*row))
        except ValueError as error:
            raise ValueError(f"Sequence {i}: {error}") from None
    return results


def ids_of(embedding: Embedding, given: object) -> Int[np.ndarray, " n"]:
    """Return the ids of one text or sequence. They are on the host, unless they are traced."""
    if isinstance(given, Measure):
        raise ValueError(f"Expected text or ids, got {given}.")
    if not isinstance(given, str):
        return cast(np.ndarray, id_array(given, "A sequence's ids"))
    if embedding.tokenizer is None:
        raise ValueError(
            f"Got the text {describe(given)}, but the model has no tokenizer. Pass ids. For text, "
            "a pretrained model needs a tokenizer.json, and an Embedding needs tokenizer=."
        )
    return embedding.tokenizer.encode(given)


def as_measure(
    embedding: Embedding,
    given: SequenceLike,
    weights: Numbers | None = None,
    times: Numbers | None = None,
) -> Measure:
    """Turn any form of sequence into a measure or a batch that suits the embedding."""
    if isinstance(given, Measure):
        if weights is not None or times is not None:
            raise ValueError("A Measure has its own weights and times. Pass them to it, not here.")
        embedding._check(given.points, given.times, given.weights)
        return given
    if is_batch(embedding, given):
        return _as_batch(embedding, given, weights, times)
    if embedding.features is None or isinstance(given, str):
        mu = _tokens(embedding, ids_of(embedding, given), weights, times)
    else:
        features = real_array(given, "A sequence's features")
        if times is None:
            times = default_times(np.ones(len(features) if features.ndim else 0, bool), weights)
        mu = Measure(features, weights, times=times)
    known_weights = None if is_traced(mu.weights) else mu.weights
    embedding._check(mu.points, mu.times, known_weights)
    return mu


def _tokens(
    embedding: Embedding, ids: np.ndarray, weights: Numbers | None, times: Numbers | None
) -> Measure:
    """Call `tokens`, but give the embedding's padding id weight 0 and no position."""
    if embedding.padding is None or not ids.size:
        return tokens(ids, weights, times=times)
    counted = ids != embedding.padding
    if not is_traced(counted) and not counted.any(-1).all():
        raise ValueError(
            f"A sequence holds only the padding id {embedding.padding}. Give it another token."
        )
    weights = unpadded_weights(embedding, ids, weights)
    return tokens(ids, weights, times=default_times(counted, weights) if times is None else times)


def unpadded_weights(embedding: Embedding, ids: np.ndarray, weights: Numbers | None) -> Numbers:
    """Return the weights, by default 1, with 0 for the embedding's padding id."""
    weights = np.ones(ids.shape) if weights is None else real_array(weights, "weights")
    if embedding.padding is None or weights.shape != ids.shape:  # `Measure` refuses the latter
        return weights
    return numpy_for(ids, weights).where(ids == embedding.padding, 0, weights)


def _as_batch(
    embedding: Embedding, given: SequenceLike, weights: Numbers | None, times: Numbers | None
) -> Measure:
    """Turn a list of sequences, of any lengths, into a batch of measures."""
    rows = rows_of(given, weights=weights, times=times)
    only_ids = weights is None and times is None and embedding.features is None
    if not only_ids or any(isinstance(one, Measure) or is_traced(one) for one, *_ in rows):
        return _stacked(read_each(functools.partial(as_measure, embedding), rows))
    # Many times quicker than a measure for each sequence.
    sequences = read_each(functools.partial(ids_of, embedding), rows_of(given))
    ids, live = right_padded(sequences)
    return as_measure(embedding, _tokens(embedding, ids, live, None))


def _stacked(measures: list[Measure]) -> Measure:
    """Stack measures, padding each with its last atom, whose output is then the last row."""
    batch = stack(measures)
    sizes = np.array([mu.size for mu in measures])[:, None]
    rows = np.arange(len(measures))[:, None]
    atoms = np.minimum(np.arange(batch.size), sizes - 1)
    times = None if batch.times is None else batch.times[rows, atoms]
    return unchecked(batch.points[rows, atoms], batch.weights, times)


def right_padded(
    sequences: list[np.ndarray],
) -> tuple[Int[np.ndarray, "batch n"], Bool[np.ndarray, "batch n"]]:
    """Pad each sequence with its last id, and return the array and a mask of the real ids."""
    lengths = np.array([len(ids) for ids in sequences])
    if not lengths.all():
        raise ValueError(f"Sequence {lengths.argmin()} is empty. Give it at least one token.")
    places = np.arange(lengths.max())
    ends = lengths.cumsum()[:, None]
    starts = ends - lengths[:, None]
    index = np.minimum(starts + places, ends - 1)
    ids = np.concatenate(sequences, dtype=np.int64, casting="unsafe")
    return ids[index], places < lengths[:, None]


def padded(mu: Measure) -> Measure:
    """Add dead atoms up to 16, 24, 32, 48, 64, …, so that most lengths compile nothing new.

    `mtt.jit` pads no batch, and its sizes begin at 64, which is too coarse for short texts.
    """
    if is_traced(mu):
        return mu
    places = np.arange(_padded_size(mu.size))
    own = places < mu.size
    index = np.where(own, places, 0)
    atoms_axis = len(mu.batch_shape)
    mu = jax.tree.map(lambda array: np.take(np.asarray(array), index, atoms_axis), mu)
    return unchecked(mu.points, mu.weights * own, mu.times)


def _padded_size(size: int) -> int:
    if size <= 16:
        return 16
    power = next_power_of_two(size)
    three_quarters = power * 3 // 4
    return three_quarters if size <= three_quarters else power


def call_compiled(
    rule: Callable[..., Array], model: PyTree, *measures: Measure, rows: bool = True
) -> Array:
    """Return rule(model, *measures), padded, compiled, and mapped over any batch axes.

    With `rows`, the result has a row for each atom of the last measure, and loses its padding.
    """
    if len({mu.batch_shape for mu in measures}) > 1:
        raise ValueError(f"Each source needs one target, got {' and '.join(map(str, measures))}.")
    y = _call(rule, model, *map(padded, measures))
    return y[..., : measures[-1].size, :] if rows else y


@functools.partial(jax.jit, static_argnums=0)
def _call(rule: Callable[..., Array], model: PyTree, *measures: Measure) -> Array:
    f = functools.partial(rule, model)
    for _ in measures[0].batch_shape:
        f = jax.vmap(f)
    return f(*measures)
