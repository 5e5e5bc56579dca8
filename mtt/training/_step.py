"""A model and its optimiser as a flat state, and the step from one state to the next."""

import contextlib
import functools
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import PRNGKeyArray

from mtt.distributed import Layout, unpadded
from mtt.evaluation import FAULTS, Code, array_fault, refusal, run, target_fault
from mtt.tasks import Example, Task, has_rows
from mtt.training._batches import Batches, blame_on_exploring, example_of, keys_of
from mtt.training._objectives import Objective, Supervised
from mtt.training._optimizers import Optimizer
from mtt.training._program import Program, Reading, State
from mtt.training._row_losses import UnweightedLoss

M = TypeVar("M", bound=nnx.Module)


class Trainer(Generic[M]):
    """A pure function from a state and a step's number to the next state."""

    def __init__(
        self,
        model: M,
        batches: Batches,
        objective: Objective,
        optimizer: Optimizer,
        key: PRNGKeyArray,
        layout: Layout,
        moments: optax.OptState | None = None,
    ) -> None:
        self.layout = layout
        self.objective = objective
        self._batches = batches
        self._key = layout.place(key)
        self._graph, *arrays = nnx.split(model, nnx.Param, ...)
        # An array that memory could not hold raises here, and would abort the process in NumPy.
        parameters, self._constants = layout.local(jax.block_until_ready(arrays))
        self._parameters = jax.tree.structure(parameters)

        fresh = optimizer.init(parameters)
        if moments is None:
            moments = fresh
        elif _outline(moments) != _outline(fresh):
            raise ValueError(
                "The result holds the state of another kind of optimiser, or of another model. "
                "To start this optimiser afresh, pass result.model."
            )
        start, self._structure = jax.tree.flatten((parameters, jax.block_until_ready(moments)))
        # Weak types would recompile.
        self.start: State = layout.place([jnp.asarray(x, jnp.result_type(x)) for x in start])
        self.program = Program(
            layout,
            objective,
            optimizer,
            batches.task if isinstance(batches.task, Task) else None,
            batches.size,
            nnx.graphdef(layout.fitted(model)),
            self._structure,
            self._constants,
        )
        self._compiled = self.program.compiled()

    def step(self, state: State, index: int) -> tuple[State, Reading]:
        """The next state, and what is known of this one."""
        return self._compiled(state, self._batches.stored(index), self._key, index)

    def parameters(self, state: State) -> State:
        """The state without the optimiser's part."""
        return state[: self._parameters.num_leaves]

    def moments(self, state: State) -> optax.OptState:
        """The optimiser's part."""
        _, moments = jax.tree.unflatten(self._structure, self.layout.local(state))
        return moments

    def model(self, state: State) -> M:
        """The model that has a state's parameters."""
        parameters = jax.tree.unflatten(self._parameters, self.layout.local(self.parameters(state)))
        return nnx.merge(self._graph, parameters, self._constants, copy=True)

    def diagnose(self, index: int, row: int) -> tuple[str | None, str | None]:
        """For an example whose loss is not finite: any fault in it, and any refusal of it."""
        model = self.model(self.start)

        def draw(stored: Example | None, key: PRNGKeyArray) -> tuple[Example, PRNGKeyArray]:
            drawing_key, key = keys_of(key, index, self._batches.size)[:, row]
            stored = jax.tree.map(lambda array: array[row], unpadded(stored))
            return example_of(self._batches.task, stored, drawing_key), key

        def fault(example: Example) -> Code:
            code = array_fault(example)
            with contextlib.suppress(ValueError, TypeError):  # a user's y may be no prediction
                code = jnp.maximum(code, target_fault(run(model, example)))  # pyright: ignore[reportArgumentType]
            return code

        drawn = self.layout.jit(draw)(self._batches.stored(index), self._key)
        example, key = self.layout.local(drawn)
        found = FAULTS[int(jax.jit(fault)(example))]
        if found:
            return found, None
        call = functools.partial(self.objective, model, example, key)
        return None, refusal(model, call) or self._refusal_of_weights(example, call)

    def _refusal_of_weights(self, example: Example, call: Callable[[], object]) -> str | None:
        """Why a loss of the user's cannot weigh the queries. Under `jit` it could only give NaN."""
        is_default = isinstance(self.objective, Supervised) and self.objective.loss is None
        if is_default or not has_rows(example) or not jnp.ptp(example.queries.weights):
            return None
        try:
            call()
        except UnweightedLoss as error:
            return str(error)
        return None

    def blame(self, index: int, row: int) -> str:
        """Sentences to add to a fault in an example, on where that came from."""
        drawing_keys, _ = keys_of(self.layout.local(self._key), index, self._batches.size)
        return blame_on_exploring(self._batches.task, drawing_keys[row])


def _outline(moments: optax.OptState) -> tuple[object, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(moments)
    return structure, [jnp.shape(leaf) for leaf in leaves]
