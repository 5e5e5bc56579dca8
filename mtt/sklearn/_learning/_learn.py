"""`learn`: from examples to a predictor and an honest account of it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mtt.distributed import Layout
from mtt.measure import Indices
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._data._ranges import Ranges
from mtt.sklearn._learning._choosing import Choice, checked_choice, too_few, unchecked_choice
from mtt.sklearn._learning._methods import networks, simple_methods, starts_in_words
from mtt.sklearn._learning._plan import moving_head
from mtt.sklearn._learning._problem import SCORED_ATOMS, Candidate, Problem
from mtt.sklearn._learning._setup import Setup, settled
from mtt.sklearn._learning._training import Workspace
from mtt.sklearn._learning._wide import FoldComponents, MeanEffects
from mtt.sklearn._maps._blend import Blend
from mtt.sklearn._maps._reduction import COLUMN_TRANSPORT
from mtt.sklearn._predictor import Predictor
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._scores._judging import Predictions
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
        return predictor.compare(self.held_out, self.predicted, notes, self.folds)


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
    problem = setup.problem(Layout.of(workspace.mesh))
    notes: list[str] = []
    starts: list[str] = []

    def fit(problem: Problem) -> dict[str, Candidate]:
        found = networks(problem, setup.seed, workspace, notes, starts) if with_networks else {}
        return found | simple_methods(problem)

    moves_components = setup.reduction is not None and problem.moves_atoms
    if moves_components and setup.folds is not None:
        components = FoldComponents(setup, problem)
        candidates, problem = components.candidates(fit), components.problem
        reductions = components.reductions
    else:
        candidates, reductions = fit(problem), []
    choice = (unchecked_choice if setup.folds is None else checked_choice)(problem, candidates)

    shown = _shown(problem, choice)
    held_out = setup.original.take(problem.scored_indices).thinned(SCORED_ATOMS, shown)
    held_out = held_out._replace(weights=problem.scored.weights[shown])
    reduction, doubts = setup.reduction, choice.doubts
    predicted: dict[str, Predictions] = {}
    if moves_components:
        effects = MeanEffects(setup, problem, choice, reductions)
        reduction = effects.final
        predicted |= effects.out_of_fold(shown, held_out)
        notes += effects.in_words()
        if any(reduction.shares):  # so something has been learnt, whatever the components showed
            doubts = [] if predicted else [too_few("groups", COLUMN_TRANSPORT)]
    else:
        rows = np.isin(problem.scored.owners, shown)
        for name, outputs in choice.out_of_fold.items():
            predicted[name] = setup.coding.decoded(outputs[rows], held_out.inputs)

    maps = _blend(problem, candidates, choice), setup.covariates, reduction
    predictor = Predictor(
        setup.coding,
        tuple(candidates),
        tuple(choice.stack.weights.mean(1).tolist()),
        setup.plan.loss,
        setup.points.ranges,
        setup.points.codes,
        Ranges.of(setup.examples.given),
        setup.plan.max_atoms,
        *jax.tree.map(jnp.asarray, maps),
    )
    unscored = int((~choice.is_scored).sum())
    return Learnt(
        predictor,
        held_out,
        predicted,
        choice.stage_losses,
        notes=[*choice.notes, *dict.fromkeys(notes), *starts_in_words(starts)],
        doubts=[*setup.doubts, *doubts],
        left_out=setup.examples.count - held_out.count - unscored if predicted else 0,
        folds=None if problem.folds is None else problem.scored_folds[shown],
    )


def _blend(problem: Problem, candidates: dict[str, Candidate], choice: Choice) -> Blend:
    parts = zip(candidates.values(), choice.stack.members, strict=True)
    members = [calibration.after(one.final(variant)) for one, (_, variant, calibration) in parts]
    return Blend.of(members, choice.stack.weights, keeps_spread=problem.moves_atoms)


def _shown(problem: Problem, choice: Choice) -> Indices:
    """Return those of the scored examples that give the figures."""
    scored, shown = problem.scored, np.flatnonzero(choice.is_scored)
    if scored.schema.kind != "measure":
        return shown
    sizes = scored.inputs.sizes[shown].clip(_MOST_MEASURED_ATOMS // _MOST_MEASURES)
    return shown[scored.take(shown).some_families(sizes, _MOST_MEASURED_ATOMS)]
