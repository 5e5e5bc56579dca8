"""All that a run chooses from the training groups."""

import math
from typing import NamedTuple

import numpy as np

from mtt.maps import OptimizerName
from mtt.runs._data import Data
from mtt.runs._request import Request
from mtt.runs._scale import Scale
from mtt.runs._split import FEW
from mtt.tables import Groups

FLOW_MATCHING = "flow matching"
SAMPLE_ENERGY = "energy between samples"  # the default of `fit` for such targets

_SHARED = 0.9  # the share of the targets' mass that must lie on atoms of their inputs
_OPPOSED = 0.2  # the share of the variance in which input and target means go opposite ways
_MOST_LEVELS = 64  # a column with no more values than this is a grid
_MOST_SPATIAL = 8  # dimensions; in more, all atoms are about equally far apart


class Recipe(NamedTuple):
    """The defaults for a kind of problem."""

    steps: int
    width: int
    depth: int
    max_atoms: int
    atoms_per_step: int
    optimizer: OptimizerName
    learning_rate: float
    members: int = 1
    noise: float = 0.0  # with far more columns than groups
    squash: bool = False
    model: str = "geometric"


_USUAL = Recipe(2000, 64, 3, 256, 2048, "soap", 3e-3)
_FEW_GROUPS = _USUAL._replace(steps=600, depth=2)
_BAGS = Recipe(500, 64, 1, 32, 512, "adamw", 3e-3, members=3, noise=1.0, squash=True)
_HISTOGRAMS = Recipe(1000, 32, 2, 256, 2048, "soap", 6e-3, members=4)
_FLOW = Recipe(4000, 64, 2, 96, 768, "soap", 6e-3, noise=0.4)
_FLOW_OF_FEW = _FLOW._replace(steps=1000)
_PLAIN = Recipe(4000, 64, 3, 256, 2048, "adamw", 3e-3, model="plain")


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
    c: Scale | None  # of the covariates, if there are any
    scale: str
    squash: bool  # whether the scaled points pass through tanh, which tames rare, large values
    model: str
    space: int
    width: int
    depth: int
    heads: int
    members: int
    steps: int
    max_atoms: int
    optimizer: OptimizerName
    learning_rate: float | None  # or else that of `fit`
    noise: float

    def inputs(self, points: np.ndarray) -> np.ndarray:
        """As the network sees them."""
        return np.tanh(self.x(points)) if self.squash else self.x(points)

    def scaled_to(self, train: Data) -> "Plan":
        """With the scales of these groups. A fold's must not depend on those that it holds out."""
        x = Scale.of(_live(train.inputs), self.scale == "common")
        return self._replace(x=x, y=_target_scale(train, self, x), c=_covariate_scale(train))


def choose(train: Data, request: Request, notes: list[str]) -> Plan:
    """Everything that the request leaves open."""
    inputs = train.inputs
    head = _head(train, request, notes)
    recipe = _recipe(train, request, head)
    max_atoms = request.max_atoms or recipe.max_atoms
    atoms = min(int(inputs.sizes.max()), max_atoms)
    target_atoms = 0 if head is None else min(int(train.y.sizes.max()), max_atoms)
    noise = request.noise
    if noise is None:
        noise = recipe.noise * inputs.dim / (inputs.dim + train.family_count)
    plan = Plan(
        head=head,
        loss=request.loss or _loss(train, head),
        octaves=0 if head == "flow" else _octaves(_live(inputs)),
        atoms=atoms,
        target_atoms=target_atoms,
        batch_size=int(np.clip(recipe.atoms_per_step // max(atoms, target_atoms), 4, 64)),
        x=Scale([], []),
        y=None,
        c=None,
        scale=request.scale or ("common" if head == "flow" else "column"),
        squash=recipe.squash,
        model=request.model or recipe.model,
        space=space_for(inputs.dim),
        width=request.width or recipe.width,
        depth=request.depth or recipe.depth,
        heads=request.heads,
        members=request.members or recipe.members,
        steps=request.steps or recipe.steps,
        max_atoms=max_atoms,
        optimizer=recipe.optimizer,
        learning_rate=recipe.learning_rate,
        noise=noise,
    )
    return plan.scaled_to(train)


def _head(train: Data, request: Request, notes: list[str]) -> str | None:
    if train.question.kind != "measure":
        return None
    shared = _shared_mass(train.inputs, train.y)
    if request.head is not None:
        head = request.head
    elif shared >= _SHARED:
        head = "reweighting"
    elif train.inputs.dim == 1 or request.loss is not None:
        head = "pushforward"
    elif _swap_places(train.inputs, train.y):
        head = "pushforward"
        notes.append(
            "The groups swap places on the way to their targets, which a flow cannot learn."
        )
    else:
        head = "flow"
    notes.append(f"Head: {head}. {shared:.1%} of the targets' mass lies on their inputs' atoms.")
    return head


def _swap_places(inputs: Groups, targets: Groups) -> bool:
    """Whether their straight paths cross. A field cannot tell apart two groups that meet."""

    def placed(groups: Groups) -> np.ndarray:
        centred = groups.points - groups.mean(groups.points).mean(0)
        spread = np.sqrt(groups.mean(centred**2).sum(1).mean())
        return groups.mean(centred) / (spread or 1)

    return bool((placed(inputs) * placed(targets)).sum(1).mean() < -_OPPOSED)


def _recipe(train: Data, request: Request, head: str | None) -> Recipe:
    are_few = train.family_count <= FEW
    if head == "flow":
        return _FLOW_OF_FEW if are_few else _FLOW
    has_classes = train.question.classes is not None
    if request.model == "plain" or (request.model is None and has_classes and not are_few):
        return _PLAIN
    if head == "reweighting":
        return _HISTOGRAMS
    if are_few and train.question.kind == "label" and train.inputs.dim > _MOST_SPATIAL:
        return _BAGS
    return _FEW_GROUPS if are_few else _USUAL


def _loss(train: Data, head: str | None) -> str:
    if head is None:
        return "squared" if train.question.classes is None else "cross-entropy"
    if head == "flow":
        return FLOW_MATCHING
    if train.y.are_samples:
        return SAMPLE_ENERGY
    return "w1" if train.inputs.dim == 1 else "sinkhorn"


def _live(groups: Groups) -> np.ndarray:
    return groups.points[groups.shares > 0]


def _target_scale(train: Data, plan: Plan, x: Scale) -> Scale | None:
    if plan.head == "reweighting" or train.question.classes is not None:
        return None
    if plan.head is None:
        return Scale.of(train.y[train.weights > 0])
    own = Scale.of(_live(train.y), plan.scale == "common")
    if plan.head == "pushforward":
        return own
    # A field of zero is then the mean shift, unless the targets have quite another unit.
    inputs, targets = train.inputs, train.y
    factor = 4 ** np.round(np.log2(np.divide(own.spread, x.spread)) / 2)
    shift = (targets.mean(targets.points) - factor * inputs.mean(inputs.points)).mean(0)
    return Scale((factor * x.centre + shift).tolist(), (factor * x.spread).tolist())


def _covariate_scale(train: Data) -> Scale | None:
    """Classes stay zeros and ones."""
    if not train.question.given:
        return None
    is_number = train.question.number_columns
    centre, spread = Scale.of(train.given)
    return Scale(np.where(is_number, centre, 0).tolist(), np.where(is_number, spread, 1).tolist())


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


def space_for(dim: int) -> int:
    """In how many coordinates geometric heads measure distance: all, or none."""
    return dim if dim <= _MOST_SPATIAL else 0
