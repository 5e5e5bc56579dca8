"""One compiled step of training."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from mtt._util.checks import check_positive, describe
from mtt.distributed._layout import Layout
from mtt.evaluation._outcome import fault, refusal, run
from mtt.tasks import Dataset, Task
from mtt.tasks._example import Example
from mtt.training._loss import Loss, mean_loss

# The parameters and then the optimiser's moments. They cross `jit` as a flat list, because walking
# a module takes longer than a small step.
State = list[Array]


class Source(NamedTuple):
    """Where batches come from. Each must depend on its step's number alone, so that runs resume."""

    batch_size: int
    data: Example | Callable[[int], Any]  # what steps draw from, or what gives that for each step
    draw: Callable[[Any, Array, PRNGKeyArray], Example]  # under jit, from the data, a row and a key


def source_of(task: Task | Dataset, batch_size: int) -> Source:
    """Fresh examples of a task, or a data set's training examples with replacement."""
    if isinstance(task, Task):
        return Source(batch_size, lambda _: None, lambda _, row, key: task._draw(key))

    def pick(data: Example, row: Array, key: PRNGKeyArray) -> Example:
        index = jax.random.randint(key, (), 0, len(task.train))
        return jax.tree.map(lambda array: array[index], data)

    return Source(batch_size, task._take(task.train), pick)


def optimizer_of(given: Any, learning_rate: Any, steps: int) -> optax.GradientTransformation:
    """The user's optimiser, checked, or else the default one."""
    if given is None:
        schedule: Any = 3e-3 if learning_rate is None else learning_rate
        if not callable(learning_rate):
            check_positive(learning_rate=schedule)
            peak, warmup = schedule, steps // 10
            schedule = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    if isinstance(given, optax.MultiSteps):
        given = given.gradient_transformation()
    if not isinstance(given, optax.GradientTransformation):
        raise ValueError(f"optimizer must be one such as optax.adam(1e-3), got {describe(given)}.")
    if learning_rate is not None:
        raise ValueError("learning_rate is for the default optimiser. Set the rate in your own.")
    return given


class Trainer:
    """A pure function from a state and a step's number to the next state."""

    def __init__(
        self,
        model: nnx.Module,
        source: Source,
        optimizer: optax.GradientTransformation,
        loss: Loss | None,
        key: PRNGKeyArray,
        layout: Layout,
    ) -> None:
        self._source, self._loss, self.layout = source, loss, layout
        self._key = layout.place(key)
        if callable(source.data):
            self._data = source.data
        else:
            examples = source.data.by_atoms(lambda x: layout.place(x, atoms_at=1), layout.place)
            self._data = lambda _: examples
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._graph, *arrays = nnx.split(model, nnx.Param, ...)
        parameters, self._constants = layout.local(arrays)
        self._graph_on_mesh = nnx.graphdef(layout.fitted(model))
        self._parameters = jax.tree.structure(parameters)
        start, self._structure = jax.tree.flatten((parameters, self._optimizer.init(parameters)))
        # Weak types would recompile.
        self.start: State = layout.place([jnp.array(x, jnp.result_type(x)) for x in start])
        self._compiled = layout.jit(self._step)

    def step(self, state: State, index: int) -> tuple[State, Array]:
        """The next state, and the loss, two norms (gradient, update), a fault and a suspect."""
        return self._compiled(state, self._data(index), self._key, index)

    def parameters(self, state: State) -> State:
        """The state without the optimiser's part."""
        return state[: self._parameters.num_leaves]

    def model(self, state: State) -> Any:
        """The model that has a state's parameters."""
        parameters = jax.tree.unflatten(self._parameters, self.layout.local(self.parameters(state)))
        return nnx.merge(self._graph, parameters, self._constants, copy=True)

    def refusal(self, index: int, row: int) -> str | None:
        """Why the model refuses an example of a step, if it does."""

        def example(data: Any) -> Example:
            return self._source.draw(data, jnp.asarray(row), self._keys(self._key, index)[0, row])

        drawn = self.layout.local(self.layout.jit(example)(self._data(index)))
        return refusal(self.model(self.start), drawn)

    def _keys(self, key: PRNGKeyArray, index: int) -> PRNGKeyArray:
        """For each example, one to draw it and one for the model. They depend on no mesh."""
        return jax.random.split(jax.random.fold_in(key, index), (2, self._source.batch_size))

    def _step(self, state: State, data: Any, key: PRNGKeyArray, index: int) -> tuple[State, Array]:
        parameters, moments = jax.tree.unflatten(self._structure, state)
        layout, (drawing, keys) = self.layout, self._keys(key, index)

        def draw(data: Any, pair: tuple[Array, PRNGKeyArray]) -> Example:
            return self._source.draw(data, *pair).by_atoms(layout.split)

        def one(parameters: Any, pair: tuple[Example, PRNGKeyArray]) -> tuple[Array, Array]:
            outcome = run(nnx.merge(self._graph_on_mesh, parameters, self._constants), *pair)
            return mean_loss(outcome, self._loss), fault(pair[0], outcome)

        batch = layout.map(draw, data, (jnp.arange(len(keys)), drawing))

        def objective(parameters: Any) -> tuple[Array, Any]:
            losses, faults = layout.map(one, parameters, (batch, keys))
            return losses.mean(), (faults.max(), jnp.isfinite(losses).argmin())

        (value, (worst, suspect)), grad = jax.value_and_grad(objective, has_aux=True)(parameters)
        changes, moments = self._optimizer.update(
            grad, moments, parameters, value=value, grad=grad, value_fn=lambda p: objective(p)[0]
        )
        state = jax.tree.leaves((optax.apply_updates(parameters, changes), moments))
        norms = optax.tree.norm(grad), optax.tree.norm(changes)
        return state, jnp.stack([value, *norms, worst, suspect])
