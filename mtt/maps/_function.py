"""f = Γ(μ, ·), as a pytree that checks its queries."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree, Real

from mtt._util import float_array, is_eager, placed_like, real_array, warn
from mtt.measure import time_array

Points = Float[Array, "m d"]
Times = Real[Array, " m"] | None
Function = Callable[..., Array]  # f(x, times=None)
Rule = Callable[..., Points]  # rule(*state, x, times), on checked rows


def query_function(rule: Rule, dim: int, *state: PyTree) -> Function:
    """The function x ↦ rule(*state, x, times), for queries of dimension `dim`."""
    return QueryFunction(rule, dim, state)


@jax.tree_util.register_pytree_node_class
class QueryFunction:
    """Γ(μ, ·): call it as f(x, times=None), with x of shape (m, d) or (d,)."""

    def __init__(self, rule: Rule, dim: int, state: tuple[PyTree, ...]) -> None:
        self._rule = rule
        self._dim = dim
        self._state = state

    def __repr__(self) -> str:
        return f"<Γ(μ, ·) on points of dimension {self._dim}>"

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], tuple[Rule, int]]:
        return self._state, (self._rule, self._dim)

    @classmethod
    def tree_unflatten(cls, static: tuple[Rule, int], state: tuple[PyTree, ...]) -> Self:
        rule, dim = static
        return cls(rule, dim, tuple(state))

    def __call__(self, x: ArrayLike, times: ArrayLike | None = None) -> Array:
        x = float_array(x, "x")
        if x.ndim not in (1, 2) or x.shape[-1] != self._dim:
            raise ValueError(
                f"The context has dimension {self._dim}, so x must have shape (m, {self._dim}) "
                f"or ({self._dim},), got {x.shape}. Map over other axes with jax.vmap."
            )
        times = _time_of_each(x, times)
        if x.ndim == 1:
            return self._rule(*self._state, x[None], times)[0]
        return self._rule(*self._state, x, times)


def _time_of_each(x: Float[Array, "*m d"], times: ArrayLike | None) -> Times:
    if times is None:
        return None
    # A measure's own times are on the device, and may be NaN where it is dead.
    given = real_array(times, "times")
    if isinstance(given, np.ndarray) and np.isnan(given).any():
        warn("times holds NaN. A query at that time sees no atom.", RuntimeWarning)
    times = time_array(given, "times")
    if times.shape not in ((), x.shape[:-1]):
        raise ValueError(
            f"x of shape {x.shape} needs one time, or times of shape {x.shape[:-1]}, "
            f"got {times.shape}."
        )
    shape = x.shape[:-1] or (1,)
    if times.shape != shape and is_eager(times):
        return placed_like(times, np.full(shape, np.asarray(times)))
    return jnp.broadcast_to(times, shape)
