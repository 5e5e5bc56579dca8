"""Where batches come from. Each depends on the seed and its step's number alone, so runs resume."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from mtt.distributed import Layout
from mtt.tasks import Dataset, Example, Task, by_atoms, with_harmless_padding

_STEPS_AHEAD = 256  # whose picks are drawn together, so that a step need not wait for its own


def keys_of(key: PRNGKeyArray, step: int | Array, batch_size: int) -> PRNGKeyArray:
    """For each example, one key to draw it and one for the objective. They depend on no mesh."""
    return jax.random.split(jax.random.fold_in(key, step), (2, batch_size))


def example_of(task: Task | Dataset | None, stored: Example | None, key: PRNGKeyArray) -> Example:
    """Under `jit`: a task's fresh example, or a data set's stored one."""
    if isinstance(task, Task):
        return task._draw(key, training=True)
    assert stored is not None
    return with_harmless_padding(stored)


def blame_on_exploring(task: Task | Dataset, key: PRNGKeyArray) -> str:
    """Sentences to add to a fault in this key's example, if `explore` drew that."""
    if not (isinstance(task, Task) and task.explore and task._explores(key)):
        return ""
    mu = jax.jit(lambda key: example_of(task, None, key).mu)(key)
    count = int(jnp.count_nonzero(mu.weights))
    kind = "a Dirac mass" if count == 1 else f"a measure of {count} atoms"
    return (
        f" It is {kind} that explore={task.explore} drew. Make the target finite on every "
        "measure in the domain, as by a small ridge, or set explore=0."
    )


class Batches:
    """A data set's training examples, drawn with replacement on the host. A task stores none."""

    def __init__(self, task: Task | Dataset, size: int, key: PRNGKeyArray, layout: Layout) -> None:
        if isinstance(task, Dataset) and not len(task.train):
            raise ValueError(f"{task} has nothing to train on. Hold out fewer of its examples.")
        self.task = task
        self.size = size
        self._key = key
        self._seed = np.asarray(jax.random.key_data(key)).tolist()
        self._layout = layout
        self._drawn: dict[int, Int[np.ndarray, "steps size"]] = {}

    def stored(self, step: int) -> Example | None:
        """A step's batch."""
        if isinstance(self.task, Task):
            return None
        block, place = divmod(step, _STEPS_AHEAD)
        if block not in self._drawn:
            picks = _picks(self._key, block, len(self.task.train), self.size)
            self._drawn = {block: np.asarray(picks)}
        indices = np.asarray(self.task.train)[self._drawn[block][place]]
        batch = self.task._examples.batch(indices, np.random.default_rng([*self._seed, step]))
        if self._layout.atoms is None:
            return batch
        return by_atoms(batch, self._layout.place_by_atoms, self._layout.place)


@functools.partial(jax.jit, static_argnums=3)
def _picks(key: PRNGKeyArray, block: int, count: int, batch_size: int) -> Int[Array, "steps size"]:
    def of_step(step: Array) -> Int[Array, " size"]:
        drawing, _ = keys_of(key, step, batch_size)
        return jax.vmap(lambda key: jax.random.randint(key, (), 0, count))(drawing)

    return jax.vmap(of_step)(block * _STEPS_AHEAD + jnp.arange(_STEPS_AHEAD))
