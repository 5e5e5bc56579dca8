"""Settles the blend, and scores it on groups that had no part in settling it."""

from typing import NamedTuple

import numpy as np

from mtt.sklearn._learning._calibration import Calibration
from mtt.sklearn._learning._methods import POOLING, safest
from mtt.sklearn._learning._problem import Candidate, Problem
from mtt.sklearn._learning._stacking import Chosen, Member, Stack, Stacker
from mtt.sklearn._learning._training import stage_ends
from mtt.sklearn._maps._outputs import Outputs
from mtt.sklearn._scores._verdict import BLEND, TRANSFORMER, standard_error


class Choice(NamedTuple):
    """The stack that will predict, and the evidence for it."""

    stack: Stack
    is_scored: Chosen
    out_of_fold: dict[str, Outputs]  # of each method, and of the blend
    stage_losses: dict[int, float]
    notes: list[str]
    doubts: list[str]
    loss: float = np.inf  # of the blend, out of fold


def unchecked_choice(problem: Problem, candidates: dict[str, Candidate]) -> Choice:
    """Take the safest method alone, as there are no folds to judge by."""
    name = safest(problem)
    names = list(candidates)
    calibration, lacking = Calibration(), "groups"
    if (classes := problem.examples.schema.classes) is not None:
        # A score moves the log-odds by about 1 from those of the classes' frequencies.
        scored = problem.scored
        counts = scored.count * np.bincount(scored.flat_y, scored.row_weights, len(classes))
        calibration = Calibration(bias=tuple(np.log(counts + 0.5)))
        lacking = "groups, or too few with a second class,"
    members = [Member(method, -1, calibration) for method in range(len(names))]
    stack = Stack(members, _alone(names.index(name), len(names)))
    doubt = too_few(lacking, name)
    return Choice(stack, np.ones(problem.scored.count, bool), {}, {}, [], [doubt])


def too_few(what: str, method: str) -> str:
    """Say that a method predicts without having been checked."""
    return (
        f"There are too few {what} to check any method on groups that it has not seen. So "
        f"{method} predicts, as the safest method."
    )


def checked_choice(problem: Problem, candidates: dict[str, Candidate]) -> Choice:
    """Blend the methods, unless the blend does no better than the prior, which comes last."""
    folds, names = problem.scored_folds, list(candidates)
    is_scored = _with_known_conditions(problem)
    if len(np.unique(folds[is_scored])) < 2:
        return unchecked_choice(problem, candidates)
    stacker = Stacker(problem, list(candidates.values()))

    # Each fold is predicted by choices that were made on the other folds.
    row_folds = folds[problem.scored.owners]
    outputs = np.empty((len(names) + 1, len(row_folds), problem.out_dim))
    for fold in np.unique(folds):
        stack = stacker.fit(is_scored & (folds != fold))
        for own, found in zip(outputs, stacker.outputs(stack), strict=True):
            own[row_folds == fold] = found[row_folds == fold]

    stack, doubts = stacker.fit(is_scored), []
    of_prior, of_blend = map(stacker.loss, outputs[-2:])
    # One wild prediction, as for a group in another unit, must not outweigh all the others.
    gains = np.maximum(of_prior - of_blend, -of_prior.max())
    if not (_is_gain(problem, gains, is_scored) and stack.weights[:-1].any()):
        stack = stack._replace(weights=_alone(-1, len(names)))
        outputs[-1] = outputs[-2]
        doubts.append(
            f"The model learnt nothing: on held-out groups, no method did better than the prior, "
            f"'{names[-1]}'. So that is what it predicts."
        )

    ends, notes, stage_losses = stage_ends(problem.plan.steps), [], {}
    for name, (_, variant, _) in zip(names, stack.members, strict=True):
        if name in (TRANSFORMER, POOLING):
            notes.append(f"The {name} was best after {ends[variant]:,} steps, and is kept so.")
    if TRANSFORMER in names:
        stages = map(stacker.losses_of, stacker.variants(0, is_scored))
        losses = (stacker.mean(stage, is_scored).mean() for stage in stages)
        stage_losses = dict(zip(ends, map(float, losses), strict=True))
    if lost := int((~is_scored).sum()):
        notes.append(
            f"The figures leave out {lost:,} of the held-out examples, whose class of a condition "
            "no group had that their model trained on."
        )
    out_of_fold = dict(zip([*names, BLEND], outputs, strict=True))
    loss = float(stacker.mean(stacker.loss(outputs[-1]), is_scored))
    return Choice(stack, is_scored, out_of_fold, stage_losses, notes, doubts, loss)


def _alone(method: int, count: int) -> np.ndarray:
    """Return the weights of a blend that is one method."""
    return np.eye(count)[:, [method]]


def _with_known_conditions(problem: Problem) -> Chosen:
    """Find the scored examples whose classes of conditions occur in another fold too."""
    is_class = ~problem.examples.schema.number_columns
    given = problem.scored.given[:, : len(is_class)][:, is_class]
    has_class = given > given.min(0)
    folds = problem.scored_folds
    is_known = np.ones(len(folds), bool)
    for fold in np.unique(folds):
        is_new = ~has_class[folds != fold].any(0)
        is_known[folds == fold] = ~has_class[folds == fold][:, is_new].any(1)
    return is_known


def _is_gain(problem: Problem, gains: np.ndarray, is_scored: Chosen) -> bool:
    """One label says little, so for labels a gain must exceed its standard error."""
    examples = problem.scored
    gains = (gains * examples.weights)[is_scored]
    if examples.schema.kind != "label":
        return bool(gains.mean() > 0)
    return bool(gains.mean() > standard_error(gains, examples.families[is_scored]))
