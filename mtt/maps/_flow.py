"""`Flow`, the continuous-depth limit of a residual stack of in-context maps."""

import functools
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from mtt._jax import current_program, reusing_jit
from mtt._util import as_key, check_finite, float_array, written_in_jax
from mtt.kernels import is_recording, peak, tilt
from mtt.maps import _flow_checks as checks
from mtt.maps._base import (
    Conditioned,
    InContextMap,
    as_context,
    condition,
    fold,
    given_if_taken,
    require_map,
    warn_if_collapsed,
)
from mtt.maps._containers import is_one_program
from mtt.maps._flow_equation import Span, integrate, placed_in, with_log_masses
from mtt.maps._flow_time import AwaitingTime, wants_more_than_time
from mtt.maps._function import Function, Points, Times, query_function
from mtt.maps._integration import Particles, Solution
from mtt.maps._model import unwanted
from mtt.maps._noise import LearntNoise, NoiseArgument, as_noise
from mtt.maps._runge_kutta import Method, Time
from mtt.measure import (
    Geometry,
    Measure,
    Period,
    QueryColumns,
    check_measure,
    jit,
    rows_as_atoms,
    sanitised,
)

_GROWTH_KEY = 2**20 + 1  # far from the indices that a chain or a network folds in


class Population(NamedTuple):
    """A measure with its total mass, as `Flow.advance` returns it.

    Attributes:
        measure: The probability measure.
        log_mass: The logarithm of its mass, as a multiple of the mass at the start.

    >>> import mtt
    >>> print(f"{mtt.Flow(mtt.Pointwise(abs)).advance(mtt.Measure([[1]])).log_mass:.1f}")
    0.0
    """

    measure: Measure
    log_mass: Float[Array, ""]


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

    With `noise` and `growth`, the atoms also diffuse, and gain or lose mass:

        dX = field(μₜ, X) dt + σ dW        d log m = growth(μₜ, X) dt        μₜ ∝ Σ mⱼ δ(Xⱼ)

    A flow with noise needs a `key`, and gives each atom and each query noise of its own. It takes
    as many steps of diffrax's ShARK as keep the error near 0.2% of the length of a path.

    With `steps` or `method`, the flow is a stack of equal steps, like a residual network whose
    layers share their parameters. Its cost is then fixed, and it does not estimate its error.

    Args:
        field: An in-context map whose output is the velocity, so build attention with
            `skip=False`. It returns a number for each coordinate of a place. If it keeps the
            points' dimension instead, those for the features are ignored.
        duration: T. A negative one runs backwards.
        steps: A number of equal steps. With `method` alone, it is 16.
        method: The rule for equal steps: "rk4", "midpoint" or "euler". They call the field 4, 2 and
            1 times a step, and those are their orders. With `steps` alone, it is "rk4", or with
            noise ShARK, which calls the field twice.
        space: How many leading coordinates are a point's place, and move.
        period: The period of the places, if they lie on a torus. See `mtt.Geometry`. The field
            sees them within [0, period), and so they are returned.
        sphere: Whether places keep to the unit sphere. They start from their directions, and the
            field is projected onto the tangent space.
        time_dependent: Whether the field is `field.given([t])`. Under `flow.given(c)` it is then
            `field.given([t, *c])`, or `field.given((t, c))` if c is any other pytree than numbers.
            The growth gets the same, if it takes a condition.
        noise: σ, in units of length over the square root of time: a number, or one for each
            coordinate of a place. With "learn" or an `mtt.LearntNoise`, `fit` trains it.
        growth: An in-context map with one output, which is the rate of birth less that of death.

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
        noise: NoiseArgument = None,
        growth: InContextMap | None = None,
    ) -> None:
        require_map(field, "field")
        if growth is not None:
            require_map(growth, "growth")
        if time_dependent and not field.takes_condition():
            raise ValueError(
                f"time_dependent=True gives the field the time as its condition, and this "
                f"{type(field).__name__} takes none. Build it with covariates=1, or define given."
            )
        self.field = field
        self.growth = growth
        self.noise = as_noise(noise)
        self.duration = checks.checked_duration(duration)
        self.steps, method = checks.checked_steps(steps, method, self.noise is not None)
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
        return self._function(mu, key), self._population(mu, self._solve(mu, key).end.atoms).measure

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
        measures = [self._population(mu, rows).measure for rows in path]
        if self.growth is not None:
            warn_if_collapsed(self, mu, measures[-1])
        return measures

    def log_mass(self, mu: Measure, *, key: PRNGKeyArray | None = None) -> Float[Array, ""]:
        """Return the logarithm of the factor by which the total mass grows until time T.

        With the same key, it belongs to the measure that `push` returns.
        """
        return self.advance(mu, key=key).log_mass

    def advance(
        self,
        mu: Measure,
        start: ArrayLike = 0.0,
        duration: ArrayLike | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Population:
        """Run μ from any time, for any duration, and return the measure with its mass.

        Both may be traced, so new values compile nothing. The duration is by default the flow's.
        """
        mu = as_context(mu)
        end = self._solve(mu, key, span=self._span(start, duration)).end
        return self._checked_population(mu, end.atoms)

    def carry(
        self,
        mu: Measure,
        riders: Measure,
        start: ArrayLike = 0.0,
        duration: ArrayLike | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Population, Population]:
        """Advance μ, and with it a second measure whose atoms are queries. Return both.

        The riders move, spread and grow in the field of μ, and do not act on it or on each other.
        So they stay independent samples, and their cost is linear in their number.
        """
        mu = as_context(mu)
        check_measure(riders, "riders")
        if riders.dim != self._columns(mu).width:
            raise self._columns(mu).refusal(riders.points.shape)
        riders = sanitised(riders)
        span = self._span(start, duration)
        atoms, queries = self._solve(mu, key, riders.points, riders.times, span).end
        assert queries is not None
        return self._checked_population(mu, atoms), self._population(riders, queries)

    def velocity(
        self, mu: Measure, t: ArrayLike = 0.0, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "n d"]:
        """Return the velocity of each atom's place at time t, before any projection on a sphere."""
        _, nu = self._field_at(float_array(t, "t"), mu, key)
        return nu.points[:, : self.input_geometry().place_dim(mu.dim)]

    def growth_rate(
        self, mu: Measure, t: ArrayLike = 0.0, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " n"]:
        """Return the rate at which each atom's mass grows at time t. It is 0 without growth."""
        if self.growth is None:
            return jnp.zeros_like(as_context(mu).weights)
        _, nu = self._growth_at(float_array(t, "t"), mu, key)
        return nu.points[:, 0]

    def noise_level(self) -> Float[Array, " *space"]:
        """Return σ, whether it is fixed or learnt. It is 0 without noise."""
        if isinstance(self.noise, LearntNoise):
            return self.noise()
        return jnp.asarray(self.noise or 0, float)

    def without_noise(self) -> "Flow":
        """Return the flow of the same field and growth, in which nothing is random."""
        return self._with(self.field, self.growth, None)

    def given(self, c: PyTree) -> "Flow":
        """Return the flow of the field and the growth under the condition c."""
        if not self.takes_condition():
            raise unwanted(self, c)

        def under_condition(gamma: InContextMap) -> InContextMap:
            if not self.time_dependent:
                return given_if_taken(gamma, c)
            return AwaitingTime(gamma, c) if wants_more_than_time(gamma) else gamma

        growth = None if self.growth is None else under_condition(self.growth)
        return self._with(under_condition(self.field), growth, self.noise)

    def _with(
        self, field: InContextMap, growth: InContextMap | None, noise: NoiseArgument
    ) -> "Flow":
        return Flow(
            field,
            self.duration,
            self.steps,
            method=self.method,
            space=self.space,
            period=self.period,
            sphere=self.sphere,
            time_dependent=self.time_dependent,
            noise=noise,
            growth=growth,
        )

    def is_pushforward(self) -> bool:
        """Return whether the flow has neither noise nor growth."""
        return self.noise is None and self.growth is None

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
        """Return whether the field or the growth takes features in its queries."""
        return any(gamma.takes_query_features() for gamma in self._maps())

    def takes_condition(self) -> bool:
        if self.time_dependent:
            return any(map(wants_more_than_time, self._maps()))
        return any(gamma.takes_condition() for gamma in self._maps())

    def _maps(self) -> list[InContextMap]:
        return [self.field] if self.growth is None else [self.field, self.growth]

    def _span(self, start: ArrayLike, duration: ArrayLike | None) -> Span:
        duration = self.duration if duration is None else duration
        span = Span(float_array(start, "start"), float_array(duration, "duration"))
        if any(map(jnp.ndim, span)):
            raise ValueError("start and duration are one number each. Map over more with jax.vmap.")
        check_finite(**span._asdict())
        return span

    def _population(self, mu: Measure, rows: Points) -> Population:
        """Give μ the points, and any log-masses, in these rows of a solution."""
        if self.growth is None:
            return Population(mu.with_points(rows), jnp.zeros((), rows.dtype))
        return _grown(mu.with_points(rows))

    def _checked_population(self, mu: Measure, rows: Points) -> Population:
        population = self._population(mu, rows)
        if self.growth is not None:
            warn_if_collapsed(self, mu, population.measure)
        return population

    def _show_maps_their_input(self, mu: Measure, key: PRNGKeyArray | None, span: Span) -> None:
        """Call the maps outside the solver's loop, where `fit` can watch them. XLA drops this."""
        geometry = self.input_geometry()
        places, features = geometry.split(mu.points)
        places = placed_in(geometry, Particles(places, None), mu.weights).atoms
        mu = mu.with_points(jnp.hstack([places, features]))
        t = span.start + (0.0 if key is None else span.duration * jax.random.uniform(key))
        self.velocity(mu, t, key=key)
        self.growth_rate(mu, t, key=key)

    def _field_at(self, t: Time, mu: Measure, key: PRNGKeyArray | None) -> Conditioned:
        """Condition the field at time t on μ."""
        field = given_if_taken(self.field, t[None]) if self.time_dependent else self.field
        f, nu = condition(field, mu, key)
        checks.check_velocities(self, mu, nu)
        return f, nu

    def _growth_at(self, t: Time, mu: Measure, key: PRNGKeyArray | None) -> Conditioned:
        """Condition the growth at time t on μ."""
        assert self.growth is not None
        growth = given_if_taken(self.growth, t[None]) if self.time_dependent else self.growth
        f, nu = condition(growth, mu, fold(key, _GROWTH_KEY))
        checks.check_rates(self, mu, nu)
        return f, nu

    def _columns(self, mu: Measure) -> QueryColumns:
        space = self.input_geometry().place_dim(mu.dim)
        return QueryColumns(mu.dim, space, self.takes_query_features())

    def _function(self, mu: Measure, key: PRNGKeyArray | None) -> Function:
        """Return Γ(μ, ·), which solves the equation when it is called."""
        return query_function(Flow._answer, self._columns(mu), self, mu, key)

    def _answer(self, mu: Measure, key: PRNGKeyArray | None, x: Points, times: Times) -> Points:
        """Move queries along with the atoms of μ."""
        queries = self._solve(mu, key, x, times).end.queries
        assert queries is not None
        return queries if self.growth is None else queries[:, :-1]

    def _solve(
        self,
        mu: Measure,
        key: PRNGKeyArray | None,
        x: Points | None = None,
        times: Times = None,
        span: Span | None = None,
        keep: bool = False,
    ) -> Solution:
        """Solve the equation, and raise if that fails. With `keep`, record the atoms' path."""
        if is_recording():
            raise ValueError(
                "A flow attends anew at every time. Ask for the attention weights of flow.field, "
                "on one of the measures in flow.trajectory(mu)."
            )
        if self.sphere:
            checks.check_on_sphere(self.input_geometry().place_dim(mu.dim), mu, x)
        if self.noise is not None:
            checks.check_noise(self, mu, key)
            key = as_key(key, "key")
        span = self._span(0, None) if span is None else span
        if all(map(is_one_program, self._maps())):
            solve = functools.partial(jit(integrate), keep=keep)
        else:  # it is traced anew, as a user's code may have changed since the last call
            solve = reusing_jit(functools.partial(integrate, keep=keep))
        queries = None if x is None else rows_as_atoms(x, times)
        with written_in_jax("The field of a flow runs", "Branch with jnp.where."):
            if current_program() is not None:
                self._show_maps_their_input(mu, key, span)
            solution = solve(self, mu, key, queries, span)
        checks.check_success(self, span, solution.failure)
        return solution


@jit
def _grown(solved: Measure) -> Population:
    """Take the log-masses out of the last column, and into the weights and the total."""
    points, log_masses = solved.points[:, :-1], sanitised(solved).points[:, -1]
    weights = solved.weights / solved.weights.sum()
    shift = peak(log_masses, weights)
    log_mass = shift[0] + jnp.log(tilt(log_masses, weights, shift).sum())
    return Population(with_log_masses(solved.with_points(points), log_masses), log_mass)
