"""From the forms in which users give a sequence to a measure, and to one compiled call on it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array, ArrayLike

from mtt._util.checks import describe, is_traced, real_array
from mtt.measure import Measure, stack
from mtt.measure._measure import unchecked
from mtt.sequence._atoms import id_array, tokens
from mtt.sequence._embedding import Embedding

# Text, ids (n,), features (n, d) or a measure, or a batch of any of them.
Given = str | ArrayLike | Measure | Sequence[Any]
T = TypeVar("T")


def is_batch(embedding: Embedding, given: Any) -> bool:
    """Whether these are several sequences. A `Measure` keeps its own batch axes."""
    rank, inner = 0, given
    while isinstance(inner, list | tuple) and inner:
        rank, inner = rank + 1, inner[0]
    if isinstance(inner, str | Measure):
        return rank > 0
    if isinstance(inner, np.ndarray) and inner.dtype.kind in "OUT":
        return rank + inner.ndim > 0
    return rank + np.ndim(inner) > (1 if embedding.features is None else 2)


def each(given: Any, **options: Any) -> list[tuple[Any, ...]]:
    """The sequences of a batch, each with its own entry of each option."""
    if not len(given):
        raise ValueError("The batch is empty. Give it at least one sequence.")
    columns = [given]
    for name, values in options.items():
        if values is not None and (not hasattr(values, "__len__") or len(values) != len(given)):
            raise ValueError(
                f"A batch of {len(given)} sequences needs {name} for each, got {describe(values)}."
            )
        columns.append([None] * len(given) if values is None else values)
    return list(zip(*columns, strict=True))


def numbered(read: Callable[..., T], rows: Iterable[tuple[Any, ...]]) -> list[T]:
    """read(*row) for each row, with the row's number in any error."""
    results = []
    for i, row in enumerate(rows):
        try:
            results.append(read(*row))
        except ValueError as error:
            raise ValueError(f"Sequence {i}: {error}") from None
    return results


def ids_of(embedding: Embedding, given: Any) -> Any:
    """One sequence's ids."""
    if isinstance(given, Measure):
        raise ValueError(f"Expected text or ids, got {given}.")
    if not isinstance(given, str):
        return id_array(given, "A sequence's ids")
    if embedding.tokenizer is None:
        raise ValueError(
            f"Got the text {describe(given)}, but the model has no tokenizer. Pass ids. For text, "
            "a pretrained model needs a tokenizer.json, and an Embedding needs tokenizer=."
        )
    return embedding.tokenizer.encode(given)


def as_measure(embedding: Embedding, given: Any, weights: Any = None, times: Any = None) -> Measure:
    """A measure, or a batch of them, on which the embedding is defined."""
    if isinstance(given, Measure):
        if weights is not None or times is not None:
            raise ValueError("A Measure has its own weights and times. Pass them to it, not here.")
        embedding._check(given.points, given.times, given.weights)
        return given
    if is_batch(embedding, given):
        rows = each(given, weights=weights, times=times)
        plain = weights is None and times is None and embedding.features is None
        if not plain or any(isinstance(row[0], Measure) or is_traced(row[0]) for row in rows):
            return _stacked(numbered(functools.partial(as_measure, embedding), rows))
        # Many times quicker than a measure for each sequence.
        ids, live = right_padded(numbered(functools.partial(ids_of, embedding), each(given)))
        return as_measure(embedding, tokens(ids, live, times=live.cumsum(1) - 1))
    if embedding.features is None or isinstance(given, str):
        mu = tokens(ids_of(embedding, given), weights, times=times)
    else:
        rows = real_array(given, "A sequence's features")
        order = np.arange(len(rows) if rows.ndim else 0)
        mu = Measure(rows, weights, times=order if times is None else times)
    embedding._check(mu.points, mu.times, None if is_traced(mu.weights) else mu.weights)
    return mu


def _stacked(measures: list[Measure]) -> Measure:
    """Padded with dead copies of each one's last atom, so that the last row is always its."""
    batch = stack(measures)
    sizes = np.array([mu.size for mu in measures])[:, None]
    index = np.arange(len(sizes))[:, None], np.minimum(np.arange(batch.size), sizes - 1)
    times = None if batch.times is None else batch.times[index]
    return unchecked(batch.points[index], batch.weights, times)


def right_padded(sequences: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Ids as one array (batch, n), padded with each row's last, and where they are no padding."""
    lengths = np.array([len(ids) for ids in sequences])
    if not lengths.all():
        raise ValueError(f"Sequence {lengths.argmin()} is empty. Give it at least one token.")
    places, ends = np.arange(lengths.max()), lengths.cumsum()[:, None]
    index = np.minimum(ends - lengths[:, None] + places, ends - 1)
    ids = np.concatenate(sequences, dtype=np.int64, casting="unsafe")
    return ids[index], places < lengths[:, None]


def padded(mu: Measure) -> Measure:
    """With dead atoms up to 16, 24, 32, 48, 64, …, so that most lengths compile nothing new."""
    if is_traced(mu):
        return mu
    power = max(16, 1 << (mu.size - 1).bit_length())
    size = power * 3 // 4 if 16 < power * 3 // 4 >= mu.size else power
    axis, real = len(mu.batch_shape), np.arange(size) < mu.size
    index = np.where(real, np.arange(size), 0)
    mu = jax.tree.map(lambda array: np.take(np.asarray(array), index, axis), mu)
    return unchecked(mu.points, mu.weights * real, mu.times)


def call(rule: Callable[..., Array], model: Any, *measures: Measure, rows: bool = True) -> Array:
    """rule(model, *measures), over any batch axes. With `rows`, one for each atom of the last."""
    if len({mu.batch_shape for mu in measures}) > 1:
        raise ValueError(f"Each source needs one target, got {' and '.join(map(str, measures))}.")
    y = _call(rule, model, *map(padded, measures))
    return y[..., : measures[-1].size, :] if rows else y


@functools.partial(jax.jit, static_argnums=0)
def _call(rule: Callable[..., Array], model: Any, *measures: Measure) -> Array:
    f = functools.partial(rule, model)
    for _ in measures[0].batch_shape:
        f = jax.vmap(f)
    return f(*measures)
