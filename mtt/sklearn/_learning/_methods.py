"""Fits all the methods that suit a problem. The transformer comes first, and the prior last."""

from dataclasses import replace

import numpy as np

from mtt.maps import InContextMap
from mtt.measure import Indices, Ragged
from mtt.sklearn._learning import _baselines as baselines
from mtt.sklearn._learning._baselines import NO_CHANGE, RIDGE, cross_validated
from mtt.sklearn._learning._folds import folds_of
from mtt.sklearn._learning._label_networks import Bags, ForLabels, ForPooling
from mtt.sklearn._learning._networks import ForReweighting, ForRows, ForTransport
from mtt.sklearn._learning._problem import Candidate, Problem
from mtt.sklearn._learning._shifts import (
    MEAN_SHIFT,
    neighbour_transport,
    pooled_targets,
    shifts,
    within_range,
)
from mtt.sklearn._learning._stacking import Stacker
from mtt.sklearn._learning._training import Lesson, Workspace, trained
from mtt.sklearn._scores._verdict import TRANSFORMER

POOLING = "pooling network"


def safest(problem: Problem) -> str:
    """Name the method to use when nothing can be checked: the simplest that learns at all."""
    return MEAN_SHIFT if problem.moves_atoms else RIDGE


def simple_methods(problem: Problem) -> dict[str, Candidate]:
    """Fit the simple methods."""
    if not problem.moves_atoms:
        by_kind = {
            "label": baselines.for_labels,
            "rows": baselines.for_rows,
            "measure": baselines.for_reweighting,
        }
        methods = by_kind[problem.examples.schema.kind](problem)
        return {name: cross_validated(problem, method) for name, method in methods.items()}

    moving, pooled = shifts(problem), pooled_targets(problem)
    moving["neighbour transport"] = neighbour_transport(problem)  # too rough to start a flow from
    prior = {NO_CHANGE: moving.pop(NO_CHANGE)}
    return {
        name: cross_validated(problem, within_range(problem, method), mixes=name not in pooled)
        for name, method in (moving | pooled | prior).items()
    }


def networks(
    problem: Problem, seed: int, workspace: Workspace, notes: list[str], starts: list[str]
) -> dict[str, Candidate]:
    """Train the transformer, and for labels the pooling network too.

    The name of each simple method that a transformer goes on from is added to `starts`.
    """
    kind = problem.examples.schema.kind
    bags = Bags(problem) if kind == "label" else None

    def for_transformer(train: Indices) -> Lesson:
        if bags is not None:
            return ForLabels(problem, train, bags)
        if not problem.moves_atoms:
            return (ForRows if kind == "rows" else ForReweighting)(problem, train)
        name, start, started = _best_start(problem, train, seed)
        starts.append(name)
        return ForTransport(problem, train, start, started)

    found = {TRANSFORMER: trained(problem, TRANSFORMER, for_transformer, seed, workspace, notes)}
    if bags is not None:
        unlogged = workspace._replace(log=Workspace().log)
        found[POOLING] = trained(
            problem, POOLING, lambda train: ForPooling(problem, train, bags), seed, unlogged, notes
        )
    return found


def starts_in_words(starts: list[str]) -> list[str]:
    """Say which simple methods the transformers went on from, if any did."""
    words = (
        "The transformer goes on from a simple method that is chosen within its fold: "
        f"{', '.join(dict.fromkeys(starts))}. So its own gain is only its lead over that."
    )
    return [words] if starts else []


def _best_start(problem: Problem, train: Indices, seed: int) -> tuple[str, InContextMap, Ragged]:
    """Choose a simple method from one fold's training examples, by folds of their own.

    Returns:
        Its name, its map, and where it puts the training atoms. Each group is moved by a map that
        was fitted without it, so that the network meets the errors that new groups will have.
    """
    examples = problem.examples.take(train)
    inner = replace(
        problem, examples=examples, folds=folds_of(examples, None, seed), only_fold=None
    )
    methods = shifts(inner)
    if problem.plan.space is not None:  # so that they carry the features
        methods = {name: within_range(inner, method) for name, method in methods.items()}
    candidates = {name: cross_validated(inner, method) for name, method in methods.items()}
    name, variant = MEAN_SHIFT, -1
    if inner.folds is not None:
        name, variant = _clearly_best(inner, candidates)

    folds = np.zeros(examples.count, int) if inner.folds is None else inner.folds
    started, evaluator = examples.inputs.ragged(), inner.evaluator_of(examples)
    for fold, variants in enumerate(candidates[name].by_fold):
        held_out = np.flatnonzero(folds == fold)
        started.points[started.rows(held_out)] = evaluator(variants[variant], held_out)
    return name, candidates[name].final(variant), started


def _clearly_best(problem: Problem, candidates: dict[str, Candidate]) -> tuple[str, int]:
    """Keep the mean shift, unless another method halves its loss.

    The mean shift fits least to the groups at hand, so it leaves the network a residual that new
    groups share.
    """
    everything = np.ones(problem.scored.count, bool)
    stacker = Stacker(problem, list(candidates.values()))
    members = dict(zip(candidates, stacker.best_members(everything), strict=True))
    losses = {
        name: stacker.mean(stacker.losses_of(member), everything).sum()
        for name, member in members.items()
    }
    best = min(losses, key=losses.__getitem__)
    if losses[best] > losses[MEAN_SHIFT] / 2:
        best = MEAN_SHIFT
    return best, members[best].variant
