"""Applies a target function to an example, under the example's condition."""

import contextlib
import functools
import inspect
import pickle
import random
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from mtt._jax import unrounded
from mtt._util import AnyArray, accepts, describe, real_array, takes_queries, wants_times, warn
from mtt.maps import is_causal, unwanted
from mtt.measure import Measure, check_measure
from mtt.tasks._example import Example, formed, with_harmless_padding

Function = Callable[..., PyTree]  # a target or a model: f(mu, x) or f(mu)


@unrounded
def label(target: Function, example: Example) -> Example:
    """The example with its target."""
    example = with_harmless_padding(example)
    causal = is_causal(target)
    if example.given is not None and takes_condition(target):
        target = under_condition(target, example.given)
    elif example.given is not None:
        _warn_if_it_may_expect_one(target)
    at_queries = takes_queries(target)
    if at_queries:
        times = example.queries.times
        if times is not None and _must_have_times(target, causal):
            target = functools.partial(target, times=times)
        y = _call(target, example.mu, example.queries.points)
    else:
        y = _call(target, example.mu)
    form = example._form._replace(y_has_rows=at_queries, y_is_exact=True)
    return formed(form, example.mu, example.x, y, example.given)


def _must_have_times(target: Function, causal: bool) -> bool:
    """A target that can do without them keeps its default."""
    if not wants_times(target):
        return False
    parameter = inspect.signature(target).parameters["times"]
    return causal or parameter.default is parameter.empty


def takes_condition(f: Function) -> bool:
    """Whether a target or a model has a method `given`, or a parameter for the condition."""
    return callable(getattr(f, "given", None)) or _condition_parameter(f) is not None


def under_condition(f: Function, c: PyTree) -> Function:
    """f.given(c) for a model, and for a plain function, f with c bound."""
    given = getattr(f, "given", None)
    if callable(given):
        conditional = given(c)
        if not callable(conditional):
            raise ValueError(
                f"{type(f).__name__}.given must return the model under that condition, "
                f"got {describe(conditional)}."
            )
        return conditional
    name = _condition_parameter(f)
    if name is None:
        raise unwanted(f, c)
    return functools.partial(f, **{name: c})


def _condition_parameter(f: Function) -> str | None:
    """The one named `given`, or else a third that has no default."""
    if accepts(f, "given"):
        return "given"
    try:
        parameters = inspect.signature(f).parameters.values()
    except (TypeError, ValueError):
        return None
    needed = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty]
    if len(needed) == 4 and needed[3].name == "times":
        needed.pop()
    return needed[2].name if len(needed) == 3 else None


def _warn_if_it_may_expect_one(target: Function) -> None:
    """A parameter that was meant for the condition would get the queries, or keep its default."""
    with contextlib.suppress(TypeError, ValueError):
        _, *others = (name for name in inspect.signature(target).parameters if name != "times")
        if others not in ([], ["x"], ["_"]):
            warn(
                f"The example has a condition, which the target's {' and '.join(others)} will not "
                "receive. Name its parameter given, and the one for the queries x."
            )


def as_arrays(tree: PyTree, name: str) -> PyTree:
    """A pytree of arrays and measures. A list of numbers in it becomes one array."""

    def is_whole(part: object) -> bool:
        if not isinstance(part, list):
            return isinstance(part, Measure)
        return not any(isinstance(entry, Measure | dict | tuple) for entry in part)

    def checked(part: object) -> AnyArray | Measure:
        return part if isinstance(part, Measure) else real_array(part, name)

    return jax.tree.map(checked, tree, is_leaf=is_whole)


def global_randomness() -> bytes:
    """The state of NumPy's and Python's generators, to tell whether a function drew from them."""
    return pickle.dumps((np.random.get_state(), random.getstate()))


def _call(target: Function, *arguments: Measure | Array) -> Array | Measure:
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
