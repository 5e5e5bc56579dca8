"""Outside `jit`, a map made of mtt's own parts runs as one program, on a measure of a padded size.

A user's code is never compiled in this way, as it may read values, or change between two calls.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

import jax
import numpy as np
from flax import nnx
from jaxtyping import PRNGKeyArray

from mtt._jax import quick_jit
from mtt._util import first_rows, is_eager, padded_rows, refusing_slow_calls
from mtt.kernels import Kernel, Ring
from mtt.maps._function import Function, Points, Times, query_function
from mtt.measure import Measure, padded

Method = TypeVar("Method", bound=Callable[..., tuple[Function, Measure]])

_MAPS = "mtt.maps.", "mtt.mixers.", "mtt.models."
_LAYERS = nnx.Linear, nnx.LayerNorm, nnx.List
_DATA = bool | int | float | str | np.generic | np.dtype | np.ndarray | jax.Array | None


def compiled_if_eager(condition: Method) -> Method:
    """Decorates a map's `condition`. The f that it returns pads its queries in the same way."""
    compiled = quick_jit(condition)

    @functools.wraps(condition)
    def wrapped(
        self: nnx.Module, mu: Measure, key: PRNGKeyArray | None = None
    ) -> tuple[Function, Measure]:
        with attempt():
            if _may_pad(self, mu, key):
                f, nu = compiled(self, padded(mu), key)
                images = first_rows(nu.points, mu.size)
                return query_function(_answer, mu.dim, f), mu.with_points(images)
        return condition(self, mu, key)

    return cast(Method, wrapped)


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """For a padded call that the plain one follows, if it fails.

    So an error or a warning names the user's own measure, and a model may hold what `jit` cannot
    take, such as an array of names or a reference to itself.
    """
    with contextlib.suppress(ValueError, TypeError, RecursionError), refusing_slow_calls():
        yield


def _may_pad(model: object, mu: object, *others: object) -> bool:
    """Whether this is a call outside `jit`, of a model that is known to ignore dead atoms."""
    is_one = isinstance(mu, Measure) and not mu.batch_shape
    return is_one and is_eager(mu, others) and is_own(model) and is_eager(model)


def _answer(f: Function, x: Points, times: Times) -> Points:
    with attempt():
        if len(x) and is_eager(x, times):
            return first_rows(_call(f, padded_rows(x), padded_rows(times)), len(x))
    return f(x, times)


@quick_jit
def _call(f: Function, x: Points, times: Times) -> Points:
    return f(x, times)


def is_own(value: object) -> bool:
    """Whether it holds only arrays, plain settings, and the code of mtt, flax and JAX."""
    kind = type(value)
    if isinstance(value, nnx.Module):
        is_known = kind in _LAYERS or (kind.__module__.startswith(_MAPS) and _is_library_code(kind))
        if not is_known or getattr(value, "_reads_values", False):
            return False
        return all(is_own(x) for name, x in vars(value).items() if not name.startswith("_pytree"))
    if isinstance(value, tuple):
        return all(map(is_own, value))
    if isinstance(value, functools.partial):
        return is_own((value.func, value.args, *value.keywords.values()))
    if isinstance(value, Kernel):
        return kind.__module__.startswith("mtt.") and kind is not Ring
    return kind is nnx.Param or isinstance(value, _DATA) or _is_library_code(value)


def _is_library_code(value: object) -> bool:
    module = getattr(value, "__module__", None) or ""
    if module.partition(".")[0] not in ("jax", "flax", "mtt"):
        return False
    return getattr(sys.modules.get(module), getattr(value, "__name__", ""), None) is value
