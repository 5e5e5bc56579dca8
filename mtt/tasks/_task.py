"""`Task`: an endless supply of random examples."""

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

from mtt._jax import highest_precision
from mtt._util import accepts, describe, is_traced, real_array, written_in_jax
from mtt.measure import Measure, check_measure
from mtt.tasks._example import Example, as_arrays, as_queries, with_harmless_padding
from mtt.tasks._exploring import explored_if
from mtt.tasks._functions import check_function, takes_queries
from mtt.tasks._labelling import global_randomness, label

_REMEDY = "To vary the size, give atoms weight 0. For examples made in NumPy, use mtt.Dataset."
_EXPLORING = 2**32 - 2  # folded into a key, and far from any number that a sampler would fold in


@final
@dataclass(frozen=True, eq=False)
class Task:
    """A function of measures to learn, with a sampler of random inputs.

    Use a task when you can compute the target for any input, so that training never sees an
    example twice. Both functions run under `jax.jit`, so they must be written in JAX, with fixed
    shapes. For a finite set of examples, use `mtt.Dataset`.

    Args:
        sample: `sample(key)` returns a measure `mu`, a pair `(mu, x)` with queries, or an
            `mtt.Example`, which also describes the forms that x may take. If `sample` takes a
            size `n=`, `mtt.evaluate` tries other sizes too.
        target: `target(mu, x)` returns Λ*(μ, x), with a row for each query. Or `target(mu)` returns
            a `Measure`, numbers, or a class as an integer. A parameter `given` receives the
            example's condition. Leave the target out if the examples have one, or need none.
        domain: The corners (low, high) of the box Ω, all over which `mtt.evaluate` also measures
            the error. The default is the sampler's attribute `domain`, if it has one.
        explore: The share of the training examples to draw from all of 𝒫(Ω) × Ω in place of
            `sample`: Dirac masses, very uneven weights, atoms on the faces of Ω, and queries
            beside atoms. A share of 0.5 lowers the worst error a great deal, if the target is
            continuous on all such inputs. `mtt.evaluate` draws from `sample` alone.

    >>> import jax
    >>> import mtt
    >>> task = mtt.Task(mtt.tasks.GaussianMixtures(dim=2), lambda mu, x: x - mu.mean())
    >>> task.draw(jax.random.key(0)).y.shape
    (32, 2)
    """

    sample: Callable[..., PyTree]
    target: Callable[..., PyTree] | None = None
    domain: tuple[ArrayLike, ArrayLike] | None = None
    explore: float = 0.0

    def __post_init__(self) -> None:
        advice = " For a finite set of examples, use mtt.Dataset."
        check_function(self.sample, "sample", "a key", "UniformBoxes", advice)
        if self.target is not None:
            check_function(self.target, "target", "(mu, x) or of mu", "Whiten", advice)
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
    def is_resizable(self) -> bool:
        """Whether the sampler takes a number of atoms `n=`."""
        return accepts(self.sample, "n")

    @property
    def has_exact_targets(self) -> bool:
        """Whether a function computes the targets, so that they hold no noise."""
        return self.target is not None

    def explores(self, key: PRNGKeyArray) -> Bool[Array, ""]:
        """Tell whether the training example for this key comes from `explore`."""
        return jax.random.bernoulli(jax.random.fold_in(key, _EXPLORING), float(self.explore))

    @highest_precision
    def draw(self, key: PRNGKeyArray, n: int | None = None, *, training: bool = False) -> Example:
        """Draw one example with its target. This works under `jax.jit` and `jax.vmap`.

        Args:
            key: The random key.
            n: The number of atoms, if the sampler takes `n=`.
            training: Whether `explore` applies, as it does in `mtt.fit`.

        Returns:
            The example. No dead atom in it holds a value that could spoil a weighted sum.
        """
        with written_in_jax("A task's sample and target run", _REMEDY):
            example = self._sampled(key, n)
            if training and self.explore and self.domain is not None:
                own_key = jax.random.fold_in(key, _EXPLORING + 1)
                example = explored_if(self.explores(key), example, self.domain, own_key)
            if self.target is not None:
                example = label(self.target, example)
            return with_harmless_padding(example)

    def _sampled(self, key: PRNGKeyArray, n: int | None) -> Example:
        """Call the sampler, and check that the key is its only source of randomness."""
        sample = self.sample if n is None else functools.partial(self.sample, n=n)
        before = global_randomness()
        drawn = sample(key)
        example = _as_example(drawn, self.target is None or takes_queries(self.target))
        varies = not is_traced(drawn) and not _equal(drawn, sample(key))
        if varies or global_randomness() != before:
            raise ValueError(
                "sample draws random numbers without its key. It runs just once, under "
                f"jax.jit, so every example would be the same. Use jax.random. {_REMEDY}"
            )
        if self.target is not None and example.y is not None:
            raise ValueError(
                f"sample returns an example whose y is {describe(example.y)}, and the task "
                "has a target too. Leave one of them out."
            )
        return example


def _as_example(drawn: object, needs_queries: bool) -> Example:
    """Convert any of a sampler's forms of result to a checked `Example` of JAX arrays."""
    match drawn:
        case Example():
            example = drawn
        case Measure():
            example = Example(drawn)
        case [mu, x]:
            check_measure(mu, "The sampled mu")
            example = Example(mu, x if needs_queries else None)
        case _:
            raise ValueError(
                f"sample must return (mu, x), mu or an mtt.Example, got {describe(drawn)}."
            )
    mu, x = example.mu, example.x
    check_measure(mu, "The sampled mu")
    if x is not None and not example.queries_are_atoms:
        queries = as_queries(x, mu.dim)
        x = queries if isinstance(x, Measure) else queries.points
    y = jax.tree.map(jnp.asarray, as_arrays(example.y, "The sampled y"))
    given = jax.tree.map(jnp.asarray, as_arrays(example.given, "The sampled condition"))
    return Example(mu, x, y, given, per_query=example.per_query, exact=example.exact)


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
