"""What a model attends to."""

import functools
import numbers
from collections.abc import Sequence
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from mtt._util import describe
from mtt.kernels import clean, logits, peak, quotient, tilt
from mtt.maps import Attention, Context, Model, Times
from mtt.measure import Measure, unchecked
from mtt.sequence._arguments import measures_for, output_of
from mtt.sequence._inputs import Given, padded
from mtt.sequence._models import EncoderDecoder

Part = Literal["cross", "encoder", "decoder"]
T = TypeVar("T")


def attention(
    model: Model,
    sequence: Given,
    target: Given | None = None,
    *,
    layer: int = -1,
    head: int | None = None,
    weights: ArrayLike | None = None,
    times: ArrayLike | None = None,
    part: Part | None = None,
) -> Measure:
    """For each query x, the measure dμₓ(y) ∝ exp(⟨Qx, Ky⟩/√k) dμ(y) that a head averages over.

    The result is a batch, with one measure on the context's own atoms for each query. So its
    `weights` are the usual matrix. A query that sees no mass has a row of zeros.

    Args:
        model: Any model that holds `mtt.Attention`.
        sequence: One sequence, as `Encoder.encode` takes it. A `Measure` suits every model.
        target: The decoder's input, for an `EncoderDecoder`.
        layer: The layer's number, in the order in which they act. Negative ones count from the end.
        head: The head's number. The default is the mean of all.
        weights: The sequence's weights.
        times: The sequence's times.
        part: For an `EncoderDecoder`: "cross", which is the default, "encoder" or "decoder".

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
    heads = _attention(model, list(map(padded, measures)), part, _index(layer, "layer"))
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


def _part_at(path: tuple[object, ...]) -> object:
    """Which part of an `EncoderDecoder` a layer belongs to."""
    if "cross" in path:
        return "cross"
    return next(iter(path), None)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _attention(
    model: Model, measures: list[Measure], part: Part | None, layer: int
) -> Float[Array, "H m n"]:
    seen: list[tuple[Array, Context, Times]] = []
    model = nnx.clone(model)
    for path, module in nnx.iter_modules(model):
        if isinstance(module, Attention) and part in (None, _part_at(path)):
            module._watcher = lambda q, context, times: seen.append((q, context, times))
    output_of(model, measures)

    q, (k, v, w, key_times), query_times = _pick(seen, layer, "attention layer")
    times = None if query_times is None or key_times is None else (query_times, key_times)
    q, k, v = (x.astype(jnp.result_type(x, jnp.float32)) for x in (q, k, v))
    s = logits(q, clean(k, v, w, times)[0], times)
    p = tilt(s, w, peak(s, w))
    return quotient(p, p.sum(-1, keepdims=True))
