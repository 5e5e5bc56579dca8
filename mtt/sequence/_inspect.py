"""What a model attends to, and how much each token matters to it."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from mtt._checks import describe, is_traced
from mtt.kernels._softmax import clean, logits, peak, quotient, tilt
from mtt.maps import Attention, InContextMap, Model
from mtt.maps._attention import Context
from mtt.maps._base import Times
from mtt.measure import Measure, check_measure, unchecked
from mtt.sequence._embedding import Embedding
from mtt.sequence._inputs import Given, as_measure, padded
from mtt.sequence._models import Decoder, EncoderDecoder

Part = Literal["cross", "encoder", "decoder"]

_SLIGHT = 1e-12  # a weight that stands for the limit from above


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

    >>> one = np.ones((1, 1, 1))
    >>> gamma = mtt.Attention.from_weights(0 * one, one, one, one, causal=True)
    >>> mu = mtt.Measure([[1], [2]], [1, 3], times=[0, 1])
    >>> print(np.array(mtt.sequence.attention(gamma, mu).weights).round(4))
    [[1.   0.  ]
     [0.25 0.75]]
    """
    measures = _measures(model, sequence, target, weights, times)
    if isinstance(model, EncoderDecoder):
        part = "cross" if part is None else part
    if part not in (("cross", "encoder", "decoder") if len(measures) == 2 else (None,)):
        raise ValueError(
            f'part is for an EncoderDecoder, and is "cross", "encoder" or "decoder", got {part!r}.'
        )
    heads = _attention(model, list(map(padded, measures)), part, _index(layer, "layer"))
    context, queries = measures[part == "decoder"], measures[0 if part == "encoder" else -1]
    matrix = heads.mean(0) if head is None else _pick(heads, _index(head, "head"), "head")
    atoms = jax.tree.map(lambda x: jnp.broadcast_to(x, (queries.size, *x.shape)), context)
    result = unchecked(atoms.points, matrix[: queries.size, : context.size], atoms.times)
    vars(result)["cross"] = part == "cross"  # so that a picture does not mistake its queries
    return result


def _index(value: Any, name: str) -> int:
    if not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be a whole number, got {describe(value)}.")
    return int(value)


def _pick(entries: Any, index: int, name: str) -> Any:
    if not -len(entries) <= index < len(entries):
        raise ValueError(f"There is no {name} {index}: the model has {len(entries)}, from 0 on.")
    return entries[index]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _attention(
    model: Model, measures: list[Measure], part: Part | None, layer: int
) -> Float[Array, "H m n"]:
    seen: list[tuple[Array, Context, Times]] = []
    model = nnx.clone(model)
    for path, module in nnx.iter_modules(model):
        watched = part is None or part == ("cross" if "cross" in path else path and path[0])
        if isinstance(module, Attention) and watched:
            module._watcher = lambda q, context, times: seen.append((q, context, times))
    _output(model, measures)

    q, (k, v, w, key_times), query_times = _pick(seen, layer, "attention layer")
    times = None if query_times is None or key_times is None else (query_times, key_times)
    q, k, v = (x.astype(jnp.result_type(x, jnp.float32)) for x in (q, k, v))
    s = logits(q, clean(k, v, w, times)[0], times)
    p = tilt(s, w, peak(s, w))
    return quotient(p, p.sum(-1, keepdims=True))


def influence(
    model: Model,
    sequence: Given,
    target: Given | None = None,
    *,
    score: Callable[[Any], ArrayLike] | None = None,
    weights: ArrayLike | None = None,
    times: ArrayLike | None = None,
) -> Float[Array, " n"]:
    """The derivative of a score in each token's weight. At weight zero it is one-sided.

    A unit of weight is one copy of a token. For a `Measure`, it is the whole mass. Only ratios of
    weights count, so the weighted sum of the influences is zero.

    Args:
        model: An in-context map, a head, or an `EncoderDecoder`.
        sequence: One sequence, as `Encoder.encode` takes it. A `Measure` suits every model.
        target: The decoder's input, for an `EncoderDecoder`.
        score: A number, from what the model returns. For an in-context map that is the measure
            𝒯(μ), whose `points` are the rows of outputs, and whose `mean()` pools them. A model
            that generates has a default: the log-probability of its likeliest next token.
        weights: Where to take the derivative. The default is 1 for each token.
        times: The sequence's times.

    >>> mean = mtt.Readout(mtt.Pointwise(jnp.abs))
    >>> mtt.sequence.influence(mean, mtt.Measure([[1], [5]]), score=jnp.sum).tolist()
    [-2.0, 2.0]
    """
    measures = _measures(model, sequence, target, weights, times)
    if score is None and not isinstance(model, Decoder | EncoderDecoder):
        raise ValueError(
            f"A {type(model).__name__} has no next token to score. Pass score=, a function from "
            "its output to a number, such as lambda nu: nu.mean()[0] for an in-context map."
        )
    if score is not None and not callable(score):
        raise ValueError(f"score must be a function of the model's output, got {describe(score)}.")
    if isinstance(sequence, Measure):
        mass: Any = 1
    else:
        mass = measures[0].size if weights is None else jnp.asarray(weights, float).sum()
    mu, (spacious, *others) = measures[0], map(padded, measures)

    # The score stays out of jit, which would freeze whatever it closes over.
    def value(weights: Array) -> Array:
        weights = jnp.pad(weights, (0, spacious.size - mu.size))
        output = _reweighted(model, weights, spacious, others)
        if others or (isinstance(output, Measure) and output.size == spacious.size):
            output = jax.tree.map(lambda rows: rows[: measures[-1].size], output)
        number = jnp.asarray(score(output) if score else _confidence(output, measures[-1]))
        if number.size != 1:
            raise ValueError(f"score must return one number, got {describe(number)}.")
        return number.reshape(()).astype(float)

    gradient, unseeing = jax.grad(value)(mu.weights), _unseeing(model, mu)
    if is_traced(unseeing):
        return jnp.where(unseeing, jnp.nan, gradient) / mass
    for j in np.flatnonzero(unseeing):
        gradient = gradient.at[j].set(jax.grad(value)(mu.weights.at[j].set(_SLIGHT))[j])
    return gradient / mass


@jax.jit
def _reweighted(model: Model, weights: Array, mu: Measure, others: list[Measure]) -> Any:
    return _output(model, [Measure(mu.points, weights, times=mu.times), *others])


def _unseeing(model: Model, mu: Measure) -> Array:
    """The atoms that see no mass. With the least weight they see themselves, which is a jump."""
    layers = (layer for _, layer in nnx.iter_modules(model) if isinstance(layer, Attention))
    if isinstance(model, EncoderDecoder) or mu.times is None or not any(x.causal for x in layers):
        return jnp.zeros(mu.size, bool)
    return mu.times < jnp.where(mu.weights > 0, mu.times, mu.times[mu.weights.argmax()]).min()


def _confidence(output: Measure | Array, written: Measure) -> Array:
    """The log-probability of the likeliest token to follow the latest one."""
    rows = output.points if isinstance(output, Measure) else output
    times: Any = written.times
    # Among atoms of one time, the heaviest, so that padding is never taken.
    return jax.nn.log_softmax(rows[jnp.lexsort((written.weights, times))[-1]]).max()


def _output(model: Any, measures: list[Measure]) -> Any:
    return model.push(*measures) if isinstance(model, InContextMap) else model(*measures)


def _measures(model: Any, sequence: Any, target: Any, weights: Any, times: Any) -> list[Measure]:
    """The model's arguments."""
    if not isinstance(model, Model):
        raise ValueError(f"model must be one of mtt's models, got {describe(model)}.")
    if isinstance(model, EncoderDecoder) == (target is None):
        raise ValueError(
            "An EncoderDecoder needs a target, which begins with its start token, and no other "
            f"model takes one. Got a {type(model).__name__} and target={describe(target)}."
        )
    if isinstance(model, EncoderDecoder):
        source = as_measure(model.source, sequence, weights, times)
        measures = [source, as_measure(model._parts()[0], target)]
    elif found := [m for _, m in nnx.iter_modules(model) if isinstance(m, Embedding)]:
        direct = isinstance(sequence, Measure) and weights is None and times is None
        measures = [
            sequence
            if direct and len(found) > 1
            else as_measure(found[0], sequence, weights, times)
        ]
    elif weights is not None or times is not None:
        raise ValueError(
            "A model with no Embedding takes a Measure, with its own weights and times."
        )
    else:
        measures = [sequence]
    for mu in measures:
        check_measure(mu, "The sequence")
    return measures
