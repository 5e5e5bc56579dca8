"""`Geometry`: which coordinates of a point are its place, and the space in which places lie."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mtt._util import describe, is_traced
from mtt.measure._dead import heaviest
from mtt.measure._measure import Measure, sanitised
from mtt.measure._rounding import positive, safe_norm

Period = float | Sequence[float | None] | None
Points = Float[Array, "*rows d"]
Places = Float[Array, "*rows space"]


@final
@dataclass(frozen=True)
class Geometry:
    """Says which coordinates of a point are its place, and whether places lie in a curved space.

    A point is its place, followed by its features. Flows and distances build a geometry from their
    arguments `space`, `period` and `sphere`. Build one yourself to compute with periodic places or
    with directions, or to set a model's `input_geometry` or `output_geometry`.

    Attributes:
        space: The number of leading coordinates that are the place. A negative number counts the
            features instead, as in a slice. By default a point has no features.
        period: For a flat torus, the length after which a coordinate repeats. Give one number for
            all the coordinates of a place, or one for each, with `None` for any that is unbounded.
        sphere: Whether places are directions, which stand for points of the unit sphere.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> clock = mtt.Geometry(period=24)
    >>> clock.displacement(jnp.array([23.0]), jnp.array([1.0])).tolist()
    [2.0]
    """

    space: int | None = None
    period: Period = None
    sphere: bool = False

    def __post_init__(self) -> None:
        space = self.space
        if space is not None:
            if isinstance(space, bool) or not isinstance(space, numbers.Integral) or space == 0:
                raise ValueError(
                    "space must be the number of leading coordinates that are a point's place, "
                    f"got {describe(space)}."
                )
            vars(self)["space"] = int(space)
        vars(self)["period"] = _checked_period(self.period)
        if self.sphere and self.period is not None:
            raise ValueError("Places lie on a torus or on the sphere. Pass period or sphere=True.")
        if self.space is not None and self.space > 0:
            self.periods(self.space)

    @property
    def is_curved(self) -> bool:
        """Whether places lie on a torus or on the sphere."""
        return self.sphere or self.period is not None

    def place_dim(self, dim: int) -> int:
        """Count the coordinates of the place in a point of this dimension, which must hold one."""
        space = dim if self.space is None else self.space
        count = space if space > 0 else dim + space
        if not 0 < count <= dim:
            raise ValueError(
                f"space={self.space} sets apart the coordinates of a place, and points of "
                f"dimension {dim} have too few."
            )
        return count

    def periods(self, count: int) -> tuple[float | None, ...]:
        """Return the period of each of a place's `count` coordinates, or `None` if it has none."""
        if not isinstance(self.period, Sequence):
            return (self.period,) * count
        if len(self.period) != count:
            raise ValueError(
                f"period has {len(self.period)} entries, and a place has {count} coordinates. Give "
                "one for each, with None for any that does not repeat, or one number for all."
            )
        return tuple(self.period)

    def split(self, points: Points) -> tuple[Places, Float[Array, "*rows features"]]:
        """Split points into their places and their features."""
        count = self.place_dim(points.shape[-1])
        return points[..., :count], points[..., count:]

    def projected(self, x: Places) -> Places:
        """Return the same places in their usual form: within [0, period), or of length 1."""
        if self.sphere:
            return _direction(x)
        if self.period is None:
            return x
        repeats, period = self._repeating(x)
        remainder = x % period  # which rounds a tiny negative number up to the period
        return jnp.where(repeats, remainder - period * (remainder == period), x)

    def displacement(self, x: Places, y: Places) -> Places:
        """Return the velocity at x with which the shortest path reaches y at time 1.

        In flat space this is y − x. On a torus it leads to the nearest copy of y.
        """
        if self.sphere:
            x, y = _direction(x), _direction(y)
            return _angle(x, y) * _heading(x, y)
        step = y - x
        if self.period is None:
            return step
        repeats, period = self._repeating(step)
        return step - jnp.where(repeats, period * jnp.round(step / period), 0)

    def distance(self, x: Places, y: Places) -> Float[Array, "*rows"]:
        """Return the length of the shortest path from x to y. On the sphere it is their angle."""
        if self.sphere:
            return _angle(_direction(x), _direction(y))[..., 0]
        return safe_norm(self.displacement(x, y))

    def geodesic(self, x: Places, v: Places, t: ArrayLike = 1.0) -> tuple[Places, Places]:
        """Follow the straightest path that leaves x at velocity v. Return both at time t."""
        if not self.sphere:
            return self.projected(x + t * v), v
        x, speed = _direction(x), _length(v)
        cos, sin = jnp.cos(t * speed), jnp.sin(t * speed)
        return cos * x + sin * v / positive(speed), cos * v - sin * speed * x

    def tangent(self, x: Places, v: Places) -> Places:
        """Return the part of a velocity v that keeps x in the space. x must be `projected`."""
        return _tangent(x, v) if self.sphere else v

    def embedded(self, x: Places) -> Float[Array, "*rows _"]:
        """Return the places as points of a flat space, in which short distances are the same.

        Each periodic coordinate becomes a circle of that circumference. The result holds the
        circles' first coordinates, then their second ones, and then all that do not repeat.
        """
        if self.period is None:
            return self.projected(x)
        repeats, period = self._repeating(x)
        radius = period[repeats] / (2 * math.pi)
        angle = self.displacement(jnp.zeros_like(x), x)[..., repeats] / radius
        circles = radius * jnp.cos(angle), radius * jnp.sin(angle)
        return jnp.concatenate([*circles, x[..., ~repeats]], axis=-1)

    def places_of(self, mu: Measure) -> Measure:
        """Return the measure of the places of μ's atoms, without their features."""
        self.periods(self.place_dim(mu.dim))
        if self.space is not None:
            mu = mu.with_points(self.split(mu.points)[0])
        if not self.is_curved:
            return mu
        mu = sanitised(mu)
        if self.sphere and not is_traced(mu):
            check_directions(np.asarray(mu.points)[np.asarray(mu.weights) != 0], "live atom")
        return mu.with_points(with_directions(mu.points, mu.weights) if self.sphere else mu.points)

    def _repeating(self, x: Places) -> tuple[np.ndarray, np.ndarray]:
        """Tell which coordinates repeat, and give their periods, with 1 for the others."""
        periods = self.periods(x.shape[-1])
        dtype = jnp.result_type(x, jnp.float32)
        repeats = np.array([period is not None for period in periods])
        return repeats, np.array([period or 1 for period in periods], dtype)


def with_directions(x: Float[Array, "n d"], weights: Float[Array, " n"]) -> Float[Array, "n d"]:
    """Move each dead atom that has no direction onto a live one."""
    places = jax.lax.stop_gradient(x)
    sizes = jnp.square(places).sum(-1)
    is_lost = (weights == 0) & ~((sizes > 0) & (sizes < jnp.inf))
    return jnp.where(is_lost[:, None], heaviest(places, weights), x)


def check_directions(rows: np.ndarray, name: str) -> None:
    """Refuse a row of zeros, which has no direction."""
    if not rows.any(-1).all():
        raise ValueError(f"A {name} lies at the origin, and so has no place on the sphere.")


def _checked_period(period: object) -> float | tuple[float | None, ...] | None:
    """Convert a period to Python's own numbers, which must be positive and finite."""
    if period is None:
        return None
    if is_traced(period):
        raise ValueError("period must be known outside jit. Pass it as a Python number.")
    given = np.asarray(period, object)
    lengths = [np.asarray(length).item() for length in given.ravel()]

    def is_valid(length: object) -> bool:
        if isinstance(length, int | float) and not isinstance(length, bool):
            return 0 < length < math.inf
        return length is None

    if given.ndim > 1 or not lengths or not all(map(is_valid, lengths)):
        raise ValueError(
            "period must be a positive, finite number, or one for each coordinate of a place, "
            f"with None for any that does not repeat. Got {period!r:.80}."
        )
    lengths = tuple(None if length is None else float(length) for length in lengths)
    if not any(lengths):
        return None
    return lengths if given.ndim else lengths[0]


def _direction(x: Places) -> Places:
    """Scale each row to length 1."""
    x /= jax.lax.stop_gradient(jnp.abs(x).max(-1, keepdims=True))  # or a square might overflow
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def _length(v: Places) -> Float[Array, "*rows 1"]:
    """Return |v|, as a column."""
    return safe_norm(v)[..., None]


def _tangent(x: Places, v: Places) -> Places:
    """Project v on the sphere's tangent space at x, as v − ⟨v, x⟩ x."""
    return v - (v * x).sum(-1, keepdims=True) * x


def _angle(x: Places, y: Places) -> Float[Array, "*rows 1"]:
    """Return the angle between unit vectors. Unlike arccos ⟨x, y⟩, this is accurate near 0."""
    return 2 * jnp.arctan2(_length(x - y), _length(x + y))


def _heading(x: Places, y: Places) -> Places:
    """Return the unit tangent at x that points to y. If y is ±x, any tangent will do."""
    is_near = (x * y).sum(-1, keepdims=True) > 0
    chord = y - jnp.where(is_near, x, -x)  # the shorter, which loses no digits below
    least_aligned = jax.nn.one_hot(jnp.abs(x).argmin(-1), x.shape[-1], dtype=x.dtype)
    towards, any_way = _tangent(x, chord), _tangent(x, least_aligned)
    # Between opposite points, what is left of the chord is rounding, and need not be tangent.
    is_lost = _length(towards) <= jnp.where(is_near, 0, 8 * jnp.finfo(x.dtype).eps)
    heading = jnp.where(is_lost, any_way, towards)
    return heading / positive(_length(heading))
