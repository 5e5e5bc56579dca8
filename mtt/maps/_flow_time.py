"""How a time-dependent field gets the time, beside any other condition."""

import numbers
from typing import final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from mtt._util import float_array
from mtt.maps._base import Conditioned, InContextMap, parts_of
from mtt.measure import Geometry, Measure


@final
class AwaitingTime(InContextMap):
    """A time-dependent field that has been given its condition c, and still needs the time."""

    def __init__(self, field: InContextMap, c: PyTree) -> None:
        self.field = field
        holds_numbers = isinstance(c, tuple) and all(isinstance(x, numbers.Real) for x in c)
        if holds_numbers or not isinstance(c, Measure | dict | tuple):
            c = jnp.atleast_1d(float_array(c, "The condition"))
            _check_room_for_time(field, c)
        self.c = nnx.data(c)

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        raise ValueError("This field needs the time. Call field.given([t]).")

    def given(self, c: ArrayLike) -> InContextMap:
        t = float_array(c, "The time").reshape(())
        if isinstance(self.c, jax.Array):
            return self.field.given(jnp.concatenate([t[None], self.c]))
        return self.field.given((t, self.c))

    def input_geometry(self) -> Geometry:
        return self.field.input_geometry()

    def takes_query_features(self) -> bool:
        return self.field.takes_query_features()


def wants_more_than_time(field: InContextMap) -> bool:
    """Tell whether a map of a time-dependent flow takes a condition besides the time."""
    takes_time_alone = isinstance(field, AwaitingTime) or _covariates(field) == 1
    return field.takes_condition() and not takes_time_alone


def _covariates(field: InContextMap) -> int:
    """Count the covariates of the field's networks, or give 0 if it has its own `given`."""
    maps = [part for part in parts_of(field) if isinstance(part, InContextMap)]
    return max(getattr(gamma, "covariates", 0) for gamma in maps)


def _check_room_for_time(field: InContextMap, c: Array) -> None:
    """Refuse a condition that leaves none of the network's covariates for the time."""
    if _covariates(field) == c.size:
        raise ValueError(
            f"The field takes the time and then the {c.size} numbers of the condition, so its "
            f"network needs covariates={c.size + 1}, and has {c.size}."
        )
