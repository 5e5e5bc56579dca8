"""The objective on examples that training never sees, and that are the same each time."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from mtt.evaluation import FAULTS, Code, check_task, measure_fault, run, target_fault
from mtt.tasks import Dataset, Example, Task, by_atoms, with_shared_atoms
from mtt.training._batches import blame_on_exploring, example_of, keys_of
from mtt.training._objectives import Supervised, Value, value_of
from mtt.training._program import State
from mtt.training._step import Trainer
from mtt.transport import report, watched

_UNUSED_STEP = 2**32 - 2  # neither training nor `evaluate` draws these examples
_DRAWN = 64  # examples of a task
_FEWEST_SUBSAMPLES = 16  # so that a few large measures are each sampled several times


def check_validation(validation: object, task: Task | Dataset) -> None:
    """Refuse what would give no score, or a score on the training examples."""
    check_task(validation, "validation")
    if validation is task and isinstance(task, Dataset) and not len(task.test):
        raise ValueError(
            f"validation is the training data, {task}. Make it with holdout > 0, or pass another."
        )


class Validator:
    """Scores parameters by the mean of the objective, and of each of its named numbers."""

    def __init__(self, trainer: Trainer, task: Task | Dataset, key: PRNGKeyArray) -> None:
        self._task = task
        self._key = key
        self._layout = layout = trainer.layout

        @watched
        def one(
            parameters: State, entry: tuple[Example | None, PRNGKeyArray]
        ) -> tuple[Value, Code]:
            stored, (drawing_key, key) = entry
            example = by_atoms(example_of(task, stored, drawing_key), layout.split)
            objective = trainer.objective
            model = trainer.program.model(parameters)
            fault = measure_fault(example)
            if not isinstance(objective, Supervised):
                return value_of(objective, model, with_shared_atoms(example), key), fault
            outcome = run(model, example)  # without a key, which is only for dropout
            loss = objective._loss_of(outcome, example)
            return Value(loss, {}), jnp.maximum(fault, target_fault(outcome))

        self._compiled = layout.jit(lambda shared, xs: layout.map(one, shared, xs, in_turn=True))

    def __call__(self, parameters: State) -> dict[str, float]:
        """The "loss", and the objective's numbers."""
        parts = [self._compiled(parameters, self._layout.place(entry)) for entry in self._entries()]
        outcomes, unconverged = zip(*parts, strict=True)
        for some in unconverged:
            report(some, "In validation: ")
        values, faults = jax.tree.map(lambda *arrays: np.concatenate(arrays), *outcomes)
        if faults.any():
            drawing_key, _ = self._keys(len(faults))[faults.argmax()]
            origin = blame_on_exploring(self._task, drawing_key)
            raise ValueError(f"An example for validation {FAULTS[faults.max()]}.{origin}")
        named = {"loss": values.loss} | values.numbers
        return {name: float(each.mean(dtype=float)) for name, each in named.items()}

    def _entries(self) -> Iterator[tuple[Example | None, PRNGKeyArray]]:
        """Batches of any stored examples, with two keys for each."""
        if isinstance(self._task, Task):
            yield None, self._keys(_DRAWN)
            return
        examples = self._task._examples
        indices = self._task.test if len(self._task.test) else self._task.train
        if examples.subsampled(indices):
            indices = np.tile(indices, math.ceil(_FEWEST_SUBSAMPLES / len(indices)))
        keys = self._keys(len(indices))
        for places, batch in examples.chunks(indices, np.random.default_rng(0)):
            yield batch, keys if len(places) == len(keys) else keys[places]

    def _keys(self, count: int) -> PRNGKeyArray:
        return jnp.transpose(keys_of(self._key, _UNUSED_STEP, count))
