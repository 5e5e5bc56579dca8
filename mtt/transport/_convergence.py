"""Tells the user when a solver has not converged, or will take very long.

A compiled program could only warn through a host callback, which prevents `jax.export` and the
compilation cache. So a solver calls `warn_or_nan`. Code that compiles solvers, such as `fit`, wraps
its program in `watched`, which returns the failures as arrays, and then passes those to `report`.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from mtt._jax import anywhere, current_program
from mtt._util import is_traced, warn, warn_if_slow
from mtt.measure import Measure

Arguments = ParamSpec("Arguments")
T = TypeVar("T")
Unconverged = dict[str, Bool[Array, "..."]]  # each warning's message, and whether it applies

FOR_HIGHER_DERIVATIVES = (
    "For higher ones, use mtt.energy_distance, mtt.sliced_wasserstein, or the cost of "
    "mtt.optimal_transport with an epsilon."
)
_OPERATIONS_PER_PAIR = 40  # in each pass over the costs, besides 3 for each coordinate


class ConvergenceWarning(RuntimeWarning):
    """A transport solver ran out of iterations or of precision, so its result may be far off.

    A call outside `jit` warns at once. `fit` and `evaluate` warn for the solvers in a task or a
    loss. Under your own `jit` or `scan` nothing can warn, so there the result is NaN instead.

    >>> import warnings
    >>> import mtt
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", mtt.ConvergenceWarning)  # raise, rather than go on
    ...     print(f"{mtt.wasserstein(mtt.Measure([[0]]), mtt.Measure([[2]])):.1f}")
    2.0
    """


class _Watch(NamedTuple):
    """The program that `watched` is tracing, and the failures of its solvers so far."""

    program: object
    unconverged: Unconverged


_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)


def warn_or_nan(result: Array, converged: Bool[Array, ""], message: str) -> Array:
    """Return a solver's result, and make sure that the user learns if it did not converge.

    Outside `jit`, it warns. Directly inside a function that is `watched`, it records the failure.
    Anywhere else, it turns the result and its gradient into NaN.
    """
    failed = anywhere(~converged)
    watch = _watch.get()
    if not is_traced(failed):
        report({message: failed})
    elif watch is not None and watch.program is current_program():  # no tracer may leave a loop
        watch.unconverged[message] = failed | watch.unconverged.get(message, False)
    else:
        return result * jnp.where(converged, 1, jnp.nan)  # a product spoils the gradient too
    return result


def watched(f: Callable[Arguments, T]) -> Callable[Arguments, tuple[T, Unconverged]]:
    """Wrap f so that it also returns which of its solvers failed, in place of giving NaN.

    Compile the wrapped function, and pass its second result to `report`.
    """

    @functools.wraps(f)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> tuple[T, Unconverged]:
        watch = _Watch(current_program(), {})
        token = _watch.set(watch)
        try:
            return f(*arguments, **keywords), watch.unconverged
        finally:
            _watch.reset(token)

    return call


def report(unconverged: Unconverged, where: str = "") -> None:
    """Give a `ConvergenceWarning`, prefixed by `where`, for each failure that `watched` found."""
    for message, failed in unconverged.items():
        if np.any(failed):
            warn(where + message, ConvergenceWarning)


def warn_if_pairs_are_slow(name: str, mu: Measure, nu: Measure, passes: int = 30) -> None:
    """Warn if so many passes over all pairs of atoms will take very long. Sinkhorn needs 30."""
    warn_if_slow(
        f"{name} on {mu.size:,} × {nu.size:,} atoms",
        passes * mu.size * nu.size * (_OPERATIONS_PER_PAIR + 3 * mu.dim),
        "For nearly linear time, use mtt.sliced_wasserstein, or mtt.compress the measures first.",
    )
