"""`learn`: from examples to a predictor and an honest account of it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mtt.distributed import Layout
from mtt.measure import Indices
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._data._ranges import Ranges
from mtt.sklearn._learning._choosing import Choice, checked_choice, unchecked_choice
from mtt.sklearn._learning._methods import networks, simple_methods
from mtt.sklearn._learning._plan import moving_head
from mtt.sklearn._learning._problem import SCORED_ATOMS, Candidate, Problem
from mtt.sklearn._learning._setup import Setup, settled
from mtt.sklearn._learning._training import Workspace
from mtt.sklearn._maps._blend import Blend
from mtt.sklearn._predictor import Coding, Predictor
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._scores._scoring import Predictions, compare
from mtt.sklearn._settings import Settings

# The distances between measures are slow, so their figures come from so many examples and atoms.
_MOST_MEASURES = 500
_MOST_MEASURED_ATOMS = 50_000


class Learnt(NamedTuple):
    """What `learn` returns.

    Attributes:
        predictor: The fitted methods and their blend.
        held_out: The examples that give the figures, in the user's units.
        predicted: Each method's out-of-fold predictions for them, and then the blend's. It is empty
            if the groups were too few.
        stage_losses: The transformer's out-of-fold loss after each stage, by its number of steps.
        notes: What to know when reading the figures.
        doubts: Reasons not to rely on the predictor, which a user must not miss.
        left_out: How many examples have no figures, as those would have taken too long.
        folds: The fold of each example in `held_out`, if several models predicted them.
    """

    predictor: Predictor
    held_out: Examples
    predicted: dict[str, Predictions]
    stage_losses: dict[int, float]
    notes: list[str]
    doubts: list[str]
    left_out: int = 0
    folds: Indices | None = None

    def comparison(self) -> Comparison:
        """Score the out-of-fold predictions."""
        predictor, notes = self.predictor, [*self.doubts, *self.notes]
        if self.left_out:
            notes.append(
                f"The figures come from {self.held_out.count:,} of the "
                f"{self.held_out.count + self.left_out:,} examples."
            )
        if not self.predicted:
            return Comparison({}, 0, notes, shares=predictor.named_shares)
        shares = predictor.named_shares
        return compare(self.held_out, predictor.loss, self.predicted, notes, shares, self.folds)


def set_up(examples: Examples, settings: Settings) -> Setup:
    """Choose all that the checked settings leave open.

    Samples of whole numbers lie on each other's atoms whether their mass or their atoms move. So
    the simple methods of both heads are tried, and their out-of-fold losses decide.
    """
    setup = settled(examples, settings)
    is_open = settings.head is None and setup.plan.head == "reweighting" and setup.folds is not None
    if not (is_open and examples.inputs.are_samples):
        return setup

    def loss(setup: Setup) -> float:
        problem = setup.problem(Layout())
        return checked_choice(problem, simple_methods(problem)).loss

    moving = settings._replace(head=moving_head(examples, settings))
    return min([setup, settled(examples, moving)], key=loss)


def learn(setup: Setup, workspace: Workspace, with_networks: bool = True) -> Learnt:
    """Fit every method on folds of the examples, and blend them by their out-of-fold predictions.

    Args:
        setup: The examples, and all that has been settled for them.
        workspace: Where the networks train.
        with_networks: Whether to train any, or to fit the simple methods alone.
    """
    examples, seed, folds, plan, coding, points, covariates, _, doubts = setup
    problem = setup.problem(Layout.of(workspace.mesh))
    notes: list[str] = []
    candidates = networks(problem, seed, workspace, notes) if with_networks else {}
    candidates |= simple_methods(problem)
    choice = (unchecked_choice if folds is None else checked_choice)(problem, candidates)

    predictor = Predictor(
        coding,
        tuple(candidates),
        tuple(choice.stack.weights.mean(1).tolist()),
        plan.loss,
        points.ranges,
        points.codes,
        Ranges.of(examples.given),
        plan.max_atoms,
        *jax.tree.map(jnp.asarray, (_blend(problem, candidates, choice), covariates)),
    )
    held_out, shown_folds, predicted = _held_out(examples, problem, choice, coding)
    left_out = examples.count - held_out.count - int((~choice.is_scored).sum()) if predicted else 0
    notes = [*choice.notes, *dict.fromkeys(notes)]
    doubts = [*doubts, *choice.doubts]
    return Learnt(
        predictor, held_out, predicted, choice.stage_losses, notes, doubts, left_out, shown_folds
    )


def _blend(problem: Problem, candidates: dict[str, Candidate], choice: Choice) -> Blend:
    parts = zip(candidates.values(), choice.stack.members, strict=True)
    members = [calibration.after(one.final(variant)) for one, (_, variant, calibration) in parts]
    return Blend.of(members, choice.stack.weights, keeps_spread=problem.moves_atoms)


def _held_out(
    examples: Examples, problem: Problem, choice: Choice, coding: Coding
) -> tuple[Examples, Indices | None, dict[str, Predictions]]:
    """Return the examples for the figures, with their folds and predictions."""
    scored = examples.take(problem.scored_indices).thinned(SCORED_ATOMS)
    scored = scored._replace(weights=problem.scored.weights)
    shown = np.flatnonzero(choice.is_scored)
    if examples.schema.kind == "measure":
        sizes = scored.inputs.sizes[shown].clip(_MOST_MEASURED_ATOMS // _MOST_MEASURES)
        shown = shown[scored.take(shown).some_families(sizes, _MOST_MEASURED_ATOMS)]
    rows, held_out = np.isin(scored.owners, shown), scored.take(shown)
    outputs = choice.out_of_fold.items()
    folds = None if problem.folds is None else problem.scored_folds[shown]
    return held_out, folds, {name: coding.decoded(y[rows], held_out.inputs) for name, y in outputs}
