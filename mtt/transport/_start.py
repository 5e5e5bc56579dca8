"""The potentials and the ε from which annealing begins."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._util import ceil_div
from mtt.measure import Measure, positive, unchecked
from mtt.transport._compress import Compression, quantise
from mtt.transport._costs import power
from mtt.transport._matrix import (
    Columns,
    Matrix,
    Rows,
    Scalar,
    Stored,
    Streamed,
    cost_matrix,
    largest_cost,
    softmin,
)
from mtt.transport._plan import Solution, unsolved

# It takes the costs, the two weights, and the least ε to solve at.
Solver = Callable[[Matrix, Rows, Columns, Scalar], Solution]

FIRST_EPSILON = 0.01  # as a share of the largest cost
_MOST_COARSE = 512  # atoms
_COARSE_STEPS = 3
_GRAIN = 0.2  # below this share of what compression costs, ε would resolve the cells


def initial_solution(costs: Matrix, a: Rows, b: Columns, solve: Solver) -> Solution:
    """Where annealing begins. For streamed costs, that is where it ends on compressed measures."""
    if isinstance(costs, Stored):
        # Start from the largest cost, so that outliers find their partners while moves are cheap.
        epsilon = FIRST_EPSILON * positive(largest_cost(costs, a, b))
        return unsolved(costs, a, b, epsilon)
    return _coarse_to_fine(costs, a, b, solve)


def _coarse_to_fine(costs: Streamed, a: Rows, b: Columns, solve: Solver) -> Solution:
    """Solve between compressed measures, and extend the potentials to all atoms by a softmin."""
    mu, mu_cost = _compressed(costs.x, a)
    nu, nu_cost = _compressed(costs.y, b)
    lost = jnp.minimum((mu_cost**2 + nu_cost**2) / costs.scale, costs.cap)
    grain = power(lost, costs.exponent or 1)
    form = costs.scale, costs.exponent, costs.cap
    coarse_costs = cost_matrix(mu.points, nu.points, None, *form)
    coarse = solve(coarse_costs, mu.weights, nu.weights, _GRAIN * grain)

    def extended(x: Float[Array, "n d"], other: Measure, potential: Columns) -> Rows:
        to_other = cost_matrix(x, other.points, costs.block, *form)
        to_other = to_other.absorb(jnp.zeros_like(x[:, 0]), potential)
        return softmin(to_other, other.weights, coarse.epsilon)

    f = extended(costs.x, nu, coarse.g)
    g = extended(costs.y, mu, coarse.f)
    return unsolved(costs, a, b, coarse.epsilon).absorb(f, g)


def _compressed(x: Float[Array, "n d"], a: Rows) -> Compression:
    size = min(_MOST_COARSE, ceil_div(len(x), 4))
    return quantise(unchecked(x, a, None), jax.random.key(0), size, _COARSE_STEPS)
