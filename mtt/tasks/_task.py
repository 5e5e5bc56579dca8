"""A task with an endless supply of examples."""

import functools
import inspect
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree

from mtt._jax import unrounded
from mtt._util import accepts, describe, is_traced, real_array, takes_queries, written_in_jax
from mtt.measure import Measure, check_measure
from mtt.tasks._example import Example, Form, as_queries, formed, with_harmless_padding
from mtt.tasks._exploring import explored_if
from mtt.tasks._labelling import as_arrays, global_randomness, label

_OTHERWISE = "To vary the size, give atoms weight 0. For examples made in NumPy, use mtt.Dataset."
_EXPLORING = 2**32 - 2  # folded into a key, which the sampler splits and folds in its own ways


@final
@dataclass(frozen=True, eq=False)
class Task:
    """A target to learn, on random measures. Both functions must be written in JAX.

    Args:
        sample: `sample(key)` returns `(mu, x)`, with queries x of shape (m, d). x may be a
            `Measure`, to give the queries weights or times. If `mu` comes alone, the queries are
            its weighted atoms, and `mu.points` as x gives its live atoms equal weights. Or
            it returns an `Example`, which may hold the target and a condition. If `sample` takes a
            size `n=`, `evaluate` tries other sizes too.
        target: `target(mu, x)` returns Λ*(μ, x), a row for each query. Or `target(mu)` returns a
            `Measure`, numbers, or a class as an integer. A parameter `given` receives the
            example's condition. Leave it out if the examples have targets, or need none.
        domain: The corners (low, high) of Ω, where `evaluate` also measures the error. The default
            is the sampler's attribute `domain`, if it has one.
        explore: The share of the examples that `fit` draws from all of 𝒫(Ω) × Ω instead: few
            atoms, Dirac masses, very uneven weights, atoms on the faces, and queries beside atoms.
            If `sample` returns no queries of its own, they stay the atoms.
            0.5 lowers the worst error a great deal, if the target is continuous on all of that.
            `evaluate` draws from `sample` alone.

    >>> import jax
    >>> import mtt
    >>> task = mtt.Task(mtt.tasks.GaussianMixtures(dim=2), lambda mu, x: x - mu.mean())
    >>> mu, x = task.sample(jax.random.key(0))
    >>> task.target(mu, x).shape
    (32, 2)
    """

    sample: Callable[..., PyTree]
    target: Callable[..., PyTree] | None = None
    domain: tuple[ArrayLike, ArrayLike] | None = None
    explore: float = 0.0

    def __post_init__(self) -> None:
        _check_function(self.sample, "sample")
        if self.target is not None:
            _check_function(self.target, "target")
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
        self._check_explore()

    def _check_explore(self) -> None:
        if not (isinstance(self.explore, numbers.Real) and 0 <= float(self.explore) <= 1):
            raise ValueError(f"explore must be a share from 0 to 1, got {describe(self.explore)}.")
        if self.explore and self.domain is None:
            raise ValueError(
                f"explore={self.explore} draws examples from all of Ω, and the task has no "
                "domain. Pass domain=(low, high)."
            )
        if self.explore and self.target is None:
            raise ValueError(
                f"explore={self.explore} draws examples of its own, and the task has no target "
                "to label them with. Pass target=."
            )

    @property
    def _resizable(self) -> bool:
        return accepts(self.sample, "n")

    @property
    def _is_exact(self) -> bool:
        """Whether a function computes the targets, so that they hold no noise."""
        return self.target is not None

    def _explores(self, key: PRNGKeyArray) -> Bool[Array, ""]:
        """Whether training explores with this key."""
        return jax.random.bernoulli(jax.random.fold_in(key, _EXPLORING), float(self.explore))

    @unrounded
    def _draw(self, key: PRNGKeyArray, n: int | None = None, *, training: bool = False) -> Example:
        sample = self.sample if n is None else functools.partial(self.sample, n=n)
        with written_in_jax("A task's sample and target run", _OTHERWISE):
            before = global_randomness()
            drawn = sample(key)
            example = _as_example(drawn, self.target is None or takes_queries(self.target))
            varies = not is_traced(drawn) and not _equal(drawn, sample(key))
            if varies or global_randomness() != before:
                raise ValueError(
                    "sample draws random numbers without its key. It runs just once, under "
                    f"jax.jit, so every example would be the same. Use jax.random. {_OTHERWISE}"
                )
            if self.target is not None and example.y is not None:
                raise ValueError(
                    f"sample returns an example whose y is {describe(example.y)}, and the task "
                    "has a target too. Leave one of them out."
                )
            if training and self.explore and self.domain is not None:
                own_key = jax.random.fold_in(key, _EXPLORING + 1)
                example = explored_if(self._explores(key), example, self.domain, own_key)
            if self.target is not None:
                example = label(self.target, example)
            return with_harmless_padding(example)


def _check_function(f: object, name: str) -> None:
    if not callable(f) or isinstance(f, type):
        raise ValueError(
            f"{name} must be a function, or an instance such as mtt.tasks.Whiten(), got "
            f"{describe(f)}. For a finite set of examples, use mtt.Dataset."
        )


def _as_example(drawn: object, needs_queries: bool) -> Example:
    """What a sampler returned, checked, and in arrays."""
    match drawn:
        case Example(mu, x, y, given):
            pass
        case Measure():
            mu, x, y, given = drawn, None, None, None
        case [mu, x] if needs_queries:
            y, given = None, None
        case [mu, _]:
            x, y, given = None, None, None
        case _:
            raise ValueError(
                f"sample must return (mu, x), mu or an mtt.Example, got {describe(drawn)}."
            )
    check_measure(mu, "The sampled mu")
    form = Form(x_is_atoms=x is mu or x is mu.points)
    if x is not None:
        queries = as_queries(x, mu.dim)
        x = queries if isinstance(x, Measure) else queries.points
    y = jax.tree.map(jnp.asarray, as_arrays(y, "The sampled y"))
    given = jax.tree.map(jnp.asarray, as_arrays(given, "The sampled condition"))
    return formed(form, mu, x, y, given)


def _equal(a: PyTree, b: PyTree) -> bool:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=False)
    return all(np.array_equal(x, y, equal_nan=True) for x, y in pairs)


def _check_box(domain: tuple[ArrayLike, ArrayLike]) -> None:
    try:
        low, high = np.broadcast_arrays(*(real_array(corner, "domain") for corner in domain))
        valid = low.ndim <= 1 and (low <= high).all() and np.isfinite(high - low).all()
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(
            f"domain must be (low, high), finite numbers or points with low ≤ high, got {domain!r}."
        )
