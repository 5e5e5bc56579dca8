"""Validation: the objective on examples that training never sees, the same ones each time."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from mtt.evaluation import (
    FAULTS,
    Code,
    check_task,
    geometry_of,
    measure_fault,
    predict,
    target_fault,
)
from mtt.tasks import Dataset, Example, Task, by_atoms, with_harmless_padding
from mtt.training._batches import blame_on_exploring, keys_of
from mtt.training._objectives import Supervised, Value, value_of
from mtt.training._step import Constants, State
from mtt.training._trainer import Trainer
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
        self._trainer = trainer
        self._task = task
        self._key = key
        self._layout = layout = trainer.layout

        @watched
        def one(
            arrays: tuple[State, Constants], entry: tuple[Example | None, PRNGKeyArray]
        ) -> tuple[Value, Code]:
            stored, (drawing_key, key) = entry
            if isinstance(task, Task):
                example = task.draw(drawing_key, training=True)
            else:
                assert stored is not None
                example = with_harmless_padding(stored)
            example = by_atoms(example, layout.split)
            objective = trainer.objective
            model = trainer.definition.model(*arrays)
            fault = measure_fault(example)
            if not isinstance(objective, Supervised):
                return value_of(objective, model, example, key), fault
            outcome = predict(model, example)  # without a key, which is only for dropout
            loss = objective._loss_of(outcome, example, geometry_of(model, example.mu.dim))
            return Value(loss, {}), jnp.maximum(fault, target_fault(outcome))

        self._compiled = layout.jit(lambda shared, xs: layout.map(one, shared, xs, in_turn=True))

    def __call__(self, parameters: State) -> dict[str, float]:
        """Return the mean "loss", and the mean of each number that the objective names."""
        arrays = parameters, self._trainer.constants
        parts = [self._compiled(arrays, self._layout.place(entry)) for entry in self._entries()]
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
        """Yield batches of a data set's examples, or `None` for a task, with two keys for each."""
        if isinstance(self._task, Task):
            yield None, self._keys(_DRAWN)
            return
        examples = self._task.examples
        indices = self._task.test if len(self._task.test) else self._task.train
        if examples.subsampled(indices):
            indices = np.tile(indices, math.ceil(_FEWEST_SUBSAMPLES / len(indices)))
        keys = self._keys(len(indices))
        for places, batch in examples.chunks(indices, np.random.default_rng(0)):
            yield batch, keys if len(places) == len(keys) else keys[places]

    def _keys(self, count: int) -> PRNGKeyArray:
        return jnp.transpose(keys_of(self._key, _UNUSED_STEP, count))
