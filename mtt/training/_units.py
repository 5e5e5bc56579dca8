"""Gives each new network the units of the training data, before its first step."""

import math

from mtt.training._input_units import new_networks, set_input_units
from mtt.training._output_units import set_output_units
from mtt.training._trainer import Trainer

_EXAMPLES = 32  # they give a scale to about a tenth, and training hardly notices a factor of two


def set_units(trainer: Trainer) -> None:
    """Set the units in the trainer's model, from the examples of its first steps."""
    model = trainer.model(trainer.start)
    if not new_networks(model):
        return
    steps = range(math.ceil(_EXAMPLES / trainer.batches.size))
    calls = [call for step in steps for call in trainer.calls(step)][:_EXAMPLES]

    def loss() -> float:
        trainer.use_constants_of(model)
        return sum(float(trainer.step(trainer.start, step)[1].loss) for step in steps)

    reached = set_input_units(model, trainer.objective, calls)
    if reached:
        set_output_units(reached, [example for example, _ in calls], loss)
    trainer.use_constants_of(model)
