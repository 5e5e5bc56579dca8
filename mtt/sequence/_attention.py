"""Reads a model's attention weights."""

import functools
import numbers
from collections.abc import Sequence
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mtt._util import describe
from mtt.maps import Model, attention_weights
from mtt.measure import Measure, unchecked
from mtt.sequence._arguments import measures_for
from mtt.sequence._encoder_decoder import EncoderDecoder
from mtt.sequence._inputs import SequenceLike, padded

Part = Literal["cross", "encoder", "decoder"]
T = TypeVar("T")


def attention(
    model: Model,
    sequence: SequenceLike,
    target: SequenceLike | None = None,
    *,
    layer: int = -1,
    head: int | None = None,
    weights: ArrayLike | None = None,
    times: ArrayLike | None = None,
    part: Part | None = None,
) -> Measure:
    """Return the attention weights of one layer, to inspect or to draw with `mtt.plot.attention`.

    For each query x, a head averages over the measure dμₓ(y) ∝ exp(⟨Qx, Ky⟩/√k) dμ(y).

    Args:
        model: Any model that `mtt.attention_weights` takes.
        sequence: One sequence, as `Encoder.encode` takes it. A `Measure` suits every model.
        target: The decoder's input, for an `EncoderDecoder`.
        layer: The layer's number, in the order in which they act. Negative ones count from the end.
        head: The head's number. The default is the mean of all.
        weights: The sequence's weights.
        times: The sequence's times.
        part: For an `EncoderDecoder`: "cross", which is the default, "encoder" or "decoder".

    Returns:
        A batch of those measures, one for each query, on the context's own atoms. So its `weights`
        are the usual m × n matrix. A query that sees no mass has a row of zeros. Its
        attribute `cross` says whether the queries are another sequence than the context.

    >>> import numpy as np
    >>> import mtt
    >>> one = np.ones((1, 1, 1))
    >>> gamma = mtt.Attention.from_weights(0 * one, one, one, one, causal=True)
    >>> mu = mtt.Measure([[1], [2]], [1, 3], times=[0, 1])
    >>> print(np.array(mtt.sequence.attention(gamma, mu).weights).round(4))
    [[1.   0.  ]
     [0.25 0.75]]
    """
    measures = measures_for(model, sequence, target, weights, times)
    if isinstance(model, EncoderDecoder):
        part = "cross" if part is None else part
    if part not in (("cross", "encoder", "decoder") if len(measures) == 2 else (None,)):
        raise ValueError(
            f'part is for an EncoderDecoder, and is "cross", "encoder" or "decoder", got {part!r}.'
        )
    heads = _weights(model, list(map(padded, measures)), part, _index(layer, "layer"))
    heads = heads.swapaxes(0, 1)
    source, written = measures[0], measures[-1]
    context = written if part == "decoder" else source
    queries = source if part == "encoder" else written
    matrix = heads.mean(0) if head is None else _pick(list(heads), _index(head, "head"), "head")
    atoms = jax.tree.map(lambda x: jnp.broadcast_to(x, (queries.size, *x.shape)), context)
    result = unchecked(atoms.points, matrix[: queries.size, : context.size], atoms.times)
    vars(result)["cross"] = part == "cross"  # so that a picture does not mistake its queries
    return result


def _index(value: object, name: str) -> int:
    if not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be a whole number, got {describe(value)}.")
    return int(value)


def _pick(entries: Sequence[T], index: int, name: str) -> T:
    if not -len(entries) <= index < len(entries):
        raise ValueError(f"There is no {name} {index}: the model has {len(entries)}, from 0 on.")
    return entries[index]


def _layers_of(part: Part | None, layers: list[T]) -> list[T]:
    """Select one part of an `EncoderDecoder`, whose decoder alternates its two attentions."""
    depth = len(layers) // 3
    parts = {"encoder": slice(depth), "decoder": slice(depth, None, 2)}
    parts["cross"] = slice(depth + 1, None, 2)
    return layers if part is None else layers[parts[part]]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _weights(
    model: Model, measures: list[Measure], part: Part | None, layer: int
) -> Float[Array, "m H n"]:
    """Return the weights of one layer. Under `jit`, those of the others are never computed."""
    return _pick(_layers_of(part, attention_weights(model, *measures)), layer, "attention layer")
