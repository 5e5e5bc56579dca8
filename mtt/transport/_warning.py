"""Says when a solve will take very long, or has not converged, also from inside `jit`."""

import functools

import jax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool

from mtt._util.checks import is_traced
from mtt._util.duration import warn_if_slow
from mtt._util.warn import warn
from mtt.measure import Measure

_OPERATIONS = 40  # that a pair of atoms is worth in each pass, beside 3 for each coordinate


class ConvergenceWarning(RuntimeWarning):
    """A transport solver ran out of iterations or of precision, so its value may be far off.

    To act on it without a warning, under `jit` too, pass `return_converged=True`.

    >>> import warnings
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


def warn_unless(converged: Bool[Array, ""], message: str) -> None:
    """Warn now if `converged` is known to be false, and otherwise when it is computed."""
    if not is_traced(converged):
        _warn(message, converged)
        return

    @custom_vmap
    def check(converged: Bool[Array, ""]) -> tuple[()]:
        jax.debug.callback(functools.partial(_warn, message), converged)
        return ()

    @check.def_vmap
    def check_batch(
        size: int, batched: list[bool], converged: Bool[Array, " batch"]
    ) -> tuple[tuple[()], tuple[()]]:
        return check(converged.all()), ()  # JAX would emit one callback for each example

    check(converged)


def _warn(message: str, converged: Bool[Array, ""]) -> None:
    if not converged:
        warn(message, ConvergenceWarning)
