"""The one method of an in-context map, and all that derives from it."""

import abc
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Real

from mtt._util.checks import describe, float_array, is_traced, real_array
from mtt._util.warn import warn
from mtt.kernels._kernel import Kernel, check_kernel
from mtt.maps import _display
from mtt.measure import Measure
from mtt.measure._measure import check_measure, sanitised
from mtt.measure._times import time_array

Points = Float[Array, "m d"]
Times = Real[Array, " m"] | None
Function = Callable[..., Array]  # f(x, times=None)
Conditioned = tuple[Function, Measure]


class Model(nnx.Module):
    """Anything that mtt trains, evaluates and saves: an in-context map, or a head on one."""

    def with_kernel(self, kernel: Kernel | None) -> Self:
        """A copy in which every attention layer runs on `kernel`."""
        check_kernel(kernel)
        copy = nnx.clone(self)
        for _, module in nnx.iter_modules(copy):
            if isinstance(module, Model) and isinstance(
                vars(module).get("kernel", 0), Kernel | None
            ):
                module.kernel = kernel  # pyright: ignore[reportAttributeAccessIssue]
        return copy

    def __repr__(self) -> str:
        return f"{_display.call_of(self)}  # {_display.count(self):,} parameters"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return _display.html(self)


class InContextMap(Model):
    """A map Γ(μ, x) of a measure and a query point. A subclass implements `condition` alone.

    >>> class Centre(mtt.InContextMap):
    ...     def condition(self, mu, key=None):
    ...         mean = mu.mean()
    ...         f = lambda x, times=None: x - mean
    ...         return f, mu.with_points(f(mu.points, mu.times))
    >>> (mtt.Pointwise(jnp.abs) @ Centre())(mtt.Measure([[1], [3]]), [-1]).tolist()
    [3.0]
    """

    @abc.abstractmethod
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return f = Γ(μ, ·) and ν = f♯μ.

        `f(x, times=None)` answers the queries in the rows of x, (m, d), each on its own and
        without reading μ again.
        """
        raise NotImplementedError(f"{type(self).__name__} must define condition(mu, key=None).")

    def __call__(
        self,
        mu: Measure,
        x: ArrayLike,
        *,
        times: ArrayLike | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "*m d_out"]:
        """Γ(μ, x) for queries x of shape (m, d) or (d,). A causal map needs their times."""
        return condition(self, mu, key)[0](x, times)

    def push(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> Measure:
        """𝒯(μ) = Γ(μ, ·)♯μ."""
        return condition(self, mu, key)[1]

    def __matmul__(self, first: "InContextMap") -> "Chain":
        """Γ₂ ⋄ Γ₁, in which the right side acts first."""
        return Chain(first, self)

    def __rmatmul__(self, last: "InContextMap") -> "Chain":
        return Chain(self, last)


class Chain(InContextMap):
    """Maps in the order in which they act: `Chain(a, b, c)` is `c @ b @ a`.

    A map that appears several times is stored once, so that its uses stay tied in training.
    """

    def __init__(self, *layers: InContextMap) -> None:
        flat: list[InContextMap] = []
        for layer in layers:
            check_map(layer, "Each side of a composition")
            flat += layer.layers if isinstance(layer, Chain) else [layer]
        distinct = {id(layer): layer for layer in flat}
        self.maps = nnx.List(distinct.values())
        self.order = tuple(list(distinct).index(id(layer)) for layer in flat)

    @property
    def layers(self) -> tuple[InContextMap, ...]:
        """The maps, in the order in which they act."""
        return tuple(self.maps[i] for i in self.order)

    _links = layers  # what is displayed in place of its attributes

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Pass the context through each map once."""
        nu, fs = as_context(mu), []
        for i, layer in enumerate(self.layers):
            f, nu = condition(layer, nu, fold(key, i))
            fs.append(f)
        return query_function(_in_turn, mu.dim, fs), nu


def _in_turn(fs: list[Function], x: Points, times: Times) -> Points:
    for f in fs:
        x = f(x, times)
    return x


def fold(key: PRNGKeyArray | None, index: int) -> PRNGKeyArray | None:
    """One of many independent keys, or none."""
    return None if key is None else jax.random.fold_in(key, index)


def as_pytree(model: Any) -> Any:
    """A model or a plain function, in a form that `jit` takes as an argument."""
    return model if isinstance(model, nnx.Module) else Partial(model)


def check_map(gamma: Any, name: str) -> None:
    """Refuse anything but an in-context map."""
    if not isinstance(gamma, InContextMap):
        raise ValueError(
            f"{name} must be an in-context map, got {describe(gamma)}. "
            "Wrap a function of one point in mtt.Pointwise."
        )


def as_context(mu: Measure, owner: object = None, dim: int | None = None) -> Measure:
    """Check a context, of dimension `dim` if that is given, and make its dead atoms harmless."""
    check_measure(mu)
    if dim not in (None, mu.dim):
        raise ValueError(
            f"This {type(owner).__name__} takes points of dimension {dim}, got {mu}. "
            f"Build it for dimension {mu.dim}, or map the points first."
        )
    return sanitised(mu)


def condition(gamma: InContextMap, mu: Measure, key: PRNGKeyArray | None) -> Conditioned:
    """`gamma.condition`, with the checks on both sides that a user's own map may leave out."""
    result = gamma.condition(as_context(mu), key=key)
    pair = isinstance(result, tuple) and len(result) == 2
    if not (pair and callable(result[0]) and isinstance(result[1], Measure)):
        raise ValueError(
            f"{type(gamma).__name__}.condition must return a function and a measure, "
            f"as in `return f, mu.with_points(f(mu.points, mu.times))`, got {describe(result)}."
        )
    f, nu = result
    if _drops_weights(mu, nu):
        warn(
            f"{type(gamma).__name__}.condition returns a measure with weights of its own, and a "
            "pushforward keeps those of μ. Make it with mu.with_points(...)."
        )
    if not isinstance(f, _Function):
        f = query_function(_call, mu.dim, Partial(f) if jax.tree_util.all_leaves([f]) else f)
    return f, nu


def _drops_weights(mu: Measure, nu: Measure) -> bool:
    """As far as can be told. Traced weights cannot have given constant ones."""
    if nu.weights is mu.weights or nu.weights.shape != mu.weights.shape or is_traced(nu.weights):
        return False
    if is_traced(mu.weights):
        return True
    before, after = (np.asarray(rho.weights, float) for rho in (mu, nu))
    return not np.allclose(before / before.sum(), after / after.sum(), rtol=1e-4, atol=1e-30)


def _call(f: Function, x: Points, times: Times) -> Points:
    return f(x) if times is None else f(x, times)


def query_function(rule: Callable[..., Points], dim: int, *state: Any) -> Function:
    """The callable pytree x ↦ rule(*state, x, times), where the rule sees checked rows."""
    return _Function(rule, dim, state)


@jax.tree_util.register_pytree_node_class
class _Function:
    """Γ(μ, ·): call it as f(x, times=None), with x of shape (m, d) or (d,)."""

    def __init__(self, rule: Callable[..., Points], dim: int, state: tuple[Any, ...]) -> None:
        self._rule, self._dim, self._state = rule, dim, state

    def __repr__(self) -> str:
        return f"<Γ(μ, ·) on points of dimension {self._dim}>"

    def tree_flatten(self) -> tuple[Any, Any]:
        return self._state, (self._rule, self._dim)

    @classmethod
    def tree_unflatten(cls, static: Any, state: Any) -> Self:
        return cls(static[0], static[1], tuple(state))

    def __call__(self, x: ArrayLike, times: ArrayLike | None = None) -> Array:
        x = float_array(x, "x")
        if x.ndim not in (1, 2) or x.shape[-1] != self._dim:
            raise ValueError(
                f"The context has dimension {self._dim}, so x must have shape (m, {self._dim}) "
                f"or ({self._dim},), got {x.shape}. Map over other axes with jax.vmap."
            )
        rows = jnp.atleast_2d(x)
        if times is not None:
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
            times = jnp.broadcast_to(times, rows.shape[:1])
        y = self._rule(*self._state, rows, times)
        return y[0] if x.ndim == 1 else y
