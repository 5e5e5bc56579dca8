"""The sizes of the networks and of their training. Each changes gradually with the data."""

import math
from typing import NamedTuple

import numpy as np

from mtt._util import next_power_of_two
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._data._samples import Atoms
from mtt.sklearn._learning._objective import FLOW_MATCHING, SAMPLE_ENERGY
from mtt.sklearn._settings import Settings

_SHARED = 0.9  # the share of the targets' mass that a reweighting must be able to reach
_ATOMS_PER_STEP = 1024
_MAX_ATOMS = 256
_MAX_ATOMS_OF_LABEL = 128  # the pooling network reads more
_MAX_ATOMS_OF_FLOW = 96  # each step solves a transport problem between so many
_FLOW_NOISE = 0.4


class Plan(NamedTuple):
    """How the transformer is built and trained."""

    head: str | None
    loss: str
    model: str
    width: int
    depth: int
    heads: int
    members: int  # in each fold
    steps: int
    max_atoms: int
    batch_size: int
    noise: float
    space: int | None  # the columns before the features, if the user has set any apart

    def in_words(self) -> list[str]:
        """Describe it for the user."""
        loss = f"{self.loss}, which is exact on a line" if self.loss in ("w1", "w2") else self.loss
        count = "one network" if self.members == 1 else f"{self.members} networks"
        noise = f", with noise {self.noise:.2g}" if self.noise else ""
        return [
            f"Loss: {loss}.",
            f"Transformer: {self.model}, with depth {self.depth}, width {self.width} and heads "
            f"{self.heads}. Each fold trains {count}.",
            f"Training: {self.steps:,} steps on {self.batch_size} groups each, of which a step "
            f"sees at most {self.max_atoms:,} rows{noise}.",
        ]


def plan_for(examples: Examples, settings: Settings, notes: list[str]) -> Plan:
    """Choose all that the settings leave open."""
    kind, dim, sizes = examples.schema.kind, examples.inputs.dim, examples.inputs.sizes
    head = _head(examples, settings, notes)
    max_atoms = settings.max_atoms or (_MAX_ATOMS_OF_FLOW if head == "flow" else _MAX_ATOMS)
    if settings.max_atoms is None and kind == "label":  # a few huge groups must not pad all others
        max_atoms = min(_MAX_ATOMS_OF_LABEL, next_power_of_two(math.ceil(np.quantile(sizes, 0.75))))
    atoms = min(max_atoms, int(sizes.max()))
    targets = examples.count if kind == "label" else int(sizes.sum())

    # The more columns there are for each group, the more easily a network learns groups by heart.
    noise = dim / (dim + examples.family_count)
    if kind != "label":
        noise *= _FLOW_NOISE if head in ("flow", "pushforward") else 0
    return Plan(
        head=head,
        loss=settings.loss or _loss(examples, head),
        model=settings.model or "geometric",
        width=settings.width or min(64, 16 * round(2 + math.log2(dim) * 2 / 3)),
        depth=settings.depth or 2,
        heads=settings.heads,
        members=settings.members or 1,
        steps=settings.steps or 50 * round(5 * targets**0.14),
        max_atoms=max_atoms,
        batch_size=int(np.clip(_ATOMS_PER_STEP // atoms, 8, 64)),
        noise=noise if settings.noise is None else settings.noise,
        space=settings.space,
    )


def _head(examples: Examples, settings: Settings, notes: list[str]) -> str | None:
    if examples.schema.kind != "measure":
        return None
    sizes = examples.inputs.sizes + examples.y.sizes
    some = range(0, examples.count, math.ceil(max(sizes.sum() / 2e6, examples.count / 500)))
    shared = np.mean([_reachable(examples.inputs.groups[i], examples.y.groups[i]) for i in some])
    if settings.head is not None:
        head = settings.head
    elif shared >= _SHARED:
        head = "reweighting"
    else:
        head = moving_head(examples, settings)
    notes.append(f"Head: {head}. {shared:.1%} of the targets' mass lies on their inputs' atoms.")
    return head


def moving_head(examples: Examples, settings: Settings) -> str:
    """Choose between the heads that move atoms. On a line, the losses are exact and cheap."""
    return "pushforward" if examples.inputs.dim == 1 or settings.loss is not None else "flow"


def _reachable(own: Atoms, wanted: Atoms) -> float:
    """Return the mass of the target that lies on live atoms of the input."""
    live = own.live().points
    _, places = np.unique(np.vstack([live, wanted.points]), axis=0, return_inverse=True)
    return float(wanted.weights @ np.isin(places[len(live) :], places[: len(live)]))


def _loss(examples: Examples, head: str | None) -> str:
    if head is None:
        return "squared" if examples.schema.classes is None else "cross-entropy"
    if head == "flow":
        return FLOW_MATCHING
    if examples.y.are_samples:
        return SAMPLE_ENERGY
    return "w1" if examples.inputs.dim == 1 else "sinkhorn"
