"""A task with an endless supply of examples."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from mtt._util.checks import accepts, describe, is_traced, real_array, written_in_jax
from mtt.measure import Measure
from mtt.tasks._example import Example, global_randomness, label

_OTHERWISE = "To vary the size, give atoms weight 0. For examples made in NumPy, use mtt.Dataset."


@final
@dataclass(frozen=True, eq=False)
class Task:
    """A target to learn, on random measures. Both functions must be written in JAX.

    Args:
        sample: `sample(key)` returns `(mu, x)`, with queries x of shape (m, d). x may be a
            `Measure`, to give the queries weights or times. If `mu` comes alone, the queries are
            its weighted atoms, and `mu.points` as x gives its live atoms equal weights. If
            `sample` takes a size `n=`, `evaluate` tries other sizes too.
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
        try:
            inspect.signature(self.sample).bind(None)
        except TypeError as error:
            raise ValueError(
                f"sample must work as sample(key), so give any other parameter a default: {error}."
            ) from None
        if self.domain is None:
            object.__setattr__(self, "domain", getattr(self.sample, "domain", None))
        if self.domain is not None:
            _check_box(self.domain)

    @property
    def _resizable(self) -> bool:
        return accepts(self.sample, "n")

    def _draw(self, key: PRNGKeyArray, n: int | None = None) -> Example:
        sample = self.sample if n is None else functools.partial(self.sample, n=n)
        with written_in_jax("A task's sample and target run", _OTHERWISE):
            before = global_randomness()
            drawn = sample(key)
            pair: Any = (drawn, None) if isinstance(drawn, Measure) else drawn
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise ValueError(f"sample must return (mu, x) or mu, got {describe(drawn)}.")
            varies = not is_traced(drawn) and not _equal(drawn, sample(key))
            if varies or global_randomness() != before:
                raise ValueError(
                    "sample draws random numbers without its key. It runs just once, under "
                    f"jax.jit, so every example would be the same. Use jax.random. {_OTHERWISE}"
                )
            return label(self.target, *pair)


def _equal(a: Any, b: Any) -> bool:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=False)
    return all(np.array_equal(x, y, equal_nan=True) for x, y in pairs)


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
