"""The simple methods for labels, for rows, and for measures that keep their atoms."""

from collections.abc import Callable, Sequence

import numpy as np

from mtt.maps import InContextMap
from mtt.measure import Indices
from mtt.sklearn._data._examples import one_hot
from mtt.sklearn._learning._features import Landmarks, abundances
from mtt.sklearn._learning._fitting import MOST_ROWS, Table, forest, kernel_ridge, nearest, ridge
from mtt.sklearn._learning._problem import Candidate, Problem
from mtt.sklearn._maps._outputs import summaries
from mtt.sklearn._maps._regression import EachRow, Regression, Rule, Tilt, row_features
from mtt.sklearn._maps._regressors import OnDirections, Regressor, directions
from mtt.sklearn._maps._summaries import Moments, Quantiles, Summary
from mtt.sklearn._maps._warp import BothScales

RIDGE = "ridge regression"
KERNEL_MACHINE = "kernel machine"
FOREST = "random forest"
NO_CHANGE = "no change"
MEAN_TARGET = "mean target"
COMMONEST_CLASS = "commonest class"
CONDITION_MEAN = "condition mean"

Fit = Callable[[Table], Sequence[Regressor]]
# Fits all the variants of a method to the scored examples with these indices.
Method = Callable[[Indices], Sequence[InContextMap]]


def cross_validated(problem: Problem, method: Method, mixes: bool = True) -> Candidate:
    """Fit a simple method for each fold. The variant that is chosen is fitted again on all."""
    by_fold = [list(method(train)) for _, _, train in problem.splits()]
    return Candidate(
        by_fold, lambda variant: method(np.arange(problem.scored.count))[variant], mixes
    )


def regression(
    problem: Problem,
    wanted: np.ndarray,
    fit: Fit,
    summary_choices: Sequence[Summary | None] = (None,),
    rule: Rule | None = None,
) -> Method:
    """Return the method that regresses a vector for each example on its summary and condition."""

    def method(train: Indices) -> list[InContextMap]:
        variants = []
        for summary in summary_choices:
            features = problem.evaluator.features(summary)
            table = _table(problem, features[train], wanted[train], problem.scored.weights[train])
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
    wanted, quantiles = _as_numbers(problem), Quantiles(warp)
    return {
        RIDGE: regression(problem, wanted, ridge, [Moments(BothScales(warp)), quantiles]),
        KERNEL_MACHINE: _on_embeddings(problem, wanted),
        FOREST: regression(problem, wanted, forest, [quantiles]),
        "cluster abundances": regression(problem, wanted, ridge, [abundances(inputs, warp)]),
        **_means(problem, wanted),
    }


def _on_embeddings(problem: Problem, wanted: np.ndarray) -> Method:
    """Return the kernel machine on the groups' kernel mean embeddings."""
    scored = problem.scored
    landmarks = Landmarks(scored.inputs, problem.warp)

    def method(train: Indices) -> list[InContextMap]:
        variants = []
        for means in landmarks.embeddings:
            whitening = landmarks.whitening(means, train)
            features = np.asarray(directions(problem.evaluator.features(means)[train], whitening))
            table = _table(problem, features, wanted[train], scored.weights[train])
            for machine in kernel_ridge(table, scored.given.shape[1]):
                variants.append(Regression(means, OnDirections(whitening, machine), None))
        return variants

    return method


def for_rows(problem: Problem) -> dict[str, Method]:
    """Return the methods that predict a target for each atom. The last one is the prior."""
    scored, wanted = problem.scored, _as_numbers(problem)
    scales = BothScales(problem.warp)
    moments = Moments(scales)
    points, owners, weights = scored.inputs.ragged().points, scored.owners, scored.row_weights

    def each_row(fit: Fit) -> Method:
        def method(train: Indices) -> list[InContextMap]:
            live = np.flatnonzero(np.isin(owners, train) & (weights > 0))
            rows = np.random.default_rng(0).permutation(live)[:MOST_ROWS]
            of_groups = problem.evaluator.features(moments)[owners[rows]]
            features = np.asarray(row_features(scales(points[rows]), of_groups))
            fitted = fit(_table(problem, features, wanted[rows], weights[rows]))
            return [Regression(moments, None, EachRow(scales, one)) for one in fitted]

        return method

    means = _means(problem, scored.by_example(wanted))
    return {RIDGE: each_row(ridge), FOREST: each_row(forest), **means}


def for_reweighting(problem: Problem) -> dict[str, Method]:
    """Return the methods that predict a histogram. The last one is the prior."""
    histogram = abundances(problem.scored.inputs, problem.warp)
    wanted, covariates = summaries(histogram, problem.scored.y), problem.scored.given.shape[1]
    tilt = Tilt(histogram)

    def on_histograms(fit: Fit) -> Method:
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


def _table(
    problem: Problem, features: np.ndarray, wanted: np.ndarray, weights: np.ndarray
) -> Table:
    """Take the classes' frequencies out of their scores, as calibration puts them back.

    They differ a little from fold to fold, and calibration would magnify that in a weak method.
    """
    if problem.examples.schema.classes is not None:
        wanted = wanted - np.average(wanted, 0, weights)
    return Table(features, wanted, weights)


def _as_numbers(problem: Problem) -> np.ndarray:
    y, classes = problem.scored.flat_y, problem.scored.schema.classes
    return y if classes is None else one_hot(y, len(classes))
