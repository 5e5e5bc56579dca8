"""`Flow`, the continuous-depth limit of a residual stack of in-context maps."""

import functools
import numbers
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from mtt._jax import current_program, reusing_jit
from mtt._util import (
    check_counts,
    describe,
    float_array,
    is_traced,
    written_in_jax,
)
from mtt.kernels import is_recording
from mtt.maps._adaptive import MOST_STEPS, STOPS
from mtt.maps._base import (
    Conditioned,
    InContextMap,
    as_context,
    condition,
    given_if_taken,
    parts_of,
    require_map,
)
from mtt.maps._containers import is_one_program
from mtt.maps._flow_equation import integrate, placed_in
from mtt.maps._function import Function, Points, Times, query_function
from mtt.maps._integration import (
    Particles,
    Solution,
)
from mtt.maps._model import unwanted
from mtt.maps._runge_kutta import TABLEAUS, Method, Time
from mtt.measure import (
    Geometry,
    Measure,
    Period,
    QueryColumns,
    check_directions,
    jit,
    rows_as_atoms,
)


@final
class Flow(InContextMap):
    """A neural ODE whose velocity depends on the whole measure, as an in-context map.

    It takes (μ₀, x) to x(T), where ẋ = field(μₜ, x) and the atoms of μₜ move in the same way. So μₜ
    solves ∂μ/∂t + div(μ field(μ, ·)) = 0, and a query moves along and adds no mass. Use it for a
    population that changes continuously, or as the limit of a very deep residual network.

    The flow chooses its own steps, with diffrax's Dormand–Prince method of order 5. It keeps the
    error of each step near a millionth of the points' scale, in whatever units they have. If it
    cannot, as when the solution blows up, it raises a `ValueError` that says when. Under `jit` it
    returns NaN instead.

    If the points have features, such as a species or a charge, only their places move, and the
    field sees the features carried along. A flow takes `space` and `period` from its field, if
    that was built with them.

    With `steps` or `method`, the flow is a stack of equal steps, like a residual network whose
    layers share their parameters. Its cost is then fixed, and it does not estimate its error.

    Args:
        field: An in-context map whose output is the velocity, so build attention with
            `skip=False`. It returns a number for each coordinate of a place. If it keeps the
            points' dimension instead, those for the features are ignored.
        duration: T. A negative one runs backwards.
        steps: A number of equal steps. With `method` alone, it is 16.
        method: The rule for equal steps: "rk4", "midpoint" or "euler". They call the field 4, 2 and
            1 times a step, and those are their orders. With `steps` alone, it is "rk4".
        space: How many leading coordinates are a point's place, and move.
        period: The period of the places, if they lie on a torus. See `mtt.Geometry`. The field
            sees them within [0, period), and so they are returned.
        sphere: Whether places keep to the unit sphere. They start from their directions, and the
            field is projected onto the tangent space.
        time_dependent: Whether the field is `field.given([t])`. Under `flow.given(c)` it is then
            `field.given([t, *c])`, or `field.given((t, c))` if c is any other pytree than numbers.

    >>> import numpy as np
    >>> import mtt
    >>> zero, one = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
    >>> the_mean = mtt.Attention.from_weights(zero, zero, one, one, skip=False)
    >>> print(f"{mtt.Flow(the_mean).push(mtt.Measure([[0], [2]])).mean().item():.4f}")  # ṁ = m
    2.7183
    """

    def __init__(
        self,
        field: InContextMap,
        duration: float = 1.0,
        steps: int | None = None,
        *,
        method: Method | None = None,
        space: int | None = None,
        period: Period = None,
        sphere: bool = False,
        time_dependent: bool = False,
    ) -> None:
        require_map(field, "field")
        if steps is not None or method is not None:
            steps = STOPS if steps is None else steps
            method = "rk4" if method is None else method
            _check_equal_steps(steps, method)
        if time_dependent and not field.takes_condition():
            raise ValueError(
                f"time_dependent=True gives the field the time as its condition, and this "
                f"{type(field).__name__} takes none. Build it with covariates=1, or define given."
            )
        self.field = field
        self.duration = _checked_duration(duration)
        self.steps = None if steps is None else int(steps)
        self.method: Method | None = method
        own = Geometry(space, period, sphere)
        self.space = own.space
        self.period = own.period
        self.sphere = sphere
        self.time_dependent = time_dependent
        self.input_geometry()  # which refuses settings that contradict those of the field

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Return f = Γ(μ, ·) and the measure at time T.

        f moves the atoms again in each call, so give it all your queries at once.
        """
        mu = as_context(mu)
        return self._function(mu, key), mu.with_points(self._solve(mu, key).end.atoms)

    def __call__(
        self,
        mu: Measure,
        x: ArrayLike,
        *,
        times: ArrayLike | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "*m d"]:
        """Move the queries x to time T. Their `times` are for a causal field, not for the flow."""
        return self._function(as_context(mu), key)(x, times)

    def trajectory(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> list[Measure]:
        """Return μₜ at t = T / k, 2T / k, …, T, where k is `steps`, or else 16."""
        mu = as_context(mu)
        path = self._solve(mu, key, keep=True).path
        assert path is not None
        return [mu.with_points(points) for points in path]

    def velocity(
        self, mu: Measure, t: ArrayLike = 0.0, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "n d"]:
        """Return the velocity of each atom's place at time t, before any projection on a sphere."""
        _, nu = self._field_at(float_array(t, "t"), mu, key)
        return nu.points[:, : self.input_geometry().place_dim(mu.dim)]

    def given(self, c: PyTree) -> "Flow":
        """Return the flow of the field under the condition c."""
        if not self.takes_condition():
            raise unwanted(self, c)
        if self.time_dependent:
            field = AwaitingTime(self.field, c)
        else:
            field = given_if_taken(self.field, c)
        return Flow(
            field,
            self.duration,
            self.steps,
            method=self.method,
            space=self.space,
            period=self.period,
            sphere=self.sphere,
            time_dependent=self.time_dependent,
        )

    def input_geometry(self) -> Geometry:
        """Return the geometry of the flow's own arguments, or for any left out, its field's."""
        of_field = self.field.input_geometry()
        period = of_field.period if self.period is None else self.period
        if self.period is None and isinstance(period, tuple) and self.space is not None:
            period = (*period, *[None] * self.space)[: self.space]
        return Geometry(self.space or of_field.space, period, self.sphere)

    def output_geometry(self) -> Geometry:
        """Return the same, as the points stay in their space."""
        return self.input_geometry()

    def takes_query_features(self) -> bool:
        """Return whether the field takes features in its queries."""
        return self.field.takes_query_features()

    def takes_condition(self) -> bool:
        if not self.time_dependent:
            return self.field.takes_condition()
        wants_time_alone = isinstance(self.field, AwaitingTime) or _covariates(self.field) == 1
        return not wants_time_alone

    def _show_field_its_input(self, mu: Measure, key: PRNGKeyArray | None) -> None:
        """Call the field outside the solver's loop, where `fit` can watch it. XLA drops this."""
        geometry = self.input_geometry()
        places, features = geometry.split(mu.points)
        places = placed_in(geometry, Particles(places, None), mu.weights).atoms
        mu = mu.with_points(jnp.hstack([places, features]))
        t = 0.0 if key is None else self.duration * jax.random.uniform(key)
        self.velocity(mu, t, key=key)

    def _field_at(self, t: Time, mu: Measure, key: PRNGKeyArray | None) -> Conditioned:
        """Condition the field at time t on μ."""
        field = given_if_taken(self.field, t[None]) if self.time_dependent else self.field
        f, nu = condition(field, mu, key)
        _check_dimension(self, mu, nu)
        return f, nu

    def _function(self, mu: Measure, key: PRNGKeyArray | None) -> Function:
        """Return Γ(μ, ·), which solves the equation when it is called."""
        space = self.input_geometry().place_dim(mu.dim)
        columns = QueryColumns(mu.dim, space, self.takes_query_features())
        return query_function(Flow._answer, columns, self, mu, key)

    def _answer(self, mu: Measure, key: PRNGKeyArray | None, x: Points, times: Times) -> Points:
        """Move queries along with the atoms of μ."""
        queries = self._solve(mu, key, x, times).end.queries
        assert queries is not None
        return queries

    def _solve(
        self,
        mu: Measure,
        key: PRNGKeyArray | None,
        x: Points | None = None,
        times: Times = None,
        keep: bool = False,
    ) -> Solution:
        """Solve the equation, and raise if that fails. With `keep`, record the atoms' path."""
        if is_recording():
            raise ValueError(
                "A flow attends anew at every time. Ask for the attention weights of flow.field, "
                "on one of the measures in flow.trajectory(mu)."
            )
        if self.sphere:
            _check_directions(self.input_geometry().place_dim(mu.dim), mu, x)
        if is_one_program(self.field):
            solve = functools.partial(jit(integrate), keep=keep)
        else:  # it is traced anew, as a user's code may have changed since the last call
            solve = reusing_jit(functools.partial(integrate, keep=keep))
        queries = None if x is None else rows_as_atoms(x, times)
        with written_in_jax("The field of a flow runs", "Branch with jnp.where."):
            if current_program() is not None:
                self._show_field_its_input(mu, key)
            solution = solve(self, mu, key, queries)
        _check_success(self, solution.failure)
        return solution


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


def _check_equal_steps(steps: int, method: object) -> None:
    """Refuse a bad number of steps, or an unknown method."""
    check_counts(steps=steps)
    if not isinstance(method, str) or method not in TABLEAUS:
        raise ValueError(f"method must be one of {list(TABLEAUS)}, got {describe(method)}.")


def _checked_duration(duration: object) -> float:
    """Convert the duration to a float, which must be finite and not traced."""
    is_number = isinstance(duration, numbers.Real) or getattr(duration, "shape", None) == ()
    if not is_number or is_traced(duration) or not np.isfinite(np.asarray(duration, float)):
        raise ValueError(
            f"duration must be a finite number, known outside jit, got {describe(duration)}. "
            "To vary or to learn it, scale the field."
        )
    return float(np.asarray(duration, float))


def _check_dimension(flow: Flow, mu: Measure, nu: Measure) -> None:
    """Refuse a field that does not give each place a velocity."""
    space = flow.input_geometry().place_dim(mu.dim)
    if nu.dim not in (mu.dim, space):
        raise ValueError(
            f"A field gives each place a velocity, so it must keep the dimension, or return the "
            f"{space} coordinates of a place. But this {type(flow.field).__name__} takes dimension "
            f"{mu.dim} to {nu.dim}. If the last coordinates are features, give the flow space=."
        )


def _check_directions(space: int, mu: Measure, x: Points | None) -> None:
    """Refuse a live atom or a query at the origin, which has no place on the sphere."""
    if is_traced(mu, x):
        return
    check_directions(np.asarray(mu.points)[np.asarray(mu.weights) != 0, :space], "live atom")
    if x is not None:
        check_directions(np.asarray(x)[:, :space], "query")


def _check_success(flow: Flow, failure: Time) -> None:
    """Raise an error that says when the flow failed, if it did and that is known."""
    if is_traced(failure) or np.isinf(failure):
        return
    if flow.steps is None:
        raise ValueError(
            f"The flow cannot meet its tolerance beyond t = {float(failure) * flow.duration:.4g}. "
            "Either the solution blows up there, or the field is not finite, or it changes too "
            f"fast to follow in {MOST_STEPS:,} steps. Shorten the duration, or make the field "
            "smoother or slower."
        )
    step = round(float(failure) * flow.steps)
    h = flow.duration / flow.steps
    raise ValueError(
        f"The flow leaves the finite numbers in step {step + 1} of {flow.steps}, between "
        f"t = {step * h:.4g} and t = {(step + 1) * h:.4g}. Leave out steps and method, and it "
        "chooses its own steps. If it still fails, shorten the duration."
    )
