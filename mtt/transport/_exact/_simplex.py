"""Solves Kantorovich's linear program with POT's network simplex.

POT needs about 40 bytes for each pair of atoms, so a large problem is solved by column generation,
in linear memory. The simplex sees only a few candidate moves for each atom. Its potentials then
show which other moves would lower the cost, and those join the candidates until none is left.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view

if TYPE_CHECKING:
    from scipy.sparse import coo_array

Indices = Int[np.ndarray, " atoms"]
Weights = Float[np.ndarray, " atoms"]
Moves = Float[np.ndarray, " moves"]
Matrix = Float[np.ndarray, "rows columns"]
# A matrix that need not be stored, as a function from some rows and columns to their submatrix.
LazyMatrix = Callable[[Indices | slice, Indices | slice], Matrix]

ALL = slice(None)

_MOST_STORED = 2**25  # entries, for each of which POT takes about 40 bytes
_BLOCK = 2**18  # entries of the costs to hold at once
_CANDIDATES = 16  # moves that each atom adds in a round
_COARSENING = 3  # the first candidates come from a program with this many times fewer atoms
_ABOVE_ZERO = 1e-300  # so that noise also parts slacks that are exactly 0
_GAP = 1e-12  # times the cost: a plan with a duality gap this small is optimal up to rounding


class SparsePlan(NamedTuple):
    """A transport plan that moves mass[k] from atom i[k] of μ to atom j[k] of ν."""

    i: Int[np.ndarray, " moves"]
    j: Int[np.ndarray, " moves"]
    mass: Moves


class Optimum(NamedTuple):
    """An optimal plan and its dual potentials."""

    plan: SparsePlan
    f: Weights
    g: Weights


def simplex(costs: LazyMatrix, a: Weights, b: Weights) -> Optimum:
    """Minimise ⟨P, C⟩ between positive weights that sum to 1, for nonnegative costs."""
    if len(a) * len(b) <= _MOST_STORED:
        return _network_simplex(costs(ALL, ALL), a, b)
    return _by_column_generation(costs, a, b)


def _network_simplex(costs: "Matrix | coo_array", a: Weights, b: Weights) -> Optimum:
    """Call POT. A sparse matrix of costs allows only the moves that it lists."""
    import ot

    options = {"numItermax": 2**62, "log": True, "check_marginals": False}
    plan, duals = cast("tuple[Matrix | coo_array, dict]", ot.emd(a, b, costs, **options))
    if isinstance(plan, np.ndarray):
        i, j = np.divmod(np.flatnonzero(plan > 0), len(b))
        moves = SparsePlan(i, j, plan[i, j])
    else:
        moves = SparsePlan(plan.row, plan.col, plan.data)
    return Optimum(moves, duals["u"], duals["v"])


def _by_column_generation(costs: LazyMatrix, a: Weights, b: Weights) -> Optimum:
    """Solve on a growing set of candidate moves. The move from i to j has the number i·m + j."""
    from scipy.sparse import coo_array

    n, m = len(a), len(b)
    f, g = _coarse_potentials(costs, a, b)
    promising, _ = _promising_moves(costs, f, g)
    candidates = np.union1d(_feasible_moves(a, b), promising)
    while True:
        i, j = np.divmod(candidates, m)
        solved = _network_simplex(coo_array((entries(costs, i, j), (i, j)), shape=(n, m)), a, b)
        cost = solved.plan.mass @ entries(costs, solved.plan.i, solved.plan.j)
        if cost == 0:
            return Optimum(solved.plan, np.zeros(n), np.zeros(m))
        promising, least_slack = _promising_moves(costs, solved.f, solved.g)
        is_optimal = -(a @ least_slack) <= _GAP * cost
        if is_optimal or np.isin(promising, candidates).all():
            return solved
        candidates = np.union1d(candidates, promising)


def _feasible_moves(a: Weights, b: Weights) -> Int[np.ndarray, " moves"]:
    """Return the moves of one feasible plan, that of the north-west corner rule."""
    import ot

    places = np.arange(len(a), dtype=float), np.arange(len(b), dtype=float)
    plan = cast("coo_array", ot.emd_1d(*places, a, b, dense=False))
    return plan.row.astype(np.int64) * len(b) + plan.col


def _coarse_potentials(costs: LazyMatrix, a: Weights, b: Weights) -> tuple[Weights, Weights]:
    """Solve between subsamples, and extend the potentials to all the atoms."""
    rows, coarse_a = _subsample(a)
    columns, coarse_b = _subsample(b)
    coarse = simplex(restricted(costs, rows, columns), coarse_a, coarse_b)
    f = c_transform(restricted(costs, np.arange(len(a)), columns), coarse.g, len(a))
    g = c_transform(transposed(costs), f, len(b))
    return f, g


def _subsample(weights: Weights) -> tuple[Indices, Weights]:
    """Pick a fixed random subset of the atoms, and normalise its weights."""
    order = np.random.default_rng(0).permutation(len(weights))
    atoms = order[::_COARSENING]
    return atoms, weights[atoms] / weights[atoms].sum()


def _promising_moves(
    costs: LazyMatrix, f: Weights, g: Weights
) -> tuple[Int[np.ndarray, " moves"], Weights]:
    """Return a few moves of low slack for every atom, and the least slack in each row."""
    n, m = len(f), len(g)
    j, least = _tightest(costs, f, g)
    i, _ = _tightest(transposed(costs), g, f)
    from_rows = np.arange(n)[:, None] * m + j
    from_columns = i * m + np.arange(m)[:, None]
    return np.union1d(from_rows, from_columns), least


def _tightest(
    costs: LazyMatrix, f: Weights, g: Weights
) -> tuple[Int[np.ndarray, "n count"], Weights]:
    """Return a few columns of low slack Cᵢⱼ − fᵢ − gⱼ for each row, and the row's least slack.

    A move of negative slack would lower the cost. The slacks are scaled by noise first. Otherwise
    atoms that nearly coincide would all choose the same partners, which would take many rounds.
    """
    n, m = len(f), len(g)
    count = min(_CANDIDATES, m)
    noise = sliding_window_view(np.random.default_rng(0).uniform(1, 2, n + m - 1), m)
    columns, least = np.empty((n, count), np.int64), np.empty(n)
    for rows in row_blocks(n, m):
        slack = costs(rows, ALL) - g
        slack -= f[rows, None]
        least[rows] = slack.min(1)
        slack += _ABOVE_ZERO
        slack *= noise[rows]
        columns[rows] = np.argpartition(slack, count - 1, axis=1)[:, :count]
    return columns, least


def c_transform(costs: LazyMatrix, g: Weights, n: int) -> Weights:
    """Return minⱼ (Cᵢⱼ − gⱼ) for each of n rows, which is the largest f with fᵢ + gⱼ ≤ Cᵢⱼ."""
    return np.concatenate([(costs(rows, ALL) - g).min(1) for rows in row_blocks(n, len(g))])


def row_blocks(n: int, m: int) -> Iterator[slice]:
    """Split the rows of an n × m matrix into blocks that are small enough to store."""
    size = max(_BLOCK // m, 1)
    return (slice(start, start + size) for start in range(0, n, size))


def entries(costs: LazyMatrix, i: Indices, j: Indices) -> Moves:
    """Return the entries (i[k], j[k]), which are read from the diagonals of small submatrices."""
    stretches = (slice(start, start + 32) for start in range(0, len(i), 32))
    return np.concatenate([costs(i[k], j[k]).diagonal() for k in stretches])


def transposed(costs: LazyMatrix) -> LazyMatrix:
    """Return the costs from ν to μ."""
    return lambda rows, columns: costs(columns, rows).T


def restricted(costs: LazyMatrix, rows: Indices, columns: Indices) -> LazyMatrix:
    """Return the costs between some of the atoms."""
    return lambda some_rows, some_columns: costs(rows[some_rows], columns[some_columns])


def stored(matrix: Matrix) -> LazyMatrix:
    """Wrap a stored matrix as a lazy one."""
    all_rows, all_columns = map(np.arange, matrix.shape)
    return lambda rows, columns: matrix[np.ix_(all_rows[rows], all_columns[columns])]


def squared_distances(x: Float[np.ndarray, "n d"], y: Float[np.ndarray, "m d"]) -> LazyMatrix:
    """Return the lazy matrix |xᵢ − yⱼ|²."""
    from scipy.spatial.distance import cdist

    return lambda rows, columns: cdist(x[rows], y[columns], "sqeuclidean")
