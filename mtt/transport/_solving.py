"""`optimal_transport`: checks its arguments, and chooses a solver."""

import dataclasses
from typing import Literal, overload

import jax.numpy as jnp

from mtt._util import check_counts, check_positive, is_traced
from mtt.measure import Measure, check_measure
from mtt.transport._coupling import Coupling
from mtt.transport._entropic_coupling import entropic_coupling
from mtt.transport._exact import check_pot, is_affordable, is_plain_call
from mtt.transport._exact_coupling import exact_coupling
from mtt.transport._ground import Cost, own_cost
from mtt.transport._matrix import Flag
from mtt.transport._warning import trusted, warn_if_pairs_are_slow

_MISPLACED = 1e-3  # the share of the mass that rounding may take from the marginal ν


@overload
def optimal_transport(
    mu: Measure,
    nu: Measure,
    *,
    cost: Cost | None = ...,
    exact: bool | None = ...,
    epsilon: float | None = ...,
    max_iterations: int = ...,
    return_converged: Literal[False] = ...,
) -> Coupling: ...
@overload
def optimal_transport(
    mu: Measure,
    nu: Measure,
    *,
    cost: Cost | None = ...,
    exact: bool | None = ...,
    epsilon: float | None = ...,
    max_iterations: int = ...,
    return_converged: Literal[True],
) -> tuple[Coupling, Flag]: ...
def optimal_transport(
    mu: Measure,
    nu: Measure,
    *,
    cost: Cost | None = None,
    exact: bool | None = None,
    epsilon: float | None = None,
    max_iterations: int = 30_000,
    return_converged: bool = False,
) -> Coupling | tuple[Coupling, Flag]:
    """The optimal transport plan from μ to ν, with its cost, its potentials and its map.

    The plan P has the marginals μ and ν, and minimises ⟨P, c⟩ + ε KL(P | μ ⊗ ν). A plain call with
    no `epsilon` is exact: it solves at ε = 0, with POT, on the host, in float64. Any other call is
    entropic, by ott-jax's Sinkhorn. That works under `jit` and `vmap`, and has true derivatives in
    points and weights. If it does not converge, or misplaces more than 0.1% of the mass, it gives
    a `ConvergenceWarning`, or NaN under your own `jit`.

    Args:
        mu: The source.
        nu: The target.
        cost: c, by default |x − y|². Any of `ott.geometry.costs`, or a function of two points that
            is written in JAX. The measures may then differ in dimension.
        exact: `True` always solves exactly, and `False` never does. By default a call is exact
            unless it has an `epsilon`, is under a transformation of JAX, or has more than 32,768
            atoms in all.
        epsilon: ε, in the units of the cost. By default, an entropic solve lowers it until the
            plan's cost is within 2% of the least.
        max_iterations: The most Sinkhorn iterations.
        return_converged: Whether to return (coupling, converged) and never warn.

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

    cost = own_cost(mu, nu, cost)
    warn_if_pairs_are_slow("optimal_transport", mu, nu, passes=30)
    if exact is None:
        exact = epsilon is None and is_plain_call(mu, nu) and is_affordable(mu.size, nu.size)
    if exact:
        _check_solvable(mu, nu)
        coupling = exact_coupling(mu, nu, cost)
        return (coupling, jnp.array(True)) if return_converged else coupling

    coupling, accuracy = entropic_coupling(mu, nu, cost, epsilon, max_iterations)
    converged = accuracy.converged & (accuracy.misplaced <= _MISPLACED)
    if return_converged:
        return coupling, converged
    g = trusted(
        coupling._g,
        converged,
        f"optimal_transport did not converge in {max_iterations} iterations, or within the "
        "precision of its floats. Raise epsilon or max_iterations, remove any far atoms, or pass "
        "exact=True.",
    )
    return dataclasses.replace(coupling, _g=g)


def _check_solvable(mu: Measure, nu: Measure) -> None:
    if is_traced(mu, nu):
        raise ValueError(
            "An exact coupling is solved on the host, so exact=True cannot be used under jit, "
            "vmap or grad. Leave it out there, or call it in a Python loop."
        )
    check_pot()
