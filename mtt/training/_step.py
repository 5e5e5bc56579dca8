"""One step of training, as a pure function to compile."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray, PyTree, PyTreeDef

from mtt.distributed import Layout, unpadded
from mtt.evaluation import Code, measure_fault
from mtt.tasks import Example, by_atoms, with_harmless_padding
from mtt.training._averaging import Averaging
from mtt.training._batches import Batch, keys_of
from mtt.training._objectives import Objective, Scalar, Value, value_of
from mtt.training._optimizers import OptimizerBuilder, norm
from mtt.transport import Unconverged, watched

# Arrays cross `jit` as flat lists, because walking a module takes longer than a small step does.
State = list[Array]  # the parameters, the optimiser's state, and any average of the parameters
Constants = list[Array]  # the model's other arrays, such as its units


class StepMetrics(NamedTuple):
    """What a step measures at the state that it starts from."""

    loss: Scalar
    gradient_norm: Scalar
    update_norm: Scalar
    numbers: dict[str, Scalar]  # those that the objective names
    fault: Code
    first_bad: Int[Array, ""]  # the first example whose loss is not finite
    unconverged: tuple[Unconverged, Unconverged]  # in drawing the examples, and in the objective


class Fixed(NamedTuple):
    """The arguments that all the steps of one `fit` share."""

    constants: Constants
    optimizer: OptimizerBuilder
    key: PRNGKeyArray


CompiledStep = Callable[[State, Fixed, Batch | None, int], tuple[State, StepMetrics]]


@dataclass(frozen=True)
class Step:
    """The training step. Its fields are all that it depends on, besides the arrays."""

    layout: Layout
    objective: Objective
    batch_size: int
    averaging: Averaging | None
    draw: Callable[[PRNGKeyArray, int], Batch] | None  # if the step draws its own batch
    pads_examples: bool  # a data set does, and its padding may hold anything
    graph: nnx.GraphDef  # of the model as it lies on the mesh
    state_structure: PyTreeDef  # pyright: ignore[reportInvalidTypeForm]
    constants_structure: PyTreeDef  # pyright: ignore[reportInvalidTypeForm]

    def training_step(
        self, state: State, fixed: Fixed, batch: Batch | None, index: int
    ) -> tuple[State, StepMetrics]:
        """Take the gradient of the batch's mean loss, and let the optimiser follow it."""
        parameters, optimizer_state, average = jax.tree.unflatten(self.state_structure, state)
        _, keys = keys_of(fixed.key, index, self.batch_size)
        if batch is None:
            assert self.draw is not None
            batch = self.draw(fixed.key, index)
        examples = unpadded(batch.examples)

        @watched
        def on_one_example(
            arrays: tuple[State, Constants], entry: tuple[Example, PRNGKeyArray]
        ) -> tuple[Value, Code]:
            example, key = entry
            example = self.prepared(example)
            value = value_of(self.objective, self.model(*arrays), example, key)
            return value, measure_fault(example)

        def mean_loss(parameters: PyTree) -> tuple[Scalar, tuple[Value, Code, Unconverged]]:
            arrays = jax.tree.leaves(parameters), fixed.constants
            (values, faults), unconverged = self.layout.map(
                on_one_example, arrays, (examples, keys)
            )
            return values.loss.mean(), (values, faults, unconverged)

        (loss, details), grad = jax.value_and_grad(mean_loss, has_aux=True)(parameters)
        values, faults, unconverged = details
        updates, optimizer_state = optax.with_extra_args_support(fixed.optimizer()).update(
            grad,
            optimizer_state,
            parameters,
            value=loss,  # these three are for optimisers with a line search
            grad=grad,
            value_fn=lambda parameters: mean_loss(parameters)[0],
        )
        parameters = optax.apply_updates(parameters, updates)
        if self.averaging is not None:
            average = self.averaging.updated(average, parameters, index)
        return jax.tree.leaves((parameters, optimizer_state, average)), StepMetrics(
            loss=loss,
            gradient_norm=norm(grad),
            update_norm=norm(updates),
            numbers={name: each.mean() for name, each in values.numbers.items()},
            fault=faults.max(),
            first_bad=jnp.isfinite(values.loss).argmin(),
            unconverged=jax.tree.map(jnp.any, (batch.unconverged, unconverged)),
        )

    def model(self, parameters: State, constants: Constants) -> nnx.Module:
        """Put the model together from its arrays."""
        parameters_structure, *_ = self.state_structure.children()
        return nnx.merge(
            self.graph,
            jax.tree.unflatten(parameters_structure, parameters),
            jax.tree.unflatten(self.constants_structure, constants),
        )

    def prepared(self, example: Example) -> Example:
        """Return one example of a batch as the objective receives it."""
        if self.pads_examples:
            example = with_harmless_padding(example)
        return by_atoms(example, self.layout.split)

    def compiled(self, is_pure: bool) -> CompiledStep:
        """Compile the step. Unless it `is_pure`, trace it anew, as a user's code may change."""
        if is_pure and self.draw is None:
            return _traced_once(self)
        return self.layout.jit(self.training_step)


@functools.lru_cache(maxsize=8)
def _traced_once(step: Step) -> CompiledStep:
    return step.layout.jit(step.training_step)
