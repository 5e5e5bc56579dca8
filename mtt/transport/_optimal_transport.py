"""`optimal_transport`: checks its arguments, and chooses a solver."""

from collections.abc import Sequence
from typing import Literal, overload

import jax.numpy as jnp
from jaxtyping import ArrayLike

from mtt._util import check_counts, check_positive, describe, is_traced
from mtt.measure import Geometry, Measure, Period, check_measure
from mtt.transport._convergence import warn_if_pairs_are_slow
from mtt.transport._costs import CostFunction, Flag
from mtt.transport._coupling import Coupling
from mtt.transport._exact import check_pot, is_affordable, is_plain_call
from mtt.transport._exact._coupling import exact_coupling
from mtt.transport._geodesic import CouplingOfPlaces, GeodesicCost
from mtt.transport._pair import check_pair
from mtt.transport._sinkhorn._coupling import entropic_coupling
from mtt.transport._unbalanced import penalties_of, unbalanced_coupling

Unbalanced = float | Sequence[float] | None
Masses = ArrayLike | Sequence[ArrayLike] | None


@overload
def optimal_transport(
    mu: Measure,
    nu: Measure,
    *,
    cost: CostFunction | None = ...,
    exact: bool | None = ...,
    epsilon: float | None = ...,
    space: int | None = ...,
    period: Period = ...,
    sphere: bool = ...,
    unbalanced: Unbalanced = ...,
    masses: Masses = ...,
    max_iterations: int = ...,
    return_converged: Literal[False] = ...,
) -> Coupling: ...
@overload
def optimal_transport(
    mu: Measure,
    nu: Measure,
    *,
    cost: CostFunction | None = ...,
    exact: bool | None = ...,
    epsilon: float | None = ...,
    space: int | None = ...,
    period: Period = ...,
    sphere: bool = ...,
    unbalanced: Unbalanced = ...,
    masses: Masses = ...,
    max_iterations: int = ...,
    return_converged: Literal[True],
) -> tuple[Coupling, Flag]: ...
def optimal_transport(
    mu: Measure,
    nu: Measure,
    *,
    cost: CostFunction | None = None,
    exact: bool | None = None,
    epsilon: float | None = None,
    space: int | None = None,
    period: Period = None,
    sphere: bool = False,
    unbalanced: Unbalanced = None,
    masses: Masses = None,
    max_iterations: int = 30_000,
    return_converged: bool = False,
) -> Coupling | tuple[Coupling, Flag]:
    """Solve the optimal transport problem from μ to ν, for its plan, potentials and map.

    Among the plans P with the marginals μ and ν, the solution minimises

        ⟨P, C⟩ + ε KL(P | μ ⊗ ν),        where Cᵢⱼ = c(xᵢ, yⱼ)

    Use it to match two point clouds or to move one onto the other. For the distance alone, use
    `wasserstein`. See Peyré and Cuturi, "Computational Optimal Transport" (2019).

    A plain call with no `epsilon` is exact: POT solves the linear program at ε = 0, on the host, in
    float64. Any other call is entropic, and runs ott-jax's Sinkhorn. That works under `jit` and
    `vmap`, and can be differentiated in the points and the weights. If it does not converge, or
    misplaces more than 0.1% of the mass, it gives a `ConvergenceWarning`, or NaN under your own
    `jit`.

    With `unbalanced=ρ`, the marginals are free, and each adds the penalty ρ KL(P1 | μ) or
    ρ KL(Pᵀ1 | ν). Mass is then destroyed and created rather than moved at a cost far above ρ, and
    the plan's row sums show by how much each atom grows. See Chizat, Peyré, Schmitzer and Vialard,
    "Scaling Algorithms for Unbalanced Transport Problems" (2018).

    Args:
        mu: The source measure.
        nu: The target measure.
        cost: The ground cost c, by default the squared length of the shortest path. It can be any
            of `ott.geometry.costs`, or a JAX function of two points. With a function, the measures
            may differ in dimension.
        exact: `True` always solves exactly, and `False` never does. By default a call is exact
            unless it has an `epsilon`, is under a JAX transformation, or has more than 32,768
            atoms in all.
        epsilon: The regularisation ε, in the units of the cost. By default, an entropic solve
            lowers it until the plan's cost is within 2% of the least.
        space: How many leading coordinates are a point's place. Any others are features,
            which cost nothing, and which the map carries along.
        period: The period of the places, if they lie on a torus. See `mtt.Geometry`.
        sphere: Whether the places are directions, on the unit sphere.
        unbalanced: ρ, in the units of the cost, or a pair for μ and ν, in which `math.inf` keeps
            that marginal exact. The solve is entropic, and its default ε is at most 2% of ρ and of
            the median cost. Under a JAX transformation, it needs `epsilon` as a Python number.
        masses: The total masses of μ and ν, for an unbalanced problem. By default both are 1.
        max_iterations: The largest number of Sinkhorn iterations.
        return_converged: Whether to return a flag of convergence, in place of a warning or NaN.

    Returns:
        A `Coupling`, or `(coupling, converged)` with `return_converged=True`.

    >>> import mtt
    >>> mu, nu = mtt.Measure([[0], [1]]), mtt.Measure([[7], [5]])
    >>> coupling = mtt.optimal_transport(mu, nu)
    >>> print(coupling.plan)
    [[0.  0.5]
     [0.5 0. ]]
    >>> print(mu.push(coupling.map))
    Measure(2 atoms in ℝ¹, mean [6.])
    """
    check_measure(mu)
    check_measure(nu, "nu")
    check_counts(max_iterations=max_iterations)
    if exact and epsilon is not None:
        raise ValueError(f"exact=True solves at ε = 0, but epsilon is {epsilon}. Pass one of them.")
    if epsilon is not None:
        check_positive(epsilon=epsilon)
    if unbalanced is None and masses is not None:
        raise ValueError("masses are for unbalanced transport. Pass its penalty as unbalanced=.")
    if unbalanced is not None and exact:
        raise ValueError("Unbalanced transport is entropic, so leave exact=True out.")
    geometry = Geometry(space, period, sphere)
    if geometry.is_curved and cost is not None:
        raise ValueError("period and sphere choose the cost, so leave them out, or else cost.")
    source, mu, nu = mu, geometry.places_of(mu), geometry.places_of(nu)
    cost = _custom_cost(cost)
    if cost is None:
        check_pair(mu, nu)
    if geometry.is_curved:
        cost = GeodesicCost(geometry)
    warn_if_pairs_are_slow("optimal_transport", mu, nu)

    if exact is None and unbalanced is None:
        exact = epsilon is None and is_plain_call(mu, nu) and is_affordable(mu.size, nu.size)
    if exact:
        _check_solvable_on_host(mu, nu)
        coupling, converged = exact_coupling(mu, nu, cost), jnp.array(True)
    else:
        if unbalanced is None:
            coupling, converged = entropic_coupling(mu, nu, cost, epsilon, max_iterations)
        else:
            coupling, converged = unbalanced_coupling(
                mu, nu, cost, penalties_of(unbalanced), masses, epsilon, max_iterations
            )
        if not return_converged:
            coupling = coupling.warn_or_nan(
                converged,
                f"optimal_transport did not converge in {max_iterations} iterations, or within "
                "the precision of its floats. Raise epsilon or max_iterations, remove any far "
                "atoms, or for a balanced problem pass exact=True.",
            )
    if geometry != Geometry():
        coupling = CouplingOfPlaces(coupling, source, geometry, bool(exact))
    return (coupling, converged) if return_converged else coupling


def _custom_cost(cost: CostFunction | None) -> CostFunction | None:
    """Check a user's cost. Return `None` if it is |x − y|², which mtt computes more accurately."""
    if cost is None:
        return None
    if isinstance(cost, type) or not callable(cost):
        raise ValueError(
            "cost must be a function of two points, or an instance such as "
            f"ott.geometry.costs.Cosine(), got {describe(cost)}."
        )
    from mtt.transport._ott import is_squared_euclidean

    return None if is_squared_euclidean(cost) else cost


def _check_solvable_on_host(mu: Measure, nu: Measure) -> None:
    if is_traced(mu, nu):
        raise ValueError(
            "An exact coupling is solved on the host, so exact=True cannot be used under jit, "
            "vmap or grad. Leave it out there, or call it in a Python loop."
        )
    check_pot()
