"""How much each token matters to a model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from mtt._util.checks import describe, is_traced
from mtt.maps import Attention, Model
from mtt.measure import Measure
from mtt.sequence._arguments import measures_for, output_of
from mtt.sequence._inputs import Given, padded
from mtt.sequence._models import Decoder, EncoderDecoder

_SLIGHT = 1e-12  # a weight that stands for the limit from above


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
    measures = measures_for(model, sequence, target, weights, times)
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
    return output_of(model, [Measure(mu.points, weights, times=mu.times), *others])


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
