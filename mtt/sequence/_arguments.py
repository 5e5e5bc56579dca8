"""Lets `attention` and `influence` call every kind of model on a sequence in the same way."""

from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from mtt._util import Numbers, describe
from mtt.maps import InContextMap, Model
from mtt.measure import Measure, check_measure
from mtt.sequence._embedding import Embedding
from mtt.sequence._encoder_decoder import EncoderDecoder
from mtt.sequence._inputs import SequenceLike, as_measure, ids_of, unpadded_weights


def output_of(model: Model, measures: list[Measure]) -> PyTree:
    """Return the pushforward of an in-context map, or what any other model's call returns."""
    if isinstance(model, InContextMap):
        return model.push(*measures)
    return cast(Callable[..., PyTree], model)(*measures)


def measures_for(
    model: Model,
    sequence: SequenceLike,
    target: SequenceLike | None,
    weights: Numbers | None,
    times: Numbers | None,
) -> list[Measure]:
    """Return the measures to call the model on: the sequence, and any target."""
    if not isinstance(model, Model):
        raise ValueError(f"model must be one of mtt's models, got {describe(model)}.")
    if isinstance(model, EncoderDecoder) == (target is None):
        raise ValueError(
            "An EncoderDecoder needs a target, which begins with its start token, and no other "
            f"model takes one. Got a {type(model).__name__} and target={describe(target)}."
        )
    if isinstance(model, EncoderDecoder) and target is not None:
        source = as_measure(model.source, sequence, weights, times)
        measures = [source, as_measure(model.target_embedding, target)]
    else:
        measures = [_only_measure(model, sequence, weights, times)]
    for mu in measures:
        check_measure(mu, "The sequence")
    return measures


def total_weight(
    model: Model, sequence: SequenceLike, weights: Numbers | None, size: int
) -> Array | int:
    """Return the sum of a sequence's weights, before its measure scales them to sum to 1."""
    if isinstance(sequence, Measure):
        return 1
    embedding = model.source if isinstance(model, EncoderDecoder) else _embeddings(model)[0]
    if embedding.padding is not None:
        weights = unpadded_weights(embedding, ids_of(embedding, sequence), weights)
    return size if weights is None else jnp.asarray(weights, float).sum()


def _embeddings(model: Model) -> list[Embedding]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, Embedding)]


def _only_measure(
    model: Model, sequence: SequenceLike, weights: Numbers | None, times: Numbers | None
) -> Measure:
    """Read the sequence with the model's embedding, or require a measure if it has none."""
    embeddings = _embeddings(model)
    alone = weights is None and times is None
    if not embeddings:
        if not alone:
            raise ValueError(
                "A model with no Embedding takes a Measure, with its own weights and times."
            )
        return cast(Measure, sequence)  # the caller checks that
    if len(embeddings) > 1 and alone and isinstance(sequence, Measure):
        return sequence  # there is no telling which embedding acts first
    return as_measure(embeddings[0], sequence, weights, times)
