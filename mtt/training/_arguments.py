"""The arguments of `fit` that a later call takes over, and the defaults for those left out."""

from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from mtt.maps import OptimizerName
from mtt.measure import Measure
from mtt.tasks import Dataset, Snapshot, Task
from mtt.training._flows import flow_in
from mtt.training._measure_losses import transport_loss
from mtt.training._objectives import Objective, Supervised
from mtt.training._optimizers import DefaultOptimizer, Rate, fine_tuning_rate_of, stated_defaults
from mtt.training._snapshot_matching import SnapshotMatching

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
        if _learns_from_snapshots(model, task):
            objective = SnapshotMatching()
        optimizer = DefaultOptimizer.of(stated, fine_tuning_rate_of(model))
        if revision <= 3:
            optimizer = optimizer._replace(name=stated.optimizer or "adamw")
        if revision <= 2:
            optimizer = optimizer._replace(highest_rate=None)
            if isinstance(_a_target(task), Measure):
                objective = Supervised(transport_loss)
        return cls(objective, optimizer)


def _learns_from_snapshots(model: nnx.Module, task: Task | Dataset) -> bool:
    """Tell whether this is a flow whose targets are snapshots, or measures if it has noise."""
    flow = flow_in(model)
    if flow is None:
        return False
    return isinstance(_a_target(task), Snapshot if flow.noise is None else Snapshot | Measure)


def _a_target(task: Task | Dataset) -> object:
    if isinstance(task, Dataset):
        return task.examples.batch(np.array([0]), np.random.default_rng(0)).y
    return jax.eval_shape(task.draw, jax.random.key(0)).y
