"""Gives each new network the units of the training data, before its first step."""

import math
from typing import TypeGuard

import numpy as np

from mtt.maps import Flow, LearntNoise, parts_of
from mtt.measure import Measure
from mtt.training._input_units import new_networks, set_input_units
from mtt.training._moments import moments, usable
from mtt.training._output_units import set_output_units
from mtt.training._samples import FEWEST_EXAMPLES, Sample, duration_of, first_samples, targets_of
from mtt.training._trainer import Trainer


def set_units(trainer: Trainer) -> None:
    """Set the units in the trainer's model, from the examples of its first steps."""
    model = trainer.model(trainer.start)
    noisy = [part for part in parts_of(model) if _has_new_noise(part)]
    if not (noisy or new_networks(model)):
        return
    samples = first_samples(trainer)
    for flow in noisy:
        _set_unit_of_noise(flow, samples)
    # A step is slow, so the loss is taken on few. Rare targets must be among them.
    steps = sorted({*range(math.ceil(FEWEST_EXAMPLES / trainer.batches.size)), _rarest(samples)})

    def loss() -> float:
        trainer.use_constants_of(model)
        return sum(float(trainer.step(trainer.start, step)[1].loss) for step in steps)

    reached = set_input_units(model, trainer.objective, samples)
    if reached:
        set_output_units(reached, samples, loss)
    trainer.use_constants_of(model)


def _has_new_noise(part: object) -> TypeGuard[Flow]:
    return isinstance(part, Flow) and isinstance(part.noise, LearntNoise) and part.noise.is_new


def _set_unit_of_noise(flow: Flow, samples: list[Sample]) -> None:
    """Take the spread of the later samples, or else that of the inputs, over the root of time."""
    assert isinstance(flow.noise, LearntNoise)
    are_measures = isinstance(samples[0].target, Measure)
    mean, spread = moments(targets_of(samples) if are_measures else [x.atoms for x in samples])
    space = flow.input_geometry().place_dim(samples[0].examples.mu.dim)
    if flow.noise.dim in (None, len(spread[:space])):  # or else the flow acts on other points
        lengths = usable(spread, mean)[:space]
        flow.noise.set_unit(lengths / abs(duration_of(flow, samples) or 1) ** 0.5)


def _rarest(samples: list[Sample]) -> int:
    """Return the step whose targets lie farthest from the mean of all."""
    targets = {x.step: x.targets.live() for x in samples if x.targets is not None}
    if not targets:
        return 0
    mean, _ = moments(list(targets.values()))

    def variance(step: int) -> float:
        values, weights = targets[step]
        return weights @ np.square(values - mean).sum(1)

    return max(targets, key=variance)
