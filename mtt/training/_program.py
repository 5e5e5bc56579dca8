"""One step of training, as a function to compile."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray, PyTree, PyTreeDef

from mtt.distributed import Layout, unpadded
from mtt.evaluation import Code, measure_fault
from mtt.tasks import Example, Task, by_atoms, with_shared_atoms
from mtt.training._batches import example_of, keys_of
from mtt.training._objectives import Objective, Scalar, Value, value_of
from mtt.training._optimizers import Optimizer
from mtt.transport import Unconverged, watched

# The parameters and then the optimiser's moments. They cross `jit` as a flat list, because walking
# a module takes longer than a small step.
State = list[Array]


class Reading(NamedTuple):
    """What a step tells of the state that it started from."""

    loss: Scalar
    gradient_norm: Scalar
    update_norm: Scalar
    numbers: dict[str, Scalar]
    fault: Code
    first_bad: Int[Array, ""]  # the first example whose loss is not finite
    unconverged: tuple[Unconverged, Unconverged]  # in drawing the examples, and in the objective


@dataclass(frozen=True)
class Program:
    """All that a step depends on, besides its arguments."""

    layout: Layout
    objective: Objective
    optimizer: Optimizer
    task: Task | None  # a data set's examples are arguments
    batch_size: int
    graph: nnx.GraphDef  # of the model as it lies on the mesh
    # Of the parameters and the moments. pyright takes this class for a variable.
    structure: PyTreeDef  # pyright: ignore[reportInvalidTypeForm]
    constants: nnx.State = field(compare=False)

    def model(self, parameters: State) -> nnx.Module:
        """Under `jit`, the model that has these parameters."""
        tree = jax.tree.unflatten(self.structure.children()[0], parameters)
        return nnx.merge(self.graph, tree, self.constants)

    def compiled(self) -> "Step":
        """The step. One that holds no function or array of a user is not even traced again."""
        is_plain = self.task is None and not jax.tree.leaves(self.constants)
        if is_plain and getattr(self.objective, "_shares_its_program", False):
            return _shared(self)
        return self.layout.jit(self._step)

    def _step(
        self, state: State, stored: Example | None, key: PRNGKeyArray, index: int
    ) -> tuple[State, Reading]:
        layout = self.layout
        parameters, moments = jax.tree.unflatten(self.structure, state)
        drawing_keys, keys = keys_of(key, index, self.batch_size)

        @watched
        def draw(_: None, source: tuple[Example | None, PRNGKeyArray]) -> Example:
            return by_atoms(example_of(self.task, *source), layout.split)

        @watched
        def one(parameters: State, pair: tuple[Example, PRNGKeyArray]) -> tuple[Value, Code]:
            example, key = pair
            model = self.model(parameters)
            value = value_of(self.objective, model, with_shared_atoms(example), key)
            return value, measure_fault(example)

        def mean_loss(parameters: PyTree) -> tuple[Scalar, tuple[Value, Code, Unconverged]]:
            leaves = jax.tree.leaves(parameters)
            (values, faults), unconverged = layout.map(one, leaves, (batch, keys))
            return values.loss.mean(), (values, faults, unconverged)

        batch, in_draws = layout.map(draw, None, (unpadded(stored), drawing_keys))
        (loss, found), grad = jax.value_and_grad(mean_loss, has_aux=True)(parameters)
        values, faults, in_losses = found
        updates, moments = optax.with_extra_args_support(self.optimizer).update(
            grad, moments, parameters, value=loss, grad=grad, value_fn=lambda p: mean_loss(p)[0]
        )
        parameters = optax.apply_updates(parameters, updates)
        return jax.tree.leaves((parameters, moments)), Reading(
            loss=loss,
            gradient_norm=optax.tree.norm(grad),
            update_norm=optax.tree.norm(updates),
            numbers={name: each.mean() for name, each in values.numbers.items()},
            fault=faults.max(),
            first_bad=jnp.isfinite(values.loss).argmin(),
            unconverged=jax.tree.map(jnp.any, (in_draws, in_losses)),
        )


Step = Callable[[State, Example | None, PRNGKeyArray, int], tuple[State, Reading]]


@functools.lru_cache(maxsize=8)
def _shared(program: Program) -> Step:
    return program.layout.jit(program._step)
