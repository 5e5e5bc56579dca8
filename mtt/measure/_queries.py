"""The function f = Γ(μ, ·) that an in-context map returns, as a pytree that checks its queries."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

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


class QueryColumns(NamedTuple):
    """The columns of a query, in a context of dimension `dim` whose places have `space` columns."""

    dim: int
    space: int
    query_features: bool = True

    @property
    def width(self) -> int:
        """The number of columns that a query has."""
        return self.dim if self.query_features else self.space

    def refusal(self, shape: tuple[int, ...]) -> ValueError:
        """Return the error for queries of another shape."""
        needs = f"x must have shape (m, {self.width}) or ({self.width},), got {shape}."
        if self.space == self.dim or len(shape) not in (1, 2):
            return ValueError(
                f"The context has dimension {self.dim}, so {needs} Map over other axes with "
                "jax.vmap."
            )
        if not self.query_features:
            return ValueError(
                "With query_features=False, a query is a place alone and carries no features. "
                f"So {needs}"
            )
        return ValueError(
            f"A query carries features, as an atom does: {self.dim - self.space} after the "
            f"{self.space} coordinates of its place. So {needs} To ask at places alone, build "
            "a GeometricTransformer with query_features=False."
        )


def query_function(rule: Rule, columns: int | QueryColumns, *state: PyTree) -> Function:
    """Return the function x ↦ rule(*state, x, times), for queries with these columns.

    The rule is static and the state holds the arrays, so the function can enter and leave `jit`.
    """
    if not isinstance(columns, QueryColumns):
        columns = QueryColumns(columns, columns)
    return QueryFunction(rule, columns, state)


def columns_of(f: Function) -> QueryColumns:
    """Return the columns of the queries of a function that `query_function` made."""
    assert isinstance(f, QueryFunction)
    return f.columns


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

    def __init__(self, rule: Rule, columns: QueryColumns, state: tuple[PyTree, ...]) -> None:
        self.columns = columns
        self._rule = rule
        self._state = state

    def __repr__(self) -> str:
        return f"<Γ(μ, ·) on points of dimension {self.columns.width}>"

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], tuple[Rule, QueryColumns]]:
        return self._state, (self._rule, self.columns)

    @classmethod
    def tree_unflatten(cls, static: tuple[Rule, QueryColumns], state: tuple[PyTree, ...]) -> Self:
        rule, columns = static
        return cls(rule, columns, tuple(state))

    def __call__(self, x: ArrayLike, times: ArrayLike | None = None) -> Array:
        x = float_array(x, "x")
        if x.ndim not in (1, 2) or x.shape[-1] != self.columns.width:
            raise self.columns.refusal(x.shape)
        times = time_of_each(x, times)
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


def time_of_each(x: Float[Array, "*m d"], times: ArrayLike | None) -> Times:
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
