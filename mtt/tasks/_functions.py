"""Reads the signature of a target or a model, so that other code can call all of them alike.

A user may write `f(mu)` or `f(mu, x)`, with or without parameters for the condition, the queries'
times and a key. `under_condition` binds the condition, and `MeasureFunction` hides the rest.
"""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import PRNGKeyArray, PyTree

from mtt._util import describe, warn
from mtt.maps import is_causal, unwanted
from mtt.measure import Measure

Function = Callable[..., PyTree]


class MeasureFunction(NamedTuple):
    """A function of a measure, with the arguments that it takes besides that measure."""

    function: Function
    takes_queries: bool
    takes_times: bool
    takes_key: bool

    @classmethod
    def of_model(cls, model: Function) -> "MeasureFunction":
        """Wrap a model, which gets the times and the key if it has parameters for them."""
        parameters = _parameters(model)
        times = parameters.get("times")
        takes_times = times is not None and (times.default is times.empty or times.default is None)
        return cls(model, takes_queries(model), takes_times, "key" in parameters)

    @classmethod
    def of_target(cls, target: Function, given: PyTree, has_times: bool) -> "MeasureFunction":
        """Wrap a target under an example's condition, which the target is free to ignore.

        It gets the times only if it cannot do without them: if it is causal, or has no default.
        """
        times = _parameters(target).get("times")
        needs_times = times is not None and (times.default is times.empty or is_causal(target))
        if given is not None and takes_condition(target):
            target = under_condition(target, given)
        elif given is not None:
            _warn_of_a_misnamed_condition(target)
        function = cls.of_model(target)
        takes_times = function.takes_times and has_times and needs_times
        return function._replace(takes_times=takes_times, takes_key=False)

    def __call__(
        self, mu: Measure, queries: Measure | None = None, *, key: PRNGKeyArray | None = None
    ) -> PyTree:
        """Call the function with what it takes. The default queries are the atoms of μ."""
        keywords: dict[str, PyTree] = {"key": key} if self.takes_key else {}
        if not self.takes_queries:
            return self.function(mu, **keywords)
        queries = mu if queries is None else queries
        if self.takes_times:
            keywords["times"] = queries.times
        return self.function(mu, queries.points, **keywords)


def check_function(f: object, name: str, of: str, instance: str, advice: str = "") -> None:
    """Refuse what cannot be called, and a class that was passed in place of its instance."""
    if isinstance(f, type) or not callable(f):
        raise ValueError(
            f"{name} must be a function of {of}, or an instance such as mtt.tasks.{instance}(), "
            f"got {describe(f)}.{advice}"
        )


def takes_queries(f: Function) -> bool:
    """Tell whether a target or a model is called as f(mu, x), and not as f(mu)."""
    parameters = _parameters(f).values()
    if any(p.name == "x" or p.kind is p.VAR_POSITIONAL for p in parameters):
        return True
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return not positional or any(p.default is p.empty for p in positional[1:])


def takes_condition(f: Function) -> bool:
    """Tell whether a target or a model has a method `given`, or a parameter for the condition."""
    return callable(getattr(f, "given", None)) or _condition_parameter(f) is not None


def under_condition(f: Function, c: PyTree) -> Function:
    """Return `f.given(c)` for a model, and for a plain function, f with c bound."""
    given = getattr(f, "given", None)
    if callable(given):
        return given(c)  # pyright: ignore[reportReturnType]
    name = _condition_parameter(f)
    if name is None:
        raise unwanted(f, c)
    return functools.partial(f, **{name: c})


def _parameters(f: Function) -> dict[str, inspect.Parameter]:
    """Return f's parameters by name. A built-in function may not show any."""
    try:
        return dict(inspect.signature(f).parameters)
    except (TypeError, ValueError):
        return {}


def _condition_parameter(f: Function) -> str | None:
    """Find the parameter named `given`, or else a third one that has no default."""
    parameters = _parameters(f)
    if "given" in parameters:
        return "given"
    required = [
        name
        for name, parameter in parameters.items()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and parameter.default is parameter.empty
    ]
    if required[3:] == ["times"]:
        required.pop()
    return required[2] if len(required) == 3 else None


def _warn_of_a_misnamed_condition(target: Function) -> None:
    """Warn of a parameter that may be meant for the condition, and would not receive it."""
    others = [name for name in _parameters(target) if name != "times"][1:]
    if others not in ([], ["x"], ["_"]):
        warn(
            f"The example has a condition, which the target's {' and '.join(others)} will not "
            "receive. Name its parameter given, and the one for the queries x."
        )
