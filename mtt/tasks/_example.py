"""One input with its target, in the form that training and evaluation share."""

import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mtt._util.checks import describe, float_array, real_array, takes_queries
from mtt._util.warn import warn
from mtt.measure import Measure
from mtt.measure._measure import check_measure, sanitised, unchecked


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Example:
    """A measure, the weighted queries if the target has any, and the target."""

    mu: Measure
    queries: Measure | None
    y: Array | Measure
    on_atoms: bool = field(metadata={"static": True})  # the queries are the points of mu

    def by_atoms(self, f: Callable[[Any], Any], others: Callable[[Any], Any] = lambda y: y) -> Self:
        """With f applied to each part that has a row for each atom or query."""
        has_rows = self.queries is not None or isinstance(self.y, Measure)
        y = f(self.y) if has_rows else others(self.y)
        return replace(self, mu=f(self.mu), queries=f(self.queries), y=y)


def label(target: Callable[..., Any], mu: Measure, x: Any = None) -> Example:
    """Apply a target. With no x, the queries are the atoms of μ, with their weights."""
    check_measure(mu, "The sampled mu")
    context = sanitised(mu)
    if not takes_queries(target):
        return Example(context, None, _call(target, context), on_atoms=False)
    if x is None or x is mu:
        queries = context
    elif x is mu.points:
        live = jnp.sign(mu.weights)
        queries = unchecked(context.points, live / live.sum(), mu.times)
    else:
        queries = sanitised(as_queries(x, mu))
    y = _call(target, context, queries.points)
    return Example(context, queries, y, on_atoms=queries.points is context.points)


def as_queries(x: Any, mu: Measure) -> Measure:
    """Queries as a measure: as they are if they are one, and otherwise with equal weights."""
    points = x.points if isinstance(x, Measure) else float_array(x, "x")
    if points.ndim != 2 or points.shape[1] != mu.dim or not len(points):
        raise ValueError(f"The queries for {mu} must have shape (m, {mu.dim}), got {points.shape}.")
    if isinstance(x, Measure):
        return x
    return unchecked(points, jnp.full(len(points), 1 / len(points), float), None)


def global_randomness() -> bytes:
    """The state of NumPy's and Python's generators, to tell whether a function drew from them."""
    return pickle.dumps((np.random.get_state(), random.getstate()))


def _call(target: Callable[..., Any], *arguments: Any) -> Array | Measure:
    before = global_randomness()
    y = target(*arguments)
    if global_randomness() != before:
        warn(
            "The target draws random numbers. It runs just once, under jax.jit, so every example "
            "gets the same ones. For noisy targets, pass a list of them to mtt.Dataset."
        )
    if isinstance(y, Measure):
        check_measure(y, "The target")
        return y
    if y is None:
        raise ValueError(f"The target must return an array or a Measure, got {describe(y)}.")
    return jnp.asarray(real_array(y, "The target's values"))
