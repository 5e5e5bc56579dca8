"""Gives each new network the units of the training data, before its first step."""

import math

import numpy as np

from mtt.training._input_units import new_networks, set_input_units
from mtt.training._moments import moments
from mtt.training._output_units import set_output_units
from mtt.training._samples import FEWEST_EXAMPLES, Sample, first_samples
from mtt.training._trainer import Trainer


def set_units(trainer: Trainer) -> None:
    """Set the units in the trainer's model, from the examples of its first steps."""
    model = trainer.model(trainer.start)
    if not new_networks(model):
        return
    samples = first_samples(trainer)
    # A step is slow, so the loss is taken on few. Rare targets must be among them.
    steps = sorted({*range(math.ceil(FEWEST_EXAMPLES / trainer.batches.size)), _rarest(samples)})

    def loss() -> float:
        trainer.use_constants_of(model)
        return sum(float(trainer.step(trainer.start, step)[1].loss) for step in steps)

    reached = set_input_units(model, trainer.objective, samples)
    if reached:
        set_output_units(reached, samples, loss)
    trainer.use_constants_of(model)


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
