"""Says when a solve will take very long, or has not converged.

A warning from within a program would call back to the host, and so stop its export.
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
Unconverged = dict[str, Bool[Array, "..."]]  # for each message, whether it applies

FOR_HIGHER_DERIVATIVES = (
    "For higher ones, use mtt.energy_distance, mtt.sliced_wasserstein, or the cost of "
    "mtt.optimal_transport with an epsilon."
)
_OPERATIONS = 40  # that a pair of atoms is worth in each pass, beside 3 for each coordinate


class ConvergenceWarning(RuntimeWarning):
    """A transport solver ran out of iterations or of precision, so its value may be far off.

    A call gives it outside `jit`, and `fit` and `evaluate` give it for the solves of a task or a
    loss. Under your own `jit` or `scan` nothing can warn, so there the result is NaN instead.

    >>> import warnings
    >>> import mtt
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", mtt.ConvergenceWarning)  # raise, rather than go on
    ...     print(f"{mtt.wasserstein(mtt.Measure([[0]]), mtt.Measure([[2]])):.1f}")
    2.0
    """


def warn_if_pairs_are_slow(name: str, mu: Measure, nu: Measure, passes: int) -> None:
    """For a call that goes so often over all pairs of atoms."""
    warn_if_slow(
        f"{name} on {mu.size:,} × {nu.size:,} atoms",
        passes * mu.size * nu.size * (_OPERATIONS + 3 * mu.dim),
        "For nearly linear time, use mtt.sliced_wasserstein, or mtt.compress the measures first.",
    )


class _Watch(NamedTuple):
    program: object
    unconverged: Unconverged


_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)


def trusted(result: Array, converged: Bool[Array, ""], message: str) -> Array:
    """The result. If it has not converged, this warns, or makes it NaN where nothing can warn.

    The warning comes now if that is known, or else from the function that is `watched`.
    """
    failed = anywhere(~converged)
    watch = _watch.get()
    if not is_traced(failed):
        report({message: failed})
    elif watch is not None and watch.program is current_program():  # or it could not be returned
        watch.unconverged[message] = failed | watch.unconverged.get(message, False)
    else:
        return result * jnp.where(converged, 1, jnp.nan)  # a product spoils the gradient too
    return result


def watched(f: Callable[Arguments, T]) -> Callable[Arguments, tuple[T, Unconverged]]:
    """For a compiled program: f's result, and what its solves have to `report`."""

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
    """On the host, give each warning that applies anywhere."""
    for message, failed in unconverged.items():
        if np.any(failed):
            warn(where + message, ConvergenceWarning)
