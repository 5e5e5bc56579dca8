"""Settles all that can be known before anything trains: the folds, the units and the plan."""

from dataclasses import replace
from typing import NamedTuple

from mtt.distributed import Layout
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._data._ranges import are_counts
from mtt.sklearn._data._scale import Scale
from mtt.sklearn._learning._columns import (
    Columns,
    codes_in,
    in_words,
    of_atoms,
    of_covariates,
    without_codes,
)
from mtt.sklearn._learning._folds import Folds, folds_of
from mtt.sklearn._learning._plan import Plan, plan_for
from mtt.sklearn._learning._problem import Problem
from mtt.sklearn._learning._reducing import component_count, reduced, reduction_of
from mtt.sklearn._maps._reduction import Reduction
from mtt.sklearn._maps._warp import BothScales
from mtt.sklearn._predictor import Coding
from mtt.sklearn._settings import Settings

_LARGEST_LOGARITHM = 20


class Setup(NamedTuple):
    """Examples in the user's units, or their components, and how they will be learnt."""

    examples: Examples
    seed: int
    folds: Folds | None
    plan: Plan
    coding: Coding
    points: Columns
    covariates: BothScales | None
    words: list[str]  # the choices, for the user
    doubts: list[str]  # those among the words that the user must not miss
    original: Examples  # in the user's columns
    reduction: Reduction | None = None  # from those to the components

    def problem(self, layout: Layout) -> Problem:
        """Return the problem that the methods solve, on these devices."""
        return Problem(self.scaled(), self.folds, self.plan, self.points.warp, layout)

    def scaled(self) -> Examples:
        """Return the examples in the units of the methods."""
        examples, (schema, _, x_scale, y_scale, *_) = self.examples, self.coding
        y, given = examples.y, self.coding.coded(examples.given, self.covariates)
        if schema.kind == "measure":
            y = replace(y, scale=x_scale)
        elif y_scale is not None:
            y = list(map(y_scale, y)) if schema.kind == "rows" else y_scale(y)
        return examples._replace(inputs=replace(examples.inputs, scale=x_scale), y=y, given=given)


def settled(examples: Examples, settings: Settings) -> Setup:
    """Choose all that the checked settings leave open, without fitting any method."""
    if count := component_count(examples, settings):
        setup = _on_components(examples, settings, count)
        if setup.plan.head != "reweighting":  # which must tell every atom from the others
            return setup
    examples, doubts = examples.dense(), []
    if examples.schema.kind == "measure":  # a cell that lacks a coordinate cannot be moved
        sides = [(side, codes_in(side)) for side in (examples.inputs, examples.y)]
        doubts = [words for side in sides for words in in_words(*side)]
        inputs, targets = (without_codes(*side) for side in sides)
        examples = examples._replace(inputs=inputs, y=targets)
    setup = _as_they_are(examples, settings)
    doubts += in_words(examples.inputs, setup.points.codes)
    return setup._replace(words=[*doubts, *setup.words], doubts=doubts)


def _on_components(examples: Examples, settings: Settings, count: int) -> Setup:
    reduction = reduction_of(examples, count, settings.scale)
    # Each fold has its own axes for measures, and only a common scale suits them all.
    scale = "common" if examples.schema.kind == "measure" else None
    setup = _as_they_are(reduced(examples, reduction), settings._replace(scale=scale, space=None))
    words = [
        f"Components: the first {count} principal ones of the {examples.inputs.dim:,} columns."
    ]
    if are_counts(examples.inputs) and reduction.ranges.max() > _LARGEST_LOGARITHM:
        words.append(
            "The points look like raw counts, whose components follow the largest counts. For "
            "genes, normalised logarithms usually do better."
        )
    return setup._replace(words=[*words, *setup.words], original=examples, reduction=reduction)


def _as_they_are(examples: Examples, settings: Settings) -> Setup:
    on_the_head: list[str] = []
    folds = folds_of(examples, settings.folds, settings.seed)
    plan = plan_for(examples, settings, on_the_head)
    shared = (settings.space or examples.inputs.dim) if settings.scale == "common" else 0
    points = of_atoms(examples.inputs, shared)
    given = of_covariates(examples.given) if examples.given.size else None
    y_scale = _target_scale(examples, plan.head, points.scale)
    coding = Coding(
        examples.schema, plan.head, points.scale, y_scale, given and given.scale, settings.space
    )
    covariates = given and BothScales(given.warp)
    words, seed = [*on_the_head, *plan.in_words()], settings.seed
    return Setup(examples, seed, folds, plan, coding, points, covariates, words, [], examples)


def _target_scale(examples: Examples, head: str | None, x: Scale) -> Scale | None:
    if head == "reweighting" or examples.schema.classes is not None:
        return None
    return Scale.of(examples.flat_y[examples.row_shares > 0]) if head is None else x
