"""Checks the methods on held-out snapshots, chooses among them, and trains them on all the data."""

from typing import NamedTuple

import numpy as np

from mtt._util import progress_bar
from mtt.sklearn._data._samples import Samples
from mtt.sklearn._dynamics import _folds
from mtt.sklearn._dynamics._choice import Choice, Losses, Pair
from mtt.sklearn._dynamics._courses import Courses
from mtt.sklearn._dynamics._flows import FLOWS, Clock, Recipe, trained
from mtt.sklearn._dynamics._folds import Fold
from mtt.sklearn._dynamics._following import remembered
from mtt.sklearn._dynamics._forecaster import Forecaster, Units
from mtt.sklearn._dynamics._methods import METHODS, Methods
from mtt.sklearn._dynamics._scoring import Trial, compared, first_sample, trials_of
from mtt.sklearn._learning import _columns
from mtt.sklearn._learning._training import Workspace
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._scores._verdict import BLEND, TRANSFORMER
from mtt.sklearn._settings import Settings
from mtt.tasks import TimeCourse
from mtt.training import History


class DynamicsSetup(NamedTuple):
    """All that is settled before any training."""

    courses: Courses
    units: Units
    recipe: Recipe
    folds: list[Fold]
    seed: int

    @classmethod
    def of(cls, courses: Courses, settings: Settings) -> "DynamicsSetup":
        """Choose what the settings leave open."""
        samples = courses.samples
        scale, _, ranges, codes = _columns.of_atoms(
            samples, samples.dim if settings.scale == "common" else 0
        )
        folds = _folds.folds_of(courses, settings.folds, settings.seed)
        recipe = Recipe.of(settings, courses.each)
        return cls(courses, Units(scale, ranges, codes), recipe, folds, settings.seed)

    @property
    def doubts(self) -> list[str]:
        """What the user should be warned of."""
        return _columns.in_words(self.courses.samples, self.units.codes)

    @property
    def words(self) -> list[str]:
        """The choices, for the user."""
        steps, width, depth, heads, max_atoms = self.recipe
        parts = "a velocity, a growth rate" if self.courses.has_masses else "a velocity"
        return [
            _folds.in_words(self.folds),
            f"Flows: {parts} and a level of noise for each column, with width {width}. The "
            f"transformer has depth {depth} and heads {heads}.",
            f"Training: {steps:,} steps for each flow, on at most {max_atoms:,} rows of a sample.",
        ]


def learn_dynamics(setup: DynamicsSetup, workspace: Workspace) -> tuple[Forecaster, Comparison]:
    """Return the methods that have seen all the data, and the figures of those that have not."""
    courses, units, recipe, folds, seed = setup
    scaled = courses.with_samples(units.scaled(courses.samples)).each
    notes = setup.doubts
    total = (len(folds) + 1) * len(FLOWS) * recipe.steps
    bar = progress_bar(workspace.progress, desc="flows", total=total, delay=0.1)

    def fitted(training: list[TimeCourse], number: int) -> Methods:
        """Fit every method. The last number is for all the data."""
        clock, flows = Clock.of(training), {}
        for name in FLOWS:
            done = (number * len(FLOWS) + len(flows)) * recipe.steps
            is_kept = name == TRANSFORMER and number == len(folds)

            def report(history: History, done: int = done, is_kept: bool = is_kept) -> None:
                bar.update(done + len(history["loss"]) - bar.n)
                if is_kept:
                    workspace.log(history)

            own = "" if is_kept else f"-{name.replace(' ', '-')}-{number + 1}-step-{recipe.steps}"
            folder = workspace.folder and workspace.folder / f"checkpoint{own}"
            flow = recipe.untrained(name, courses.samples.dim, courses.has_masses, seed)
            place = workspace._replace(folder=folder)
            flows[name] = trained(flow, training, clock, recipe, seed, place, notes, report)
        return Methods(flows, remembered(training, np.random.default_rng(seed)), clock)

    with bar:
        by_fold = [
            _trials(setup, fold, fitted(fold.training(scaled), number))
            for number, fold in enumerate(folds)
        ]
        methods = fitted(scaled, len(folds))
    losses = [[_losses(trial, units) for trial in trials] for trials in by_fold]
    choice = Choice.of([one for own in losses for one in own], courses.has_masses)
    return Forecaster(units, methods, choice, seed), _comparison(by_fold, losses, choice, notes)


def _trials(setup: DynamicsSetup, fold: Fold, methods: Methods) -> list[Trial]:
    """Predict what a fold holds out, by each method."""
    courses, units = setup.courses, setup.units
    trials = []
    for i, scored in fold.scored(courses.each).items():
        course = courses.each[i]
        x, times = first_sample(course), course.times[scored]
        (scaled,) = units.scaled(Samples([x], [0]))
        outlooks = methods.outlooks(METHODS, scaled, course.times[0], times, setup.seed)
        never = np.zeros(len(times), bool)
        outlooks = {name: units.restored(y, x, never) for name, y in outlooks.items()}
        families = np.full(len(scored), courses.families[i]) if len(fold.populations) else scored
        trials += trials_of(courses.names[i], course, scored, families, outlooks)
    return trials


def _losses(trial: Trial, units: Units) -> Losses:
    """Measure in the scaled columns, so that the choice does not depend on their units."""
    true, *predicted = units.scaled(Samples([trial.true, *trial.predicted.values()], ()))
    errors = {name: x - (trial.true_log_mass or 0) for name, x in trial.log_masses.items()}
    return Losses.of(dict(zip(trial.predicted, predicted, strict=True)), true, errors)


def _comparison(
    by_fold: list[list[Trial]], losses: list[list[Losses]], choice: Choice, notes: list[str]
) -> Comparison:
    """Score the choice in each fold by the methods that the other folds would choose."""
    chosen = f"The blend is one method here: {choice.within.measure}."
    if not by_fold:
        untested = "Nothing could be held out, which takes a third time or a second population."
        return Comparison({}, 0, [f"{untested} {chosen}", *notes], shares=choice.shares)
    if len(by_fold) == 1:
        note = f"{chosen} The one fold has chosen it, so its figures may be too good."
        return compared(by_fold[0], choice.shares, [note, *notes])
    trials = []
    for fold, own in enumerate(by_fold):
        others = [one for i, theirs in enumerate(losses) if i != fold for one in theirs]
        pair = Choice.of(others, own[0].true_log_mass is not None).within
        trials += [_with_blend(trial, pair) for trial in own]
    note = f"{chosen} Its row scores the method that the other folds chose for each snapshot."
    return compared(trials, choice.shares, [note, *notes])


def _with_blend(trial: Trial, pair: Pair) -> Trial:
    return trial._replace(
        predicted=trial.predicted | {BLEND: trial.predicted[pair.measure]},
        log_masses=trial.log_masses | {BLEND: trial.log_masses[pair.mass]},
    )


def evaluate_dynamics(forecaster: Forecaster, courses: Courses, notes: list[str]) -> Comparison:
    """Predict each population's later snapshots from its first, by each method and the blend."""
    trials = []
    for name, course, family in zip(courses.names, courses.each, courses.families, strict=True):
        x, start, times = first_sample(course), course.times[0], course.times[1:]
        outlooks = {m: forecaster.outlook(x, start, times, m) for m in (*METHODS, BLEND)}
        scored = np.arange(1, len(course.times))
        trials += trials_of(name, course, scored, np.full(len(scored), family), outlooks)
    return compared(trials, forecaster.choice.shares, notes)
