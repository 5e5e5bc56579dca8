"""`Causal`: makes any target depend only on the atoms up to the query's time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, final

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree, Real

from mtt._util import BLOCK, float_array, in_blocks
from mtt.maps import Points, Times, as_context, query_function
from mtt.measure import Measure, comparable, unchecked
from mtt.tasks._functions import check_function, takes_condition, takes_queries, under_condition

_MOST_AT_ONCE = 32  # queries; each takes as much memory as one whole call of the target


@final
@dataclass(frozen=True)
class Causal:
    """The causal version of a target, which sees only the past of each query.

        Λ*(μ, x, t) = target(μₜ, x)

    where μₜ is μ restricted to the atoms with time ≤ t, and normalised again. Use it to train or
    test a causal model. It is called like one, as `causal(mu, x, times=t)`. A query that sees no
    mass gets zero. Each query costs one call of the target.

    Args:
        target: Any function of (mu, x), such as `mtt.tasks.MeanShift()`.

    >>> import mtt
    >>> mean_so_far = mtt.tasks.Causal(mtt.tasks.KernelIntegral(lambda x, y: y))
    >>> mean_so_far(mtt.Measure([[2], [6]], times=[0, 1]), [[0], [0]], times=[0.5, 1]).tolist()
    [[2.0], [4.0]]
    """

    target: Callable[..., ArrayLike]

    causal: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_function(self.target, "target", "(mu, x)", "Whiten")
        if not takes_queries(self.target):
            raise ValueError("A causal target has a value at each query. Write it as f(mu, x).")

    def __call__(
        self, mu: Measure, x: ArrayLike, *, times: ArrayLike | None = None, given: PyTree = None
    ) -> Float[Array, "*m d_out"]:
        """Return Λ*(μ, x, t) for queries of shape (m, d) or (d,). The target receives `given`."""
        mu = as_context(mu)
        target = self.target
        if given is not None and takes_condition(target):
            target = under_condition(target, given)
        return query_function(lambda x, times: _on_the_past(target, mu, x, times), mu.dim)(x, times)


def _on_the_past(target: Callable[..., ArrayLike], mu: Measure, x: Points, times: Times) -> Array:
    """Call the target once for each query, on the atoms that this query can see."""
    if mu.times is None or times is None:
        lacking = "the measure has" if mu.times is None else "the queries have"
        raise ValueError(
            f"A causal target needs times, and {lacking} none. Pass mtt.Measure(..., times=...) "
            "and times=. In a task, use a sampler such as mtt.tasks.Moving(sampler)."
        )
    own_times = mu.times
    times, atom_times = comparable(times, mu.times)

    def at(x: Float[Array, " d"], time: Real[Array, ""]) -> Array:
        visible = jnp.where(atom_times <= time, mu.weights, 0)
        is_blind = visible.sum() == 0
        weights = jnp.where(is_blind, mu.weights, visible)
        # Future atoms are overwritten too, in case the target reads the points of dead atoms.
        kept = jnp.where(weights > 0, jnp.arange(mu.size), weights.argmax())
        past = unchecked(mu.points[kept], weights / weights.sum(), own_times[kept])
        y = float_array(target(past, x[None]), "The target's values")
        return jnp.where(is_blind, 0, y.ravel())

    return in_blocks(at, min(BLOCK // mu.points.size, _MOST_AT_ONCE), x, times)
