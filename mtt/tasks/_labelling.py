"""Computes an example's target with a target function."""

import pickle
import random
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from mtt._jax import highest_precision
from mtt._util import describe, real_array, warn
from mtt.measure import Measure, check_measure
from mtt.tasks._example import Example, with_harmless_padding
from mtt.tasks._functions import Function, MeasureFunction


@highest_precision
def label(target: Function, example: Example) -> Example:
    """Return the example with the target function's value as its y."""
    example = with_harmless_padding(example)
    queries = example.queries
    function = MeasureFunction.of_target(target, example.given, queries.times is not None)

    before = global_randomness()
    y = function(example.mu, queries)
    if global_randomness() != before:
        warn(
            "The target draws random numbers. It runs just once, under jax.jit, so every example "
            "gets the same ones. For noisy targets, pass a list of them to mtt.Dataset."
        )
    if y is None:
        raise ValueError(f"The target must return an array or a Measure, got {describe(y)}.")
    if isinstance(y, Measure):
        check_measure(y, "The target")
        return replace(example, y=y, exact=True)
    y = jnp.asarray(real_array(y, "The target's values"))
    per_query = function.takes_queries and y.shape[:1] == (queries.size,)
    return replace(example, y=y, per_query=per_query, exact=True)


def global_randomness() -> bytes:
    """Return the state of NumPy's and Python's generators, which a draw from either changes."""
    return pickle.dumps((np.random.get_state(), random.getstate()))
