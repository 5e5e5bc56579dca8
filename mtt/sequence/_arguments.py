"""One way to call every kind of model on a sequence."""

from typing import Any

from flax import nnx

from mtt._util.checks import describe
from mtt.maps import InContextMap, Model
from mtt.measure import Measure
from mtt.measure._measure import check_measure
from mtt.sequence._embedding import Embedding
from mtt.sequence._inputs import as_measure
from mtt.sequence._models import EncoderDecoder


def output_of(model: Any, measures: list[Measure]) -> Any:
    """𝒯(μ) for an in-context map, and otherwise what a call returns."""
    return model.push(*measures) if isinstance(model, InContextMap) else model(*measures)


def measures_for(model: Any, sequence: Any, target: Any, weights: Any, times: Any) -> list[Measure]:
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
