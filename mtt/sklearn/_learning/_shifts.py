"""The simple methods that move a population as the training populations moved."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from mtt.maps import InContextMap
from mtt.measure import Indices, Measure, Ragged
from mtt.sklearn._data._samples import Atoms
from mtt.sklearn._learning._baselines import (
    CONDITION_MEAN,
    KERNEL_MACHINE,
    MEAN_TARGET,
    NO_CHANGE,
    RIDGE,
    Fit,
    Method,
    condition_factors,
    constant,
    regression,
)
from mtt.sklearn._learning._fitting import distinct_rows, kernel_ridge, nearest, ridge
from mtt.sklearn._learning._problem import Problem
from mtt.sklearn._maps._blend import WithinRange
from mtt.sklearn._maps._regression import (
    LEAST_DEVIATION,
    FollowNeighbours,
    Regression,
    Resample,
    Rule,
    Shift,
    ShiftAndScale,
    ShiftAndStretch,
)
from mtt.sklearn._maps._regressors import Nearest
from mtt.sklearn._maps._summaries import Moments
from mtt.transport import optimal_transport

Matrix = Float[np.ndarray, "d d"]

MEAN_SHIFT = "mean shift"
_MOST_ENTRIES = 4 * 10**6  # in the estimates for all conditions
_POOLED_ATOMS = 1024
_KNOWN_ATOMS = 2048  # of a condition, whose displacements are kept
_COUPLED_ATOMS = 256  # of a group
_POWERS = 8.0, 16.0, 32.0
_RIDGE = 1e-6  # of the mean variance, so that a constant column has an inverse
_CONDITION_FIRST = 1e3  # a factor that makes the nearest example one of the same condition


def shifts(problem: Problem) -> dict[str, Method]:
    """Return the methods that move a group by an affine map. The last one is the prior."""
    scored, dim = problem.scored, problem.scored.inputs.dim
    inputs, targets = scored.inputs.ragged(), scored.y.ragged()
    wanted = targets.mean(targets.points) - inputs.mean(inputs.points)
    moments, by_condition = Moments(None), condition_factors(problem)

    def of_moments(fit: Fit) -> Method:
        """Predict how the mean and the deviation of each column change."""
        before, after = (side.deviations() + LEAST_DEVIATION for side in (inputs, targets))
        changes = np.hstack([wanted, np.log(after / before)])
        return regression(problem, changes, fit, [moments], ShiftAndScale())

    def nearest_by(*metrics: np.ndarray) -> Method:
        """Each metric weighs the columns of the groups' means."""
        choices = [
            np.hstack([metric, np.zeros(dim), _CONDITION_FIRST * factors])
            for metric in metrics
            for factors in by_condition
        ]
        return regression(
            problem, wanted, lambda table: [nearest(table, x) for x in choices], [moments], Shift()
        )

    def gaussian(some: Indices) -> np.ndarray:
        shift = np.average(wanted[some], 0, scored.weights[some])
        covariances = (_covariance(side, some) for side in (inputs, targets))
        return np.hstack([shift, _gaussian_map(*covariances).ravel()])

    methods = {
        RIDGE: of_moments(ridge),
        KERNEL_MACHINE: of_moments(lambda table: kernel_ridge(table, scored.given.shape[1])),
        MEAN_SHIFT: nearest_by(np.zeros(dim)),
        "nearest shift": nearest_by(*_metrics(problem)),
    }
    if len(np.unique(scored.given, axis=0)) * dim**2 <= _MOST_ENTRIES:
        methods["Gaussian transport"] = _each_condition(problem, gaussian, [ShiftAndStretch()])
    return methods | {NO_CHANGE: constant(problem, np.zeros_like(wanted), Shift())}


def neighbour_transport(problem: Problem) -> Method:
    """Return the method that moves each atom as optimal transport moved the atoms near it."""
    scored = problem.scored
    sides = list(zip(scored.inputs, scored.y, strict=True))
    size = _affordable_rows(problem, 2 * scored.inputs.dim, _KNOWN_ATOMS)

    def with_metric(metric: np.ndarray) -> Method:
        moves = [_moves(*pair, metric) for pair in sides]

        def known_moves(some: Indices) -> np.ndarray:
            rows = np.vstack([moves[i].points for i in some])
            weights = np.hstack([scored.weights[i] * moves[i].weights for i in some])
            return _evenly_drawn(rows, weights, size).ravel()

        rules = [FollowNeighbours(metric, power) for power in _POWERS]
        return _each_condition(problem, known_moves, rules)

    methods = list(map(with_metric, _metrics(problem)))
    return lambda train: [variant for method in methods for variant in method(train)]


def _moves(before: Atoms, after: Atoms, metric: np.ndarray) -> Atoms:
    """Return some atoms, each as its place followed by its displacement under optimal transport."""

    def drawn(atoms: Atoms) -> Atoms:
        rows, weights = atoms.draw(_COUPLED_ATOMS, np.random.default_rng(0))
        return Atoms(atoms.points[rows], weights)

    (x, a), (y, b) = drawn(before.live()), drawn(after.live())
    plan = np.asarray(optimal_transport(Measure(x * metric, a), Measure(y * metric, b)).plan)
    return Atoms(np.hstack([x, plan @ y / plan.sum(1, keepdims=True).clip(1e-300) - x]), a)


def pooled_targets(problem: Problem) -> dict[str, Method]:
    """Return the methods that ignore the input, and predict a sample of the training targets."""
    scored, targets = problem.scored, problem.scored.y.ragged()
    size = _affordable_rows(problem, targets.dim, _POOLED_ATOMS)
    axis = np.random.default_rng(0).normal(size=targets.dim) ** 2  # no two points of a grid tie

    def sample(some: Indices) -> np.ndarray:
        rows = targets.rows(some)
        rows = rows[np.argsort(targets.points[rows] @ axis)]
        weights = targets.shares[rows] * scored.weights[targets.owners[rows]]
        return _evenly_drawn(targets.points[rows], weights, size).ravel()

    methods = {}
    if scored.schema.given:
        methods[CONDITION_MEAN] = _each_condition(problem, sample, [Resample(axis)])
    ignored = [np.zeros(scored.given.shape[1])]
    return methods | {MEAN_TARGET: _each_condition(problem, sample, [Resample(axis)], ignored)}


def within_range(problem: Problem, method: Method) -> Method:
    """Keep a method's atoms in the range of those that it is fitted on."""

    def bounded(train: Indices) -> list[InContextMap]:
        ranges = problem.ranges(problem.scored_indices[train])
        return [WithinRange([gamma], ranges, problem.plan.space) for gamma in method(train)]

    return bounded


def _each_condition(
    problem: Problem,
    estimate: Callable[[Indices], np.ndarray],
    rules: Sequence[Rule],
    choices: Sequence[np.ndarray] = (),
) -> Method:
    """Return the method that makes one estimate from all the examples of each condition."""

    def fitted(train: Indices, factors: np.ndarray) -> list[Regression]:
        keys, members = distinct_rows(problem.scored.given[train] * factors)
        values = np.array([estimate(train[some]) for some in members])
        return [Regression(None, Nearest(factors, keys, values), rule) for rule in rules]

    choices = choices or condition_factors(problem)
    return lambda train: [one for factors in choices for one in fitted(train, factors)]


def _metrics(problem: Problem) -> list[np.ndarray]:
    """Return the factors that measure distance in the user's units, and in each column's own."""
    scale = problem.scored.inputs.scale
    assert scale is not None
    spreads = np.array(scale.spread)
    return [spreads / spreads.max(), np.ones(len(spreads))]


def _affordable_rows(problem: Problem, width: int, wanted: int) -> int:
    """Return how many rows of this width each condition may keep."""
    conditions = len(np.unique(problem.scored.given, axis=0))
    return int(np.clip(_MOST_ENTRIES // (conditions * width), 16, wanted))


def _evenly_drawn(rows: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    return rows[Atoms(rows, weights).evenly(count)]


def _covariance(measures: Ragged, some: Indices) -> Matrix:
    """Return the mean of these measures' own covariances."""
    spans = map(measures.span, some)
    own = (np.cov(measures.points[s].T, aweights=measures.shares[s], ddof=0) for s in spans)
    return np.atleast_2d(sum(own)) / len(some)


def _gaussian_map(before: Matrix, after: Matrix) -> Matrix:
    """A = Σ₀^(−½) (Σ₀^½ Σ₁ Σ₀^½)^½ Σ₀^(−½), which carries N(0, Σ₀) to N(0, Σ₁) optimally."""
    identity = np.eye(len(before))
    unit = before.trace() / len(before)
    if not unit:
        return identity
    before, after = (matrix / unit + _RIDGE * identity for matrix in (before, after))
    root = _root(before)
    inverse = np.linalg.inv(root)
    return inverse @ _root(root @ after @ root) @ inverse


def _root(matrix: Matrix) -> Matrix:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(values.clip(0)) @ vectors.T
