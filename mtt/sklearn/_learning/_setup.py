"""Settles all that can be known before anything trains: the folds, the units and the plan."""

from dataclasses import replace
from typing import NamedTuple

from mtt.distributed import Layout
from mtt.sklearn._data._examples import Examples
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
from mtt.sklearn._maps._warp import BothScales
from mtt.sklearn._predictor import Coding
from mtt.sklearn._settings import Settings


class Setup(NamedTuple):
    """Examples in the user's units, and how they will be learnt."""

    examples: Examples
    seed: int
    folds: Folds | None
    plan: Plan
    coding: Coding
    points: Columns
    covariates: BothScales | None
    words: list[str]  # the choices, for the user
    doubts: list[str]  # those among the words that the user must not miss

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
    """Choose all that the checked settings leave open, without fitting anything."""
    doubts = []
    if examples.schema.kind == "measure":  # a cell that lacks a coordinate cannot be moved
        sides = [(side, codes_in(side)) for side in (examples.inputs, examples.y)]
        doubts = [words for side in sides for words in in_words(*side)]
        inputs, targets = (without_codes(*side) for side in sides)
        examples = examples._replace(inputs=inputs, y=targets)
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
    doubts += in_words(examples.inputs, points.codes)
    words = [*doubts, *on_the_head, *plan.in_words()]
    return Setup(examples, settings.seed, folds, plan, coding, points, covariates, words, doubts)


def _target_scale(examples: Examples, head: str | None, x: Scale) -> Scale | None:
    if head == "reweighting" or examples.schema.classes is not None:
        return None
    return Scale.of(examples.flat_y[examples.row_shares > 0]) if head is None else x
