"""Examples of one shape from groups of any sizes, drawn on the host."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mtt.distributed._layout import Layout
from mtt.evaluation._outcome import run
from mtt.measure import Measure
from mtt.measure._measure import unchecked
from mtt.runs._data import Data
from mtt.runs._plan import LOSSES, Plan, Scale
from mtt.tables._groups import Groups
from mtt.tasks._example import Example
from mtt.training._loss import mean_loss
from mtt.training._step import Source

_FEWEST_VALIDATED = 16  # examples, so that a few large groups are each sampled several times


def atoms_of(groups: Groups, rows: np.ndarray, weights: np.ndarray, scale: Scale) -> Measure:
    """Rows as a batch of measures, in the network's units."""
    with np.errstate(over="ignore"):  # a dead row may lie anywhere
        return unchecked(np.float32(scale(groups.points[rows])), np.float32(weights), None)


def examples(data: Data, plan: Plan, groups: np.ndarray, rng: np.random.Generator) -> Example:
    """A fresh subsample of each group, with its target."""
    kind, inputs, y = data.question.kind, data.inputs, data.y
    rows, weights = inputs.sample(groups, plan.atoms, rng)
    mu = atoms_of(inputs, rows, weights, plan.x)
    if kind == "measure":
        rows, weights = y.sample(groups, plan.target_atoms, rng)
        nu = atoms_of(y, rows, weights, plan.y or plan.x)
        return Example(mu, None, nu, on_atoms=False)
    y: Any = y[rows if kind == "rows" else groups]
    y = y if plan.y is None else plan.y(y).astype(np.float32)
    return Example(mu, mu if kind == "rows" else None, y, on_atoms=kind == "rows")


def source(train: Data, plan: Plan, seed: int) -> Source:
    """Groups drawn with replacement, each as often as any other."""

    def batch(step: int) -> Example:
        rng = np.random.default_rng([seed, step])
        return examples(train, plan, rng.integers(len(train.inputs), size=plan.batch_size), rng)

    return Source(plan.batch_size, batch, lambda data, row, _: jax.tree.map(lambda x: x[row], data))


def validator(held_out: Data, plan: Plan, layout: Layout) -> Callable[[Any], float]:
    """The training loss on fixed subsamples of other groups."""
    count = len(held_out.inputs)
    repeats = -(-_FEWEST_VALIDATED // count) if held_out.inputs.sizes.max() > plan.atoms else 1
    batch = examples(held_out, plan, np.tile(np.arange(count), repeats), np.random.default_rng(0))

    def one(model: Any, example: Example) -> jax.Array:
        return mean_loss(run(model, example.by_atoms(layout.split)), LOSSES[plan.loss])

    loss = layout.jit(lambda model, batch: layout.map(one, model, batch, in_turn=True).mean())
    return lambda model: float(loss(layout.fitted(model), batch))
