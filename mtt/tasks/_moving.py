"""`Moving`: a sampler of contexts that change Lipschitz-continuously in time."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from mtt._util import accepts, check_counts, check_motion, describe
from mtt.measure import Measure, sanitised, unchecked
from mtt.tasks._example import Example, as_queries
from mtt.tasks._exploring import corners
from mtt.tasks._functions import check_function

Drawn = Measure | tuple[Measure, ArrayLike | Measure] | Example

_TURNING = 6.0  # the largest angular frequency of a track, so that it turns back twice at most


@final
@dataclass(frozen=True)
class Moving:
    """A sampler for causal models, which sets another sampler's measures in motion.

    Some of the atoms become *tracks*, which keep their weights and move on smooth random paths.
    The context holds every track at each of several random times in [0, 1], the first of which is
    0. It has as many atoms as the sampler's measure, and ranges from one track at many times to
    many tracks at two times. Each context meets the assumptions of Theorem 2 exactly:

        W₂(μ(·|s), μ(·|t)) ≤ C |s − t|        μ(time = 0) ≥ σ

    The queries are the sampler's, with uniformly random times, as a `Measure`.

    Args:
        sampler: A sampler as for `mtt.Task`, whose examples have no y. If it has a `domain`, the
            tracks stay inside that.
        speed: The Lipschitz constant C.
        start_mass: The least mass σ at time 0.
        fewest_tracks: The least number of tracks, if the sampler has so many atoms. With too few,
            the early past is nearly a Dirac mass, near which `Whiten` and `Standardize` are
            unbounded. Use about 8 for those.

    >>> import jax
    >>> import mtt
    >>> mu, x = mtt.tasks.Moving(mtt.tasks.GaussianMixtures(dim=2))(jax.random.key(0), n=100)
    >>> mu.times.shape, x.times.shape
    ((100,), (32,))
    """

    sampler: Callable[..., Drawn]
    _: KW_ONLY
    speed: float = 1.0
    start_mass: float = 0.1
    fewest_tracks: int = 1

    def __post_init__(self) -> None:
        check_function(self.sampler, "sampler", "a key", "UniformBoxes")
        check_motion(self.speed, self.start_mass)
        check_counts(fewest_tracks=self.fewest_tracks)
        if self.speed == float("inf"):
            raise ValueError("A sampler needs a finite speed, got inf.")

    @property
    def domain(self) -> tuple[ArrayLike, ArrayLike] | None:
        """The sampler's domain, if it has one."""
        return getattr(self.sampler, "domain", None)

    def __call__(self, key: PRNGKeyArray, n: int | None = None) -> Drawn:
        """Return the sampler's result with times. Given n, the measure has exactly n atoms."""
        sampler_key, measure_key, query_key = jax.random.split(key, 3)
        size = {"n": n} if n is not None and accepts(self.sampler, "n") else {}
        match self.sampler(sampler_key, **size):
            case Measure() as mu:
                return self._in_motion(mu, measure_key, n)
            case (Measure() as mu, x):
                return self._in_motion(mu, measure_key, n), _timed(x, mu.dim, query_key)
            case Example(mu, x, None, given):
                x = None if x is None else _timed(x, mu.dim, query_key)
                return Example(self._in_motion(mu, measure_key, n), x, given=given)
            case drawn:
                raise ValueError(
                    "sampler must return (mu, x), mu or an mtt.Example that has no y, "
                    f"got {describe(drawn)}."
                )

    def _in_motion(self, mu: Measure, key: PRNGKeyArray, n: int | None) -> Measure:
        """Choose the tracks, and give each an atom in every frame, that is, at every time."""
        mu = sanitised(mu)
        live = jnp.count_nonzero(mu.weights)
        count, size = (live, mu.size) if n is None else (n, n)
        check_counts(n=size)
        keys = jax.random.split(key, 3)
        tracks_draw, start_draw = jax.random.uniform(keys[0], (2,))
        fewest = jnp.minimum(self.fewest_tracks, jnp.minimum(count, live))
        most = jnp.clip(count // 2, fewest, live)
        tracks = (fewest * ((most + 1) / fewest) ** tracks_draw).astype(int).clip(fewest, most)
        frames = count // tracks

        # Atoms that are left over split those of the last frame.
        index = jnp.arange(size)
        track = index % tracks
        frame = jnp.minimum(index // tracks, frames - 1)
        is_split = (frame == frames - 1) & (track < count % tracks)
        start = self.start_mass + (1 - self.start_mass) * start_draw**3
        frame_weights = (1 - start) / frames + start * (frame == 0)
        source = jnp.argsort(mu.weights == 0)[track]  # the live atoms come first
        weights = (index < count) * mu.weights[source] * frame_weights / (1 + is_split)

        times = jax.random.uniform(keys[1], (size,)).at[0].set(0)[frame]
        points = mu.points[source] + self.speed * _displacement(keys[2], track, times, mu.dim)
        if self.domain is not None:
            points = points.clip(*corners(self.domain, mu))
        return Measure(points, weights, times=times)


def _timed(x: ArrayLike | Measure, dim: int, key: PRNGKeyArray) -> Measure:
    """Give each query a uniformly random time."""
    queries = as_queries(x, dim)
    return unchecked(queries.points, queries.weights, jax.random.uniform(key, (queries.size,)))


def _displacement(
    key: PRNGKeyArray, track: Int[Array, " n"], times: Float[Array, " n"], dim: int
) -> Float[Array, "n d"]:
    """Blend a path that all tracks share with each track's own. The speed is at most 1."""
    keys = jax.random.split(key, 3)
    paths = len(track) + 1
    directions = jax.random.normal(keys[0], (paths, dim))
    directions /= jnp.linalg.norm(directions, axis=1, keepdims=True)
    turning, phase = jax.random.uniform(keys[1], (2, paths))
    shared = jax.random.uniform(keys[2])

    def along(path: Int[Array, " n"]) -> Float[Array, "n d"]:
        """Return ∫ cos(ωt + φ) dt from time 0, along the path's direction."""
        half_turn = _TURNING * turning[path] * times / 2
        heading = jnp.cos(half_turn + 2 * jnp.pi * phase[path])
        return (times * jnp.sinc(half_turn / jnp.pi) * heading)[:, None] * directions[path]

    return shared * along(jnp.zeros_like(track)) + (1 - shared) * along(track + 1)
