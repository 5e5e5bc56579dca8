"""The simple methods for labels, for rows, and for measures that keep their atoms."""

from collections.abc import Callable, Sequence

import numpy as np

from mtt.maps import InContextMap
from mtt.measure import Indices
from mtt.sklearn._data._examples import one_hot
from mtt.sklearn._learning._features import abundances, mean_embeddings
from mtt.sklearn._learning._fitting import MOST_ROWS, Table, kernel_ridge, nearest, ridge
from mtt.sklearn._learning._problem import Candidate, Problem
from mtt.sklearn._maps._outputs import summaries
from mtt.sklearn._maps._regression import AddLinear, Regression, Rule, Tilt, with_standardised
from mtt.sklearn._maps._regressors import Affine, Regressor
from mtt.sklearn._maps._summaries import Moments, Summary
from mtt.sklearn._maps._warp import BothScales

RIDGE = "ridge regression"
KERNEL_MACHINE = "kernel machine"
NO_CHANGE = "no change"
MEAN_TARGET = "mean target"
COMMONEST_CLASS = "commonest class"
CONDITION_MEAN = "condition mean"

# Fits all the variants of a method to the scored examples with these indices.
Method = Callable[[Indices], Sequence[InContextMap]]


def cross_validated(problem: Problem, method: Method, mixes: bool = True) -> Candidate:
    """Fit a simple method for each fold. The variant that is chosen is fitted again on all."""
    by_fold = [list(method(train)) for _, train in problem.splits()]
    return Candidate(
        by_fold, lambda variant: method(np.arange(problem.scored.count))[variant], mixes
    )


def regression(
    problem: Problem,
    wanted: np.ndarray,
    fit: Callable[[Table], Sequence[Regressor]],
    summary_choices: Sequence[Summary | None] = (None,),
    rule: Rule | None = None,
) -> Method:
    """Return the method that regresses a vector for each example on its summary and condition."""

    def method(train: Indices) -> list[InContextMap]:
        variants = []
        for summary in summary_choices:
            features = problem.evaluator.features(summary)
            table = Table(features[train], wanted[train], problem.scored.weights[train])
            variants += [Regression(summary, regressor, rule) for regressor in fit(table)]
        return variants

    return method


def condition_factors(problem: Problem) -> list[np.ndarray]:
    """Return the ways to match conditions. A number that does not matter only thins out matches."""
    is_number = np.tile(problem.examples.schema.number_columns, 2)  # both scales
    by_classes = [1.0 * ~is_number] if is_number.any() else []
    return [*by_classes, np.ones(len(is_number))]


def for_labels(problem: Problem) -> dict[str, Method]:
    """Return the methods that predict one label for a group. The last one is the prior."""
    inputs, warp = problem.scored.inputs, problem.warp
    wanted, covariates = _as_numbers(problem), problem.scored.given.shape[1]

    def machine(table: Table) -> Sequence[Regressor]:
        return kernel_ridge(table, covariates)

    return {
        RIDGE: regression(problem, wanted, ridge, [Moments(BothScales(warp))]),
        KERNEL_MACHINE: regression(problem, wanted, machine, mean_embeddings(inputs, warp)),
        "cluster abundances": regression(problem, wanted, ridge, [abundances(inputs, warp)]),
        **_means(problem, wanted),
    }


def for_rows(problem: Problem) -> dict[str, Method]:
    """Return the methods that predict a target for each atom. The last one is the prior."""
    scored, wanted = problem.scored, _as_numbers(problem)
    of_row = BothScales(problem.warp)
    moments = Moments(of_row)
    points, owners, weights = scored.inputs.ragged().points, scored.owners, scored.row_weights

    def linear(train: Indices) -> list[InContextMap]:
        live = np.flatnonzero(np.isin(owners, train) & (weights > 0))
        rows = np.random.default_rng(0).permutation(live)[:MOST_ROWS]
        of_groups, x = problem.evaluator.features(moments)[owners[rows]], of_row(points[rows])
        features = np.hstack([of_groups, with_standardised(x, of_groups[:, : 2 * x.shape[1]])])
        fitted = ridge(Table(features, wanted[rows], weights[rows]))
        return [parted(affine, of_groups.shape[1]) for affine in fitted]

    def parted(affine: Affine, first: int) -> Regression:
        """The features from `first` on are the row's own."""
        level = affine.level - affine.centre[first:] @ affine.matrix[first:]
        of_group = Affine(affine.centre[:first], affine.matrix[:first], level)
        return Regression(moments, of_group, AddLinear(of_row, affine.matrix[first:]))

    return {RIDGE: linear, **_means(problem, scored.by_example(wanted))}


def for_reweighting(problem: Problem) -> dict[str, Method]:
    """Return the methods that predict a histogram. The last one is the prior."""
    histogram = abundances(problem.scored.inputs, problem.warp)
    wanted, covariates = summaries(histogram, problem.scored.y), problem.scored.given.shape[1]
    tilt = Tilt(histogram)

    def on_histograms(fit: Callable[[Table], Sequence[Regressor]]) -> Method:
        return regression(problem, wanted, fit, [histogram], tilt)

    return {
        RIDGE: on_histograms(lambda table: ridge(table, standardise=False)),
        KERNEL_MACHINE: on_histograms(lambda table: kernel_ridge(table, covariates)),
        **_means(problem, wanted, tilt),
        NO_CHANGE: constant(problem, np.zeros((len(wanted), 1))),
    }


def constant(problem: Problem, wanted: np.ndarray, rule: Rule | None = None) -> Method:
    """Return the method that predicts the mean over all training examples."""
    ignored = np.zeros(problem.scored.given.shape[1])
    return regression(problem, wanted, lambda table: [nearest(table, ignored)], rule=rule)


def _means(problem: Problem, wanted: np.ndarray, rule: Rule | None = None) -> dict[str, Method]:
    """Return the mean for each condition, if there are any, and then the mean over all."""

    def by_condition(table: Table) -> Sequence[Regressor]:
        return [nearest(table, factors) for factors in condition_factors(problem)]

    schema, methods = problem.examples.schema, {}
    if schema.given:
        methods[CONDITION_MEAN] = regression(problem, wanted, by_condition, rule=rule)
    prior = MEAN_TARGET if schema.classes is None else COMMONEST_CLASS
    return methods | {prior: constant(problem, wanted, rule)}


def _as_numbers(problem: Problem) -> np.ndarray:
    y, classes = problem.scored.flat_y, problem.scored.schema.classes
    return y if classes is None else one_hot(y, len(classes))
