"""The batch of each step. It depends on the seed and the step's number alone, so runs resume."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from mtt.distributed import Layout
from mtt.tasks import Dataset, Example, Task, by_atoms
from mtt.transport import Unconverged, watched

_STEPS_AHEAD = 256  # their examples are picked together, so that no step waits for its own


def keys_of(key: PRNGKeyArray, step: int | Array, batch_size: int) -> PRNGKeyArray:
    """Return two keys for each example: one to draw it, and one for the objective."""
    return jax.random.split(jax.random.fold_in(key, step), (2, batch_size))


def blame_on_exploring(task: Task | Dataset, key: PRNGKeyArray) -> str:
    """Return advice to add to the report of a faulty example, if `explore` drew that example."""
    if not (isinstance(task, Task) and task.explore and task.explores(key)):
        return ""
    mu = jax.jit(lambda key: task.draw(key, training=True).mu)(key)
    count = int(jnp.count_nonzero(mu.weights))
    kind = "a Dirac mass" if count == 1 else f"a measure of {count} atoms"
    return (
        f" It is {kind} that explore={task.explore} drew. Make the target finite on every "
        "measure in the domain, as by a small ridge, or set explore=0."
    )


class Batch(NamedTuple):
    """The examples of one step."""

    examples: Example
    unconverged: Unconverged  # the transport problems in the targets that did not converge


class Batches:
    """Draws fresh examples from a task, or a data set's training examples with replacement."""

    def __init__(self, task: Task | Dataset, size: int, key: PRNGKeyArray, layout: Layout) -> None:
        if isinstance(task, Dataset) and not len(task.train):
            raise ValueError(f"{task} has nothing to train on. Hold out fewer of its examples.")
        self.task = task
        self.size = size
        self._key = key
        self._placed_key = layout.place(key)
        self._seed = np.asarray(jax.random.key_data(key)).tolist()
        self._layout = layout
        self._picks: dict[int, Int[np.ndarray, "steps size"]] = {}
        self._compiled_draw = layout.jit(self.draw)
        self._drawn_early: dict[int, Batch] = {}  # by `local`, and kept for their steps

    @property
    def is_drawn_in_step(self) -> bool:
        """Whether the training step must call `draw` itself, so that no device holds all of it.

        On one device, drawing is a program of its own, which any model can reuse.
        """
        return isinstance(self.task, Task) and self._layout.mesh is not None

    def for_devices(self, step: int) -> Batch | None:
        """Return a step's batch as the training step takes it, or `None` if that draws it."""
        layout = self._layout
        if isinstance(self.task, Task):
            return None if self.is_drawn_in_step else self._drawn(step)
        examples = self._from_dataset(step)
        if layout.atoms is not None:
            examples = by_atoms(examples, layout.place_by_atoms, layout.place)
        return Batch(examples, {})

    def local(self, step: int) -> Example:
        """Return a step's batch of examples, whole and in this process."""
        if isinstance(self.task, Task):
            self._drawn_early[step] = batch = self._drawn(step)
            return self._layout.local(batch.examples)
        return self._from_dataset(step)

    def example(self, step: int, row: int) -> Example:
        """Return one example of a step, on this process's default device."""

        def pick(array: Array | np.ndarray) -> Array:
            if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
                return jnp.asarray(array[row])
            return jax.device_put(np.asarray(array)[row])  # indexing in JAX would compile

        return jax.tree.map(pick, self.local(step))

    def draw(self, key: PRNGKeyArray, step: int) -> Batch:
        """Under `jit`, draw a step's examples from the task."""
        task, layout = self.task, self._layout
        assert isinstance(task, Task)

        @watched
        def one(_: None, key: PRNGKeyArray) -> Example:
            return by_atoms(task.draw(key, training=True), layout.split)

        drawing_keys, _ = keys_of(key, step, self.size)
        return Batch(*layout.map(one, None, drawing_keys))

    def _drawn(self, step: int) -> Batch:
        return self._drawn_early.pop(step, None) or self._compiled_draw(self._placed_key, step)

    def _from_dataset(self, step: int) -> Example:
        data = self.task
        assert isinstance(data, Dataset)
        block, place = divmod(step, _STEPS_AHEAD)
        if block not in self._picks:
            self._picks = {block: np.asarray(_pick(self._key, block, len(data.train), self.size))}
        indices = np.asarray(data.train)[self._picks[block][place]]
        return data.examples.batch(indices, np.random.default_rng([*self._seed, step]))


@functools.partial(jax.jit, static_argnums=3)
def _pick(key: PRNGKeyArray, block: int, count: int, batch_size: int) -> Int[Array, "steps size"]:
    """Choose among `count` examples, for each step of a block."""

    def of_step(step: Array) -> Int[Array, " size"]:
        drawing_keys, _ = keys_of(key, step, batch_size)
        return jax.vmap(lambda key: jax.random.randint(key, (), 0, count))(drawing_keys)

    return jax.vmap(of_step)(block * _STEPS_AHEAD + jnp.arange(_STEPS_AHEAD))
