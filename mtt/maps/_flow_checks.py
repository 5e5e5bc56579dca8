"""The checks of a `Flow`: of its arguments, of what its maps return, and of its solution."""

import numbers
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import PRNGKeyArray

from mtt._util import check_counts, describe, is_traced
from mtt.maps._adaptive import MOST_STEPS, STOPS
from mtt.maps._flow_equation import Span
from mtt.maps._function import Points
from mtt.maps._runge_kutta import TABLEAUS, Method, Time
from mtt.measure import Measure, check_directions

if TYPE_CHECKING:
    from mtt.maps._flow import Flow


def checked_steps(
    steps: int | None, method: Method | None, has_noise: bool
) -> tuple[int | None, Method | None]:
    """Check the number of equal steps and their rule. Either one gives the other a default."""
    if steps is None and method is None:
        return None, None
    steps = STOPS if steps is None else steps
    check_counts(steps=steps)
    if method is None:
        return int(steps), None if has_noise else "rk4"
    if not isinstance(method, str) or method not in TABLEAUS:
        raise ValueError(f"method must be one of {list(TABLEAUS)}, got {describe(method)}.")
    if has_noise and method == "rk4":
        raise ValueError(
            'The method "rk4" is for a flow without noise. Leave method out, and the steps are '
            "those of ShARK, which is made for noise."
        )
    return int(steps), method


def checked_duration(duration: object) -> float:
    """Convert the duration to a float, which must be finite and not traced."""
    is_number = isinstance(duration, numbers.Real) or getattr(duration, "shape", None) == ()
    if not is_number or is_traced(duration) or not np.isfinite(np.asarray(duration, float)):
        raise ValueError(
            f"duration must be a finite number, known outside jit, got {describe(duration)}. "
            "To vary or to learn it, scale the field."
        )
    return float(np.asarray(duration, float))


def check_velocities(flow: "Flow", mu: Measure, nu: Measure) -> None:
    """Refuse a field that does not give each place a velocity."""
    space = flow.input_geometry().place_dim(mu.dim)
    if nu.size != mu.size:
        raise ValueError("A field gives each atom one velocity, so it cannot split the atoms.")
    if nu.dim not in (mu.dim, space):
        raise ValueError(
            f"A field gives each place a velocity, so it must keep the dimension, or return the "
            f"{space} coordinates of a place. But this {type(flow.field).__name__} takes dimension "
            f"{mu.dim} to {nu.dim}. If the last coordinates are features, give the flow space=."
        )


def check_on_sphere(space: int, mu: Measure, x: Points | None) -> None:
    """Refuse a live atom or a query at the origin, which has no place on the sphere."""
    if is_traced(mu, x):
        return
    check_directions(np.asarray(mu.points)[np.asarray(mu.weights) != 0, :space], "live atom")
    if x is not None:
        check_directions(np.asarray(x)[:, :space], "query")


def check_rates(flow: "Flow", mu: Measure, nu: Measure) -> None:
    """Refuse a map for the growth that does not give each atom one number."""
    if nu.points.shape != (mu.size, 1):
        raise ValueError(
            f"growth gives each atom one rate, but this {type(flow.growth).__name__} takes the "
            f"points {mu.points.shape} to {nu.points.shape}. Build it with out_dim=1."
        )


def check_noise(flow: "Flow", mu: Measure, key: PRNGKeyArray | None) -> None:
    """Refuse noise that has no key, or that does not suit the places."""
    if key is None:
        raise ValueError(
            "This flow has noise, so it needs a random key, as in "
            "flow.push(mu, key=jax.random.key(0)). For its drift alone, use flow.without_noise()."
        )
    space = flow.input_geometry().place_dim(mu.dim)
    if flow.noise_level().shape not in ((), (space,)):
        raise ValueError(
            f"The noise has {len(flow.noise_level())} levels, and the places have {space} "
            "coordinates. Give one level, or one for each coordinate."
        )


def check_success(flow: "Flow", span: Span, failure: Time) -> None:
    """Raise an error that says when the flow failed, if it did and that is known."""
    if is_traced(failure, span) or np.isinf(failure):
        return
    start, duration = map(float, span)
    if flow.steps is None:
        when = f"{'before' if flow.noise is not None else 'beyond'} t = "
        raise ValueError(
            f"The flow cannot meet its tolerance {when}{start + float(failure) * duration:.4g}. "
            "Either the solution blows up there, or the field is not finite, or it changes too "
            f"fast to follow in {MOST_STEPS:,} steps. Shorten the duration, or make the field "
            "smoother or slower."
        )
    step = round(float(failure) * flow.steps)
    h = duration / flow.steps
    raise ValueError(
        f"The flow leaves the finite numbers in step {step + 1} of {flow.steps}, between "
        f"t = {start + step * h:.4g} and t = {start + (step + 1) * h:.4g}. Leave out steps and "
        "method, and it chooses its own steps. If it still fails, shorten the duration."
    )
