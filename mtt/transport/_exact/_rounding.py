"""Finds an optimal plan, and repairs what rounding does to it.

Rounding can spoil a plan in three ways:

- The simplex cannot tell apart costs that are far below the largest.
- Two masses that should be equal differ in their last digits, and that sliver goes to a far atom.
- The simplex rounds very light atoms away.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from mtt.transport._exact._simplex import (
    ALL,
    Indices,
    LazyMatrix,
    Matrix,
    Moves,
    SparsePlan,
    Weights,
    entries,
    simplex,
    transposed,
)

_RESOLVED = 1e-6  # a mean cost of this share of the largest is still right to many digits
_NEGLIGIBLE = 1e-12  # of the cost


class RepairedPlan(NamedTuple):
    """An optimal plan for the costs length^q.

    Attributes:
        length: (Σ Pᵢⱼ lengthᵢⱼ^q)^(1/q).
        g: The columns' potential, for the costs (length / unit)^q.
    """

    length: float
    plan: SparsePlan
    g: Weights
    unit: float


def solve_and_repair(
    lengths: LazyMatrix, longest: float, a: Weights, b: Weights, q: float, rounding: float
) -> RepairedPlan:
    """Find the optimal plan between positive weights, for the costs length^q.

    No length may exceed `longest`. `rounding` is the relative precision of the weights.
    """

    def solve(unit: float) -> RepairedPlan:
        capped = powers(lengths, unit, q, cap=1 / _RESOLVED)
        plan, f, g = simplex(capped, a, b)
        plan = _without_slivers(plan, entries(lengths, plan.i, plan.j), a, b, q, rounding)
        plan = _with_lost_atoms(plan, powers(lengths, unit, q), a, b, f, g)
        return RepairedPlan(
            mean_length(plan.mass, entries(lengths, plan.i, plan.j), q), plan, g, unit
        )

    # If small costs turn out to decide the answer, solve again in units of that answer.
    unit = float(longest) or 1
    best = solve(unit)
    while best.length > 0 and (best.length / unit) ** q <= _RESOLVED:
        unit = best.length
        best = min(solve(unit), best, key=lambda found: found.length)
    return best


def powers(lengths: LazyMatrix, unit: float, q: float, cap: float = 1e150) -> LazyMatrix:
    """Return the lazy matrix min((length / unit)^q, cap)."""
    longest = unit * cap ** (1 / q)

    def costs(rows: Indices | slice, columns: Indices | slice) -> Matrix:
        matrix = np.minimum(lengths(rows, columns), longest)
        matrix /= unit
        matrix **= q
        return matrix

    return costs


def mean_length(mass: Moves, lengths: Moves, q: float) -> float:
    """Return the power mean (Σ mass · length^q)^(1/q)."""
    longest = float(lengths.max())
    if longest == 0:
        return longest
    return longest * float(mass @ (lengths / longest) ** q) ** (1 / q)


def real_moves(mass: Moves, lengths: Moves, noise: Moves) -> Bool[np.ndarray, " moves"]:
    """Mark the moves to keep, given that one of less mass than its `noise` may be rounding.

    Such a move is dropped only if it is longer than all others, as it could then outweigh them.
    """
    return lengths <= lengths[mass > noise].max()


def _without_slivers(
    plan: SparsePlan, lengths: Moves, a: Weights, b: Weights, q: float, rounding: float
) -> SparsePlan:
    """Drop the long moves that only the rounding of the weights explains."""
    costs = plan.mass * (lengths / (lengths.max() or 1)) ** q
    if costs[plan.mass <= rounding].sum() <= _NEGLIGIBLE * costs.sum():
        return plan  # which saves the walk through the plan's trees
    side = _lighter_sides(plan, a, b)
    real = real_moves(plan.mass, lengths, noise=rounding * side * (1 - side))
    return SparsePlan(*(array[real] for array in plan))


def _lighter_sides(plan: SparsePlan, a: Weights, b: Weights) -> Moves:
    """The moves form a forest, and each cuts its tree in two. Return the lighter part's mass."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import breadth_first_order, connected_components

    weights = np.concatenate([a, b]) / 2
    i = plan.i
    j = plan.j + len(a)
    forest = coo_array((np.ones(len(i)), (i, j)), shape=(len(weights),) * 2).tocsr()
    _, trees = connected_components(forest, directed=False)
    below = weights.copy()  # each atom, with all that hang from it
    for root in np.unique(trees, return_index=True)[1]:
        atoms, parents = breadth_first_order(forest, root, directed=False)
        for atom in atoms[:0:-1]:
            below[parents[atom]] += below[atom]
    cut_off = np.minimum(below[i], below[j])
    return np.minimum(cut_off, np.bincount(trees, weights)[trees[i]] - cut_off)


def _with_lost_atoms(
    plan: SparsePlan, costs: LazyMatrix, a: Weights, b: Weights, f: Weights, g: Weights
) -> SparsePlan:
    """Add a move for each atom that the plan lacks, to the partner that the potentials favour."""
    sources, destinations = _lost(plan.i, costs, len(a), g)
    plan = _joined(plan, SparsePlan(sources, destinations, a[sources]))
    destinations, sources = _lost(plan.j, transposed(costs), len(b), f)
    return _joined(plan, SparsePlan(sources, destinations, b[destinations]))


def _lost(moved: Indices, costs: LazyMatrix, n: int, g: Weights) -> tuple[Indices, Indices]:
    """Return the rows that never move, and the best column for each."""
    lost = np.flatnonzero(np.bincount(moved, minlength=n) == 0)
    partners = [(costs(slice(i, i + 1), ALL) - g).argmin() for i in lost]
    return lost, np.array(partners, np.int64)


def _joined(first: SparsePlan, second: SparsePlan) -> SparsePlan:
    return SparsePlan(*map(np.concatenate, zip(first, second, strict=True)))
