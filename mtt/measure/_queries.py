"""The function f = Γ(μ, ·) that an in-context map returns, as a pytree that checks its queries."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree, Real

from mtt._util import float_array, is_eager, placed_like, real_array, warn
from mtt.measure._times import time_array

Queries = Float[Array, "m d"]
Times = Real[Array, " m"] | None
Function = Callable[..., Array]  # f(x, times=None)
Rule = Callable[..., Queries]  # rule(*state, x, times), on checked rows


def query_function(rule: Rule, dim: int, *state: PyTree) -> Function:
    """Return the function x ↦ rule(*state, x, times), for queries of dimension `dim`.

    The rule is static and the state holds the arrays, so the function can enter and leave `jit`.
    """
    return QueryFunction(rule, dim, state)


def as_query_function(f: Function, dim: int) -> Function:
    """Give any f(x, times=None) the checks of a `QueryFunction`, unless it has them."""
    if isinstance(f, QueryFunction):
        return f
    is_pytree = not jax.tree_util.all_leaves([f])
    return query_function(_call, dim, f if is_pytree else _Closure(f))


def holds_closure(f: Function) -> bool:
    """Tell whether f contains a plain Python function, whose arrays JAX cannot see."""
    parts = jax.tree.leaves(f, is_leaf=lambda part: isinstance(part, _Closure))
    return any(isinstance(part, _Closure) for part in parts)


@jax.tree_util.register_pytree_node_class
class QueryFunction:
    """The function Γ(μ, ·). Call it as f(x, times=None), with x of shape (m, d) or (d,)."""

    def __init__(self, rule: Rule, dim: int, state: tuple[PyTree, ...]) -> None:
        self.dim = dim
        self._rule = rule
        self._state = state

    def __repr__(self) -> str:
        return f"<Γ(μ, ·) on points of dimension {self.dim}>"

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], tuple[Rule, int]]:
        return self._state, (self._rule, self.dim)

    @classmethod
    def tree_unflatten(cls, static: tuple[Rule, int], state: tuple[PyTree, ...]) -> Self:
        rule, dim = static
        return cls(rule, dim, tuple(state))

    def __call__(self, x: ArrayLike, times: ArrayLike | None = None) -> Array:
        x = float_array(x, "x")
        if x.ndim not in (1, 2) or x.shape[-1] != self.dim:
            raise ValueError(
                f"The context has dimension {self.dim}, so x must have shape (m, {self.dim}) "
                f"or ({self.dim},), got {x.shape}. Map over other axes with jax.vmap."
            )
        times = _time_of_each(x, times)
        if x.ndim == 1:
            return self._rule(*self._state, x[None], times)[0]
        return self._rule(*self._state, x, times)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Closure:
    """A plain function, as a pytree with no leaves."""

    f: Function

    def __call__(self, *arguments: Array) -> Array:
        return self.f(*arguments)


def _call(f: Function, x: Queries, times: Times) -> Queries:
    """Call a user's f, which need not take times if there are none."""
    return f(x) if times is None else f(x, times)


def _time_of_each(x: Float[Array, "*m d"], times: ArrayLike | None) -> Times:
    """Check the times of the queries, and repeat a single time for all of them."""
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
