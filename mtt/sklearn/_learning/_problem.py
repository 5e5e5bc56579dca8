"""`Problem`: the scaled examples that all methods share, and `Candidate`: one fitted method."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtt.distributed import Layout
from mtt.maps import InContextMap
from mtt.measure import Indices
from mtt.sklearn._data._examples import Examples, stratified
from mtt.sklearn._data._ranges import extremes
from mtt.sklearn._learning._folds import Folds
from mtt.sklearn._learning._plan import Plan
from mtt.sklearn._maps._outputs import Evaluator, Outputs
from mtt.sklearn._maps._warp import Warp

SCORED_ATOMS = 1024  # of a group whose targets are rows or a measure
_SCORED_ROWS = 300_000
_SCORED_LABELS = 5000


class Candidate(NamedTuple):
    """A method, fitted once for each fold, in variants such as penalties or numbers of steps."""

    by_fold: list[list[InContextMap]]  # for each fold, each variant without that fold's groups
    final: Callable[[int], InContextMap]  # the variant that predicts for new groups
    mixes: bool = True  # whether its outputs may be averaged with those of other methods


@dataclass(frozen=True, eq=False)
class Problem:
    """The examples in the methods' units, and their folds.

    Attributes:
        examples: All of them, which the networks train on.
        folds: The fold that holds each one out, or `None` if there are too few to check.
        plan: The sizes of the transformer.
        warp: That of the points.
        layout: The devices.
        only_fold: The one fold to fit the methods for, if the others have other coordinates.
    """

    examples: Examples
    folds: Folds | None
    plan: Plan
    warp: Warp
    layout: Layout
    only_fold: int | None = None

    @functools.cached_property
    def _scored(self) -> tuple[Indices, np.ndarray | float]:
        """The examples that are scored, and how many each stands for."""
        examples = self.examples
        if examples.schema.kind != "label":
            sizes = examples.inputs.sizes.clip(_SCORED_ROWS // _SCORED_LABELS, SCORED_ATOMS)
            return examples.some_families(sizes, _SCORED_ROWS), 1
        if examples.schema.classes is None:
            return examples.some_families(np.ones(examples.count, int), _SCORED_LABELS), 1
        return stratified(examples.y, _SCORED_LABELS)

    @property
    def scored_indices(self) -> Indices:
        """The examples that are scored. Beyond these, more would hardly change a choice."""
        return self._scored[0]

    @functools.cached_property
    def scored(self) -> Examples:
        """Those examples, with their groups thinned. The simple methods are fitted on them."""
        indices, factors = self._scored
        examples = self.examples.take(indices).thinned(SCORED_ATOMS)
        return examples._replace(weights=examples.weights * factors)

    @functools.cached_property
    def scored_folds(self) -> Folds:
        """The fold of each scored example."""
        assert self.folds is not None
        return self.folds[self.scored_indices]

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        """Evaluates maps on the scored examples."""
        return self.evaluator_of(self.scored)

    def evaluator_of(self, examples: Examples) -> Evaluator:
        """Make an evaluator for any of the examples."""
        is_label = examples.schema.kind == "label"
        atoms = self.plan.max_atoms
        return Evaluator(examples.inputs, examples.given, is_label, self.layout, atoms)

    @property
    def out_dim(self) -> int:
        """How many numbers a method predicts at once."""
        schema = self.examples.schema
        if schema.kind == "measure":
            return 1 if self.plan.head == "reweighting" else self.examples.inputs.dim
        return len(schema.classes or schema.targets)

    @property
    def moves_atoms(self) -> bool:
        """Whether the methods predict a new place for each atom."""
        return self.plan.head in ("flow", "pushforward")

    def splits(self) -> Iterator[tuple[int, Indices, Indices]]:
        """Yield each fold, and the examples that it trains on: among all, and the scored ones."""
        if self.folds is None:
            yield 0, np.arange(self.examples.count), np.arange(self.scored.count)
            return
        for fold in range(self.folds.max() + 1) if self.only_fold is None else [self.only_fold]:
            yield (
                fold,
                np.flatnonzero(self.folds != fold),
                np.flatnonzero(self.scored_folds != fold),
            )

    def out_of_fold(self, candidate: Candidate, variant: int) -> Outputs:
        """Predict each scored example by the variant that did not train on it."""
        row_folds = self.scored_folds[self.scored.owners]
        outputs = np.empty((len(row_folds), self.out_dim))
        for fold in np.unique(row_folds):
            held_out = np.flatnonzero(self.scored_folds == fold)
            outputs[row_folds == fold] = self.evaluator(candidate.by_fold[fold][variant], held_out)
        return np.nan_to_num(outputs, posinf=0, neginf=0)  # such a method then loses

    def ranges(self, train: Indices) -> Float[np.ndarray, "4 d"]:
        """Return the ranges of these examples, as `WithinRange` takes them."""
        inputs, targets = (ends[train].reshape(2 * len(train), -1) for ends in self._extremes)
        both = np.vstack([inputs, targets])
        return np.array([inputs.min(0), inputs.max(0), both.min(0), both.max(0)])

    @functools.cached_property
    def _extremes(self) -> list[Float[np.ndarray, "examples 2 d"]]:
        sides = self.examples.inputs, self.examples.y
        scale = self.examples.inputs.scale or np.asarray
        return [scale(extremes(side)).reshape(len(side), 2, -1) for side in sides]
