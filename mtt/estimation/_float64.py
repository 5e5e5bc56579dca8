"""Runs the network again in float64, where a cluster is too tight and too far out for float32."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from mtt._util import is_eager, is_traced, to_jax
from mtt.estimation._block import least_variance
from mtt.estimation._mixture import Mixture

T = TypeVar("T")

_BLURRED = 0.3  # the share of a Gaussian's variance that is due to the resolution
_TOLERATED = 0.02  # the mass of such Gaussians


def needs_float64(mixture: Mixture) -> bool:
    """Tell whether the resolution of float32 limits the mixture, and a second run is possible."""
    if is_traced(mixture) or not is_eager(mixture) or jax.default_backend() == "tpu":
        return False
    _, log_weights, means, roots = jax.device_get(mixture)
    if means.dtype == np.float64:
        return False
    floors = least_variance(np.square(means, dtype=float).sum(1), np.float32)
    is_blurred = floors * np.square(roots, dtype=float).sum((1, 2)) > _BLURRED
    return bool(np.exp(log_weights) @ is_blurred > _TOLERATED)


def in_float64(f: Callable[..., T]) -> Callable[..., T]:
    """Wrap a function of float32 arrays, so that it computes in float64 and rounds its result."""

    def wrapped(*arguments: object) -> T:
        with jax.enable_x64(True):
            return _cast(f(*_cast(arguments, np.float64)), np.float32)

    return wrapped


def _cast(tree: PyTree, dtype: type) -> PyTree:
    return jax.tree.map(lambda x: to_jax(np.asarray(x), dtype) if hasattr(x, "dtype") else x, tree)
