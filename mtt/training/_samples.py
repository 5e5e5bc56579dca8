"""The first batches of training, from which a new network takes its units."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from mtt.maps import Flow
from mtt.measure import Measure
from mtt.tasks import Example, Snapshot
from mtt.training._moments import Rows
from mtt.training._trainer import Trainer

FEWEST_EXAMPLES = 32  # they give a scale to about a tenth, if no rare example decides it
_MOST_EXAMPLES = 1024  # what happens in 1 of 100 examples is then all but sure to be among them
_MOST_NUMBERS = 2**24  # in all of them together, so that large examples do not fill the memory


@dataclass(frozen=True, eq=False)
class Sample:
    """The batch of one step, with the keys that the objective gets, and its parts as rows."""

    step: int
    examples: Example
    keys: PRNGKeyArray

    @functools.cached_property
    def atoms(self) -> Rows:
        """The atoms of all its contexts."""
        return Rows.of(self.examples.mu)

    @functools.cached_property
    def queries(self) -> Rows:
        """All its queries."""
        if self.examples.x is None:
            return self.atoms
        return Rows.of(_queries_of(self.examples))

    @property
    def target(self) -> PyTree:
        """Its y, or of a snapshot the measure alone."""
        y = self.examples.y
        return y.measure if isinstance(y, Snapshot) else y

    @functools.cached_property
    def targets(self) -> Rows | None:
        """All its targets, if each is a measure or an array of numbers."""
        y = self.target
        if isinstance(y, Measure):
            return Rows.of(y) if len(y.batch_shape) == 1 else None
        if not (self.has_whole_targets or _holds(y, jnp.floating)) or not y.size:
            return None
        values = np.asarray(y, float)
        if not self.examples.per_query:
            return Rows.each(values.reshape(len(values), -1))
        weights = self.queries.weights
        if math.prod(values.shape[:2]) != len(weights):
            return None
        return Rows(values.reshape(len(weights), -1), weights)

    @property
    def has_whole_targets(self) -> bool:
        """Whether the targets are integers or truth values."""
        return _holds(self.examples.y, jnp.integer) or _holds(self.examples.y, jnp.bool_)


def first_samples(trainer: Trainer) -> list[Sample]:
    """Draw the batches of the first steps: as many as show rare examples, and fit in memory."""
    batches = trainer.batches
    numbers = sum(leaf.size for leaf in jax.tree.leaves(batches.local(0))) / batches.size
    count = np.clip(_MOST_NUMBERS / numbers, FEWEST_EXAMPLES, _MOST_EXAMPLES)
    steps = range(math.ceil(count / batches.size))
    return [Sample(step, batches.local(step), trainer.keys(step)) for step in steps]


def duration_of(flow: Flow, samples: list[Sample]) -> float:
    """Return the time for which a flow usually runs: from one snapshot to the next, or its own."""
    snapshots = [x.examples.y for x in samples if isinstance(x.examples.y, Snapshot)]
    durations = [np.ravel(y.duration) for y in snapshots]
    return float(np.concatenate(durations).mean()) if durations else flow.duration


def targets_of(samples: list[Sample]) -> list[Rows]:
    """List the targets of each batch, or none if they are no rows of numbers."""
    return [sample.targets for sample in samples if sample.targets is not None]


@jax.jit
@jax.vmap
def _queries_of(example: Example) -> Measure:
    return example.queries


def _holds(y: object, kind: type) -> bool:
    """Tell whether this is an array of that kind of number."""
    dtype = getattr(y, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, kind)
