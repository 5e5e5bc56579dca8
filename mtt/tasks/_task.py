"""A task with an endless supply of examples."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from mtt._checks import describe, real_array
from mtt.measure import Measure
from mtt.tasks._example import Example, label


@final
@dataclass(frozen=True, eq=False)
class Task:
    """A target to learn, on random measures. Both functions must be written in JAX.

    Args:
        sample: `sample(key)` returns `(mu, x)`, with queries x of shape (m, d). x may be a
            `Measure`, to give the queries weights or times. If `mu` comes alone, the queries are
            its weighted atoms. If `sample` takes a size `n=`, `evaluate` tries other sizes too.
        target: `target(mu, x)` returns Λ*(μ, x), a row for each query. Or `target(mu)` returns a
            `Measure`, numbers, or a class as an integer.
        domain: The corners (low, high) of Ω, where `evaluate` also measures the error. The default
            is the sampler's attribute `domain`, if it has one.

    >>> task = mtt.Task(mtt.tasks.GaussianMixtures(dim=2), lambda mu, x: x - mu.mean())
    >>> mu, x = task.sample(jax.random.key(0))
    >>> task.target(mu, x).shape
    (32, 2)
    """

    sample: Callable[..., Any]
    target: Callable[..., Any]
    domain: tuple[ArrayLike, ArrayLike] | None = None

    def __post_init__(self) -> None:
        for name, f in (("sample", self.sample), ("target", self.target)):
            if not callable(f) or isinstance(f, type):
                raise ValueError(
                    f"{name} must be a function, or an instance such as mtt.tasks.Whiten(), got "
                    f"{describe(f)}. For a finite set of examples, use mtt.Dataset."
                )
        if self.domain is None:
            object.__setattr__(self, "domain", getattr(self.sample, "domain", None))
        if self.domain is not None:
            _check_box(self.domain)

    @property
    def _resizable(self) -> bool:
        return "n" in inspect.signature(self.sample).parameters

    def _draw(self, key: PRNGKeyArray, n: int | None = None) -> Example:
        try:
            drawn = self.sample(key) if n is None else self.sample(key, n=n)
            pair: Any = (drawn, None) if isinstance(drawn, Measure) else drawn
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise ValueError(f"sample must return (mu, x) or mu, got {describe(drawn)}.")
            return label(self.target, *pair)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError(
                "A task's sample and target run under jax.jit, so they must use jax.numpy and "
                "jax.random, with fixed shapes. To vary the size, give atoms weight 0. For "
                f"examples made in NumPy, use mtt.Dataset. JAX said: {str(error).splitlines()[0]}"
            ) from error


def _check_box(domain: Any) -> None:
    try:
        low, high = np.broadcast_arrays(*(real_array(corner, "domain") for corner in domain))
        valid = low.ndim <= 1 and (low <= high).all() and np.isfinite(high - low).all()
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(
            f"domain must be (low, high), finite numbers or points with low ≤ high, got {domain!r}."
        )
