"""`Trainer` holds a model and its optimiser as flat arrays, and takes steps on them."""

import contextlib
import functools
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import PRNGKeyArray

from mtt.distributed import Layout
from mtt.evaluation import FAULTS, Code, array_fault, predict, refusal, target_fault
from mtt.maps import Model, is_one_program, parts_of
from mtt.saving import is_builtin
from mtt.tasks import Dataset, Example, with_harmless_padding
from mtt.training._averaging import Averaging
from mtt.training._batches import Batches, blame_on_exploring, keys_of
from mtt.training._objectives import Objective, Supervised
from mtt.training._optimizers import OptimizerBuilder
from mtt.training._step import Fixed, State, Step, StepMetrics

M = TypeVar("M", bound=nnx.Module)


class Trainer(Generic[M]):
    """Maps a state and a step's number to the next state. The same two always give the same.

    To go on from a model that is an average, pass the parameters of its last step as `latest`.

    Attributes:
        start: The state before the first step.
        constants: The model's arrays that are not trained.
        definition: The step that is compiled.
    """

    def __init__(
        self,
        model: M,
        batches: Batches,
        objective: Objective,
        optimizer: OptimizerBuilder,
        key: PRNGKeyArray,
        layout: Layout,
        optimizer_state: optax.OptState | None = None,
        averaging: Averaging | None = None,
        latest: nnx.State | None = None,
    ) -> None:
        self.layout = layout
        self.objective = objective
        self.batches = batches
        self._key, self._optimizer = layout.place((key, optimizer))
        self._graph, parameters, constants = nnx.split(model, nnx.Param, ...)
        # An array that memory could not hold raises here, and would abort the process in NumPy.
        parameters = layout.local(jax.block_until_ready(parameters))
        self._parameters_structure = jax.tree.structure(parameters)

        fresh = optimizer().init(parameters)
        if optimizer_state is None:
            optimizer_state = fresh
        elif _outline(optimizer_state) != _outline(fresh):
            raise ValueError(
                "The result holds the state of another kind of optimiser, or of another model. "
                "To start this optimiser afresh, pass result.model."
            )
        average = None if averaging is None else parameters
        trees = parameters if latest is None else latest, optimizer_state, average
        start, structure = jax.tree.flatten(jax.block_until_ready(trees))
        # Weak types would make the second step compile again.
        self.start: State = layout.place([jnp.asarray(x, jnp.result_type(x)) for x in start])
        self.use_constants_of(model)
        self.definition = Step(
            layout=layout,
            objective=objective,
            batch_size=batches.size,
            averaging=averaging,
            draw=batches.draw if batches.is_drawn_in_step else None,
            pads_examples=isinstance(batches.task, Dataset),
            graph=nnx.graphdef(layout.fitted(model)),
            state_structure=structure,
            constants_structure=jax.tree.structure(constants),
        )
        self._compiled = self.definition.compiled(_is_pure(model, objective, optimizer))

    def step(self, state: State, index: int) -> tuple[State, StepMetrics]:
        """Return the next state, and the metrics of this one."""
        fixed = Fixed(self.constants, self._optimizer, self._key)
        return self._compiled(state, fixed, self.batches.for_devices(index), index)

    def use_constants_of(self, model: M) -> None:
        """Take the arrays that are not trained from this model. Nothing compiles again."""
        _, _, constants = nnx.split(model, nnx.Param, ...)
        self._local_constants = self.layout.local(constants)
        self.constants = self.layout.place(jax.tree.leaves(self._local_constants))

    def parameters(self, state: State) -> State:
        """Return the model's part of a state, which with `ema` is the average."""
        count = self._parameters_structure.num_leaves
        return state[:count] if self.definition.averaging is None else state[-count:]

    def as_trees(self, state: State) -> tuple[nnx.State, optax.OptState, nnx.State | None]:
        """Return the latest parameters, the optimiser's state and any average, as pytrees."""
        return jax.tree.unflatten(self.definition.state_structure, self.layout.local(state))

    def model(self, state: State) -> M:
        """Return a new model that has a state's parameters."""
        leaves = self.layout.local(self.parameters(state))
        parameters = jax.tree.unflatten(self._parameters_structure, leaves)
        return nnx.merge(self._graph, parameters, self._local_constants, copy=True)

    def keys(self, index: int) -> PRNGKeyArray:
        """Return the key that the objective gets with each example of a step."""
        _, keys = keys_of(self.layout.local(self._key), index, self.batches.size)
        return keys

    def diagnose(self, index: int, row: int) -> tuple[str | None, str | None]:
        """Explain a loss that is not finite, by a fault in the example or by a refusal of it."""
        model = self.model(self.start)
        example, key = self.batches.example(index, row), self.keys(index)[row]
        if self.definition.pads_examples:
            example = with_harmless_padding(example)

        def fault(example: Example) -> Code:
            code = array_fault(example)
            with contextlib.suppress(ValueError, TypeError):  # a user's y may be no prediction
                code = jnp.maximum(code, target_fault(predict(model, example)))  # pyright: ignore[reportArgumentType]
            return code

        found = FAULTS[int(jax.jit(fault)(example))]
        if found:
            return found, None
        call = functools.partial(self.objective, model, example, key)
        return None, refusal(call)

    def blame(self, index: int, row: int) -> str:
        """Return sentences on where a faulty example came from, to add to its report."""
        drawing_keys, _ = keys_of(self.layout.local(self._key), index, self.batches.size)
        return blame_on_exploring(self.batches.task, drawing_keys[row])


def _is_pure(model: nnx.Module, objective: Objective, optimizer: OptimizerBuilder) -> bool:
    """Tell whether a step reads nothing but its settings and its arguments."""
    # mtt's own schedule holds its numbers as leaves. A user's is a closure, which has none.
    has_default_schedule = bool(jax.tree.leaves(optimizer))
    if not isinstance(objective, Supervised):
        return has_default_schedule and getattr(objective, "is_pure", False)
    models = [part for part in parts_of(model) if isinstance(part, Model) or part is model]
    is_fixed = all(is_builtin(type(part)) for part in models) and is_one_program(model)
    return has_default_schedule and objective.loss is None and is_fixed


def _outline(optimizer_state: optax.OptState) -> tuple[object, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(optimizer_state)
    return structure, [jnp.shape(leaf) for leaf in leaves]
