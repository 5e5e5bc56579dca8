"""Measures how much each token matters to a model's output."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from mtt._util import Numbers, describe, is_traced
from mtt.maps import Model, is_causal
from mtt.measure import Measure
from mtt.sequence._arguments import measures_for, output_of, total_weight
from mtt.sequence._decoder import Decoder
from mtt.sequence._encoder_decoder import EncoderDecoder
from mtt.sequence._inputs import SequenceLike, padded

_SLIGHT = 1e-12  # a weight that stands for the limit from above


def influence(
    model: Model,
    sequence: SequenceLike,
    target: SequenceLike | None = None,
    *,
    score: Callable[[PyTree], Numbers] | None = None,
    weights: Numbers | None = None,
    times: Numbers | None = None,
) -> Float[Array, " n"]:
    """Return how much each token matters: the derivative of a score in the token's weight.

    It takes one backward pass. At a weight of zero the derivative is one-sided, so it also tells
    what a masked token would do.

    A unit of weight is one copy of a token. For a `Measure`, it is the whole mass. Only ratios of
    weights count, so the weighted sum of the influences is zero.

    Args:
        model: An in-context map, a head, or an `EncoderDecoder`.
        sequence: One sequence, as `Encoder.encode` takes it. A `Measure` suits every model.
        target: The decoder's input, for an `EncoderDecoder`.
        score: A function from the model's output to a number. An in-context map's output is its
            pushforward, whose `points` are the rows of outputs, and whose `mean()` pools them. For
            a model that generates, the default is the log-probability of its likeliest next token.
        weights: Where to take the derivative. The default is 1 for each token.
        times: The sequence's times.

    Returns:
        One derivative for each token, of shape (n,).

    >>> import jax.numpy as jnp
    >>> import mtt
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
    mu = measures[0]
    written = measures[-1]  # the output has a row for each of its atoms
    padded_mu, *targets = map(padded, measures)
    mass = total_weight(model, sequence, weights, mu.size)

    # The score stays out of jit, which would freeze whatever it closes over.
    def value(weights: Float[Array, " n"]) -> Float[Array, ""]:
        weights = jnp.pad(weights, (0, padded_mu.size - mu.size))
        output = _reweighted(model, weights, padded_mu, targets)
        if targets or (isinstance(output, Measure) and output.size == padded_mu.size):
            output = jax.tree.map(lambda rows: rows[: written.size], output)
        number = jnp.asarray(score(output) if score else _confidence(output, written))
        if number.size != 1:
            raise ValueError(f"score must return one number, got {describe(number)}.")
        return number.reshape(()).astype(float)

    gradient = jax.grad(value)(mu.weights)
    blind = _sees_no_mass(model, mu)
    if is_traced(blind):
        return jnp.where(blind, jnp.nan, gradient) / mass
    for j in np.flatnonzero(blind):
        from_above = jax.grad(value)(mu.weights.at[j].set(_SLIGHT))
        gradient = gradient.at[j].set(from_above[j])
    return gradient / mass


@jax.jit
def _reweighted(model: Model, weights: Array, mu: Measure, targets: list[Measure]) -> PyTree:
    """Return the model's output for the atoms of μ with these weights."""
    return output_of(model, [Measure(mu.points, weights, times=mu.times), *targets])


def _sees_no_mass(model: Model, mu: Measure) -> Bool[Array, " n"]:
    """Find the atoms that see no mass. Their outputs jump when they get the least weight."""
    if isinstance(model, EncoderDecoder) or mu.times is None or not is_causal(model):
        return jnp.zeros(mu.size, bool)
    live_times = jnp.where(mu.weights > 0, mu.times, mu.times[mu.weights.argmax()])
    return mu.times < live_times.min()


def _confidence(output: Measure | Array, written: Measure) -> Float[Array, ""]:
    """Return the log-probability of the likeliest token to follow the latest one."""
    logits = output.points if isinstance(output, Measure) else output
    # Among atoms of one time, the heaviest, so that padding is never taken.
    latest = jnp.lexsort((written.weights, cast(Array, written.times)))[-1]
    return jax.nn.log_softmax(logits[latest]).max()
