"""What the two experiments on data assimilation share: the protocol, and the classical filters.

A filter follows a chaotic system from noisy observations of a part of it. It holds an ensemble of
states. In each cycle, the *forecast* runs every member forward, and the *analysis* maps that
ensemble and the new observation to a better one. The protocol is that of Bach, Baptista, Calvello,
Chen and Stuart, "Learning Enhanced Ensemble Filters" (2025).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.axes import Axes

GAP, SUBSTEPS = 0.15, 5  # the time between two observations, and the Runge–Kutta steps in it
REACH = 4  # in deviations of the climate. Members are kept within it, where forecasts are stable.
INFLATIONS = 1.0, 1.02, 1.04, 1.06, 1.08, 1.12, 1.18
RADII = 1, 1.5, 2, 3, 4, 6, 9  # in sites

States = Float[Array, "*batch d"]
Ensemble = Float[Array, "members d"]
Observation = Float[Array, " blocks"]
Analysis = Callable[[Ensemble, Observation, PRNGKeyArray], Ensemble]


class System(NamedTuple):
    """An equation on a ring of blocks of sites. The first site of each block is observed."""

    velocity: Callable[[States], States]
    blocks: int
    sites: int  # in each block
    mean: tuple[float, ...]  # of each site of a block, roughly
    deviation: float  # of a site, roughly

    @property
    def dim(self) -> int:
        """The number of sites in all."""
        return self.blocks * self.sites

    @property
    def climate(self) -> States:
        """The mean of each site."""
        return jnp.tile(jnp.array(self.mean), self.blocks)

    def forecast(self, x: States) -> States:
        """Run states to the time of the next observation."""
        h = GAP / SUBSTEPS

        def step(x: States, _: None) -> tuple[States, None]:
            a = self.velocity(x)
            b = self.velocity(x + h / 2 * a)
            c = self.velocity(x + h / 2 * b)
            d = self.velocity(x + h * c)
            return x + h / 6 * (a + 2 * b + 2 * c + d), None

        return jax.lax.scan(step, x, length=SUBSTEPS)[0]

    def observed(self, x: States) -> Float[Array, "*batch blocks"]:
        """Select the sites that are observed."""
        return x[..., :: self.sites]

    def distances(self) -> Float[np.ndarray, "d blocks"]:
        """Count the sites from each site to each observed one, around the ring."""
        steps = np.abs(np.arange(self.dim)[:, None] - np.arange(0, self.dim, self.sites))
        return np.minimum(steps, self.dim - steps)

    def start(self, key: PRNGKeyArray, members: int) -> tuple[States, Ensemble]:
        """Draw a state on the attractor, and an ensemble that errs from it by a deviation of 1."""
        state_key, ensemble_key = jax.random.split(key)
        x = self.climate + jax.random.normal(state_key, (self.dim,))
        x = jax.lax.fori_loop(0, 200, lambda _, x: self.forecast(x), x)
        return x, x + jax.random.normal(ensemble_key, (members, self.dim))


def cycles(
    system: System, analysis: Analysis, start: tuple[States, Ensemble], keys: PRNGKeyArray
) -> tuple[Float[Array, "cycles d"], Float[Array, "cycles members d"]]:
    """Run a cycle for each key, and return the truth and the ensemble after each."""

    def cycle(state: tuple[States, Ensemble], key: PRNGKeyArray) -> tuple[tuple, tuple]:
        truth, ensemble = map(system.forecast, state)
        noise_key, filter_key = jax.random.split(key)
        y = system.observed(truth) + jax.random.normal(noise_key, (system.blocks,))
        reach = REACH * system.deviation
        ensemble = analysis(ensemble, y, filter_key)
        state = truth, ensemble.clip(system.climate - reach, system.climate + reach)
        return state, state

    return jax.lax.scan(cycle, start, keys)[1]


class Scores(NamedTuple):
    """A filter's figures, as means over the cycles."""

    error: Array  # the RMSE of the ensemble's mean
    relative_error: Array  # that, over the root mean square of the state
    spread: Array  # the ensemble's deviation over its error, which is 1 if it is calibrated


@functools.partial(jax.jit, static_argnames=("system", "members", "runs", "length"))
def scores(
    system: System, analysis: Analysis, members: int, key: PRNGKeyArray, runs: int, length: int
) -> Scores:
    """Score a filter on fresh runs. With one key, every filter meets the same observations."""

    def of_run(key: PRNGKeyArray) -> Array:
        start_key, key = jax.random.split(key)
        start = system.start(start_key, members)
        truth, ensembles = cycles(system, analysis, start, jax.random.split(key, length))
        squares = jnp.square(ensembles.mean(1) - truth).mean(1)
        variance = (1 + 1 / members) * ensembles.var(1, ddof=1).mean()
        size = jnp.sqrt(jnp.square(truth).mean(1)).mean()
        return jnp.array([jnp.sqrt(squares).mean(), size, squares.mean(), variance])

    of_runs = jax.lax.map(of_run, jax.random.split(key, runs), batch_size=8)
    error, size, square, variance = of_runs.mean(0)
    return Scores(error, error / size, jnp.sqrt(variance / square))


def transform_filter(system: System, inflation: float, radius: float = np.inf) -> Analysis:
    """The square-root filter (ETKF), or with a radius its local form (LETKF; Hunt et al., 2007).

    Each site is analysed on its own, and an observation counts less the farther away it is.
    """
    taper = _gaspari_cohn(system.distances() / radius)
    return Partial(_transform_of(system), jnp.float32(inflation), jnp.asarray(taper, "float32"))


@functools.cache  # so that every setting runs one compiled program
def _transform_of(system: System) -> Callable[..., Ensemble]:
    def analysis(inflation: Array, taper: Array, x: Ensemble, y: Array, key: Array) -> Ensemble:
        members, mean = len(x), x.mean(0)
        anomalies = x - mean
        innovation = y - system.observed(mean)

        def of_site(anomaly: Array, taper: Array) -> Array:
            """Return the members' moves from the mean, worked out among the observations."""
            seen = system.observed(anomalies) * jnp.sqrt(taper / (members - 1))
            variances, axes = jnp.linalg.eigh(seen.T @ seen)
            covariances = anomaly @ seen @ axes
            shift = covariances / (1 + variances) @ (axes.T @ (jnp.sqrt(taper) * innovation))
            root = jnp.sqrt(1 + variances)
            shrunk = anomaly - seen @ axes @ (covariances / (root * (1 + root)))
            return shift / np.sqrt(members - 1) + inflation * shrunk

        moves = jax.vmap(of_site, (1, 0), 1)(anomalies, taper)
        return mean + _rotated(moves, key)

    return analysis


def _rotated(x: Ensemble, key: PRNGKeyArray) -> Ensemble:
    """Mix the members at random, with the same mean and covariance. That dissolves outliers."""
    centred = np.linalg.svd(np.ones((1, len(x))))[2][1:]  # a basis of the rows that sum to 0
    return x.mean(0) + centred.T @ jax.random.orthogonal(key, len(x) - 1) @ centred @ x


def _gaspari_cohn(distances: np.ndarray) -> np.ndarray:
    """The usual taper. It is close to a Gaussian of deviation 1, and 0 beyond 3.64."""
    r = np.clip(distances / 1.82, 1e-9, 2)
    near = np.polyval([-1 / 4, 1 / 2, 5 / 8, -5 / 3, 0, 1], r)
    far = np.polyval([1 / 12, -1 / 2, 5 / 8, 5 / 3, -5, 4], r) - 2 / (3 * r)
    return np.where(r <= 1, near, far).clip(0)


def tuned_transform_filter(system: System, members: int, runs: int, length: int) -> Analysis:
    """Choose the radius, then the inflation, and the radius again, on runs of their own."""

    @functools.cache
    def error(inflation: float, radius: float) -> float:
        analysis = transform_filter(system, inflation, radius)
        found = scores(system, analysis, members, jax.random.key(2**29), runs, length).error
        return float(np.nan_to_num(found, nan=np.inf))

    radii = RADII if system.blocks > 1 else (np.inf,)
    radius = min(radii, key=lambda radius: error(1.08, radius))
    inflation = min(INFLATIONS, key=lambda inflation: error(inflation, radius))
    near = [other for other in radii if radius / 1.6 <= other <= radius * 1.6]
    return transform_filter(system, inflation, min(near, key=lambda x: error(inflation, x)))


def draw_run(ax: Axes, system: System, analysis: Analysis, site: int, key: PRNGKeyArray) -> None:
    """Show how ten members follow one site."""
    keys = jax.random.split(jax.random.fold_in(key, 1), 200)
    truth, ensembles = (x[-80:] for x in cycles(system, analysis, system.start(key, 10), keys))
    times = GAP * np.arange(len(truth))
    ax.plot(times, ensembles[..., site], color="C3", alpha=0.3, lw=0.8)
    ax.plot(times, truth[:, site], color="black", lw=1)
    ax.set(xlabel="time")
