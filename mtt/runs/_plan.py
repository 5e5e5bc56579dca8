"""All that `fit_table` chooses from the training groups."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from mtt.maps import Pointwise
from mtt.runs._data import Data, Question
from mtt.tables._groups import Groups
from mtt.training._objectives import squared_wasserstein
from mtt.transport import sinkhorn_divergence, wasserstein

HEADS = "reweighting", "pushforward"
LOSSES = {
    "squared": optax.squared_error,
    "absolute": lambda prediction, target: jnp.abs(prediction - target),
    "cross-entropy": optax.softmax_cross_entropy_with_integer_labels,
    "w1": functools.partial(wasserstein, p=1),
    "w2": squared_wasserstein,
    "sinkhorn": sinkhorn_divergence,
}

_SHARED = 0.9  # the share of the targets' mass that must lie on atoms of their inputs
_MOST_LEVELS = 64  # a column with no more values than this is a grid
_ATOMS_PER_STEP = 2048


class Request(NamedTuple):
    """The user's choices, where `None` leaves one to mtt."""

    head: str | None
    loss: str | None
    steps: int
    seed: int
    holdout: float
    max_atoms: int
    width: int
    depth: int
    heads: int


class Scale(NamedTuple):
    """From the user's units to the network's, in which a uniform column spans [−1, 1]."""

    centre: list[float]
    spread: list[float]

    @classmethod
    def of(cls, values: np.ndarray) -> "Scale":
        """From rows of values. A constant column keeps its unit."""
        spread = math.sqrt(3) * values.std(0)  # which rounding may leave above 0 for a constant
        varies = (np.ptp(values, axis=0) > 0) & (spread > 0)
        return cls(values.mean(0).tolist(), np.where(varies, spread, 1).tolist())

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """In the network's units."""
        return (values - self.centre) / self.spread

    def undo(self, values: np.ndarray) -> np.ndarray:
        """In the user's units."""
        return values * self.spread + self.centre

    def layer(self, undo: bool = False) -> Pointwise:
        """The same as a map."""
        size = len(self.centre)
        zero = np.zeros(size)
        linear = nnx.Linear(size, size, rngs=nnx.Rngs(0))
        assert linear.bias is not None
        linear.kernel[...] = jnp.asarray(np.diag(np.power(self.spread, 1 if undo else -1)), "f")
        linear.bias[...] = jnp.asarray(self.undo(zero) if undo else self(zero), "f")
        return Pointwise(linear)


class Plan(NamedTuple):
    """The choices that a run's files record."""

    head: str | None
    loss: str
    octaves: int
    atoms: int  # of each input in a step
    target_atoms: int
    batch_size: int
    x: Scale
    y: Scale | None  # classes and reweighted measures need none


def check_choices(question: Question, head: str | None, loss: str | None) -> None:
    """Refuse a head or a loss that does not suit the target."""
    measure = question.kind == "measure"
    if head is not None and not (measure and head in HEADS):
        raise ValueError(
            f"A head is for a target table, and is {' or '.join(HEADS)}, got {head!r}."
        )
    if measure:
        suitable = ["w1", "w2", "sinkhorn"] if len(question.columns.points) == 1 else ["sinkhorn"]
    elif len(question.targets) == 1:
        suitable = ["squared", "absolute", "cross-entropy"]
    else:
        suitable = ["squared", "absolute"]
    if loss is not None and loss not in suitable:
        raise ValueError(f"The loss for this target is {' or '.join(suitable)}, got {loss!r}.")


def choose(train: Data, request: Request, notes: list[str]) -> Plan:
    """Everything that the request leaves open."""
    question, inputs, y = train
    live = inputs.points[inputs.shares > 0]
    atoms = min(int(inputs.sizes.max()), request.max_atoms)
    head = request.head
    target_atoms = 0
    y_scale = None
    if question.kind == "measure":
        shared = _shared_mass(inputs, y)
        head = head or ("pushforward" if shared < _SHARED else "reweighting")
        notes.append(
            f"Head: {head}. {shared:.1%} of the targets' mass lies on their inputs' atoms."
        )
        loss = "w1" if live.shape[1] == 1 else "sinkhorn"
        target_atoms = min(int(y.sizes.max()), request.max_atoms)
        y_scale = Scale.of(y.points[y.shares > 0]) if head == "pushforward" else None
    elif question.classes is None:
        loss = "squared"
        y_scale = Scale.of(y[train.weights > 0])
    else:
        loss = "cross-entropy"
    batch_size = int(np.clip(_ATOMS_PER_STEP // max(atoms, target_atoms), 4, 64))
    return Plan(
        head=head,
        loss=request.loss or loss,
        octaves=_octaves(live),
        atoms=atoms,
        target_atoms=target_atoms,
        batch_size=batch_size,
        x=Scale.of(live),
        y=y_scale,
    )


def _shared_mass(inputs: Groups, targets: Groups) -> float:
    """How much of a target a reweighting can reach, as a mean over some of the groups."""

    def reachable(group: int) -> float:
        own, wanted = inputs.span(group), targets.span(group)
        live = inputs.points[own][inputs.shares[own] > 0]
        both = np.vstack([live, targets.points[wanted]])
        _, places = np.unique(both, axis=0, return_inverse=True)
        return float(targets.shares[wanted] @ np.isin(places[len(live) :], places[: len(live)]))

    count = int(np.clip(2e6 // (inputs.sizes.mean() + targets.sizes.mean()), 1, 500))
    some = range(0, len(inputs), math.ceil(len(inputs) / count))
    return float(np.mean([reachable(group) for group in some]))


def _octaves(points: np.ndarray) -> int:
    """On a grid, enough to tell neighbouring cells apart."""
    levels = max(len(np.unique(column)) for column in points.T)
    return math.ceil(math.log2(levels)) if levels <= _MOST_LEVELS else 0
