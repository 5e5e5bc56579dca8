"""Says when a solve has not converged, also from inside `jit` and `vmap`."""

import functools
from typing import Any

import jax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from mtt._util.checks import is_traced
from mtt._util.warn import warn


class ConvergenceWarning(RuntimeWarning):
    """A transport solver ran out of iterations or of precision, so its value may be far off."""


def warn_unless(converged: Bool[Array, ""], message: str) -> None:
    """Warn now if `converged` is known to be false, and otherwise when it is computed."""
    if not is_traced(converged):
        _warn(message, converged)
        return

    @custom_vmap
    def check(converged: Array) -> tuple[()]:
        jax.debug.callback(functools.partial(_warn, message), converged)
        return ()

    @check.def_vmap
    def _(size: int, batched: Any, converged: Array) -> Any:
        return check(converged.all()), ()  # JAX would emit one callback for each example

    check(converged)


def _warn(message: str, converged: Any) -> None:
    if not converged:
        warn(message, ConvergenceWarning)
