"""The arguments of `fit` that a later call takes over, and the defaults for those left out."""

from typing import NamedTuple

import jax
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from mtt.distributed import Layout
from mtt.maps import OptimizerName
from mtt.measure import Measure
from mtt.tasks import Dataset, Task
from mtt.training._batches import Batches
from mtt.training._measure_losses import transport_loss
from mtt.training._objectives import Objective, Supervised
from mtt.training._optimizers import DefaultOptimizer, Rate, fine_tuning_rate_of, stated_defaults

_ALWAYS_KEPT = "objective", "validation", "every", "batch_size", "seed", "mesh", "ema"


class Arguments(NamedTuple):
    """Arguments of `fit` as the user gave them. Each is `None` if it was left out."""

    objective: Objective | None
    optimizer: optax.GradientTransformation | OptimizerName | None
    learning_rate: Rate
    validation: Task | Dataset | None
    every: int | None
    batch_size: int | None
    seed: int | PRNGKeyArray | None
    mesh: Mesh | None
    ema: float | None

    def after(self, earlier: "Arguments", earlier_optimizer: OptimizerName) -> "Arguments":
        """Fill in those that are left out from an earlier call, given its default optimiser."""
        own = self
        name = earlier_optimizer if earlier.optimizer is None else earlier.optimizer
        names_it_again = isinstance(own.optimizer, str) and own.optimizer == name
        if (own.optimizer is None or names_it_again) and own.learning_rate is None:
            own = own._replace(optimizer=name, learning_rate=earlier.learning_rate)
        if own.optimizer is None and isinstance(name, str):
            own = own._replace(optimizer=name)
        left_out = [field for field in _ALWAYS_KEPT if getattr(own, field) is None]
        return own._replace(**{field: getattr(earlier, field) for field in left_out})


class Defaults(NamedTuple):
    """The objective and the optimiser for a call that gives none."""

    objective: Objective
    optimizer: DefaultOptimizer

    @classmethod
    def of(cls, model: nnx.Module, task: Task | Dataset, revision: int) -> "Defaults":
        """Choose them as they were in the revision of checkpoints under which training began."""
        stated = stated_defaults(model)
        objective = Supervised(root=stated.root_loss and task.has_exact_targets)
        optimizer = DefaultOptimizer.of(stated, fine_tuning_rate_of(model))
        if revision <= 3:
            optimizer = optimizer._replace(name=stated.optimizer or "adamw")
        if revision <= 2:
            optimizer = optimizer._replace(highest_rate=None)
            if _has_measures_as_targets(task):
                objective = Supervised(transport_loss)
        return cls(objective, optimizer)


def _has_measures_as_targets(task: Task | Dataset) -> bool:
    example = Batches(task, 1, jax.random.key(0), Layout()).example(0, 0)
    return isinstance(example.y, Measure)
