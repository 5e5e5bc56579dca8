"""Lemma 2, constructively: the transform tells measures apart, and gives a measure back.

Both searches run on the host and in float64, because the transform is badly conditioned.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._util.checks import as_key, check_counts, check_finite, is_traced, real_array
from mtt.maps._base import as_context
from mtt.measure import Measure
from mtt.theory._laplace import transform

_PROBES = 256  # in each round of `separate`
_ROUNDS = 24


def _generator(seed: int | PRNGKeyArray) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(as_key(seed))))


class Probe(NamedTuple):
    """A unit vector `a` and a number `c`, at which two transforms differ by `gap`."""

    a: Float[Array, " d"]
    c: float
    gap: float


def separate(mu: Measure, nu: Measure, *, seed: int | PRNGKeyArray = 0) -> Probe:
    """Find a probe at which L(μ) and L(ν) differ, by as much as a random search can find.

    Measures that are equal up to rounding have no such probe, and raise a `ValueError`.

    Args:
        mu: A measure.
        nu: A measure on the same space.
        seed: An integer or a key, which decides the search.

    >>> narrow, wide = mtt.Measure([[-1], [1]]), mtt.Measure([[-3], [0], [3]], [1, 16, 1])
    >>> round(mtt.theory.separate(narrow, wide).gap, 1)  # though three moments agree
    2.0
    """
    pair = as_context(mu), as_context(nu)
    if mu.dim != nu.dim:
        raise ValueError(f"The measures must share a dimension, got {mu} and {nu}.")
    if is_traced(pair):
        raise ValueError("separate runs on the host, so call it outside jit, vmap and grad.")
    atoms = [(np.asarray(m.points, float), np.asarray(m.weights, float)) for m in pair]
    support = np.concatenate([points[weights > 0] for points, weights in atoms])
    check_finite(points=support)
    diameter = np.linalg.norm(np.ptp(support, axis=0)) or 1.0

    def gaps(a: np.ndarray, c: np.ndarray) -> np.ndarray:
        with jax.enable_x64():
            first, second = (np.asarray(_in_batches(y - support[0], w, a, c)) for y, w in atoms)
        return np.abs(first - second)

    # c = sinh(t) / diameter covers every scale. The first rounds explore, and the rest close in.
    rng, reach = _generator(seed), np.arcsinh(1e4)
    a, t, gap = np.zeros(mu.dim), 0.0, -1.0
    for radius in [10.0] * 4 + [0.7**i for i in range(_ROUNDS - 4)]:
        directions = a + radius * rng.normal(size=(_PROBES, mu.dim))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        ts = np.clip(t + radius * rng.uniform(-1, 1, _PROBES), -reach, reach)
        found = gaps(directions, np.sinh(ts) / diameter)
        if found[best := found.argmax()] > gap:
            a, t, gap = directions[best], ts[best], found[best]

    # Rounding the weights by a factor of 1 ± ε moves the transform by up to ε × the diameter.
    rounding = max(8 * jnp.finfo(m.weights.dtype).eps for m in pair)
    if gap <= max(float(rounding), 1e-13) * diameter:
        raise ValueError(
            f"No probe separates {mu} from {nu}. The largest gap is {gap:.1e}, so they are equal "
            f"as far as the search can tell from rounding, at their diameter of {diameter:.1e}."
        )
    return Probe(jnp.asarray(a), float(np.sinh(t) / diameter), float(gap))


@jax.jit
def _in_batches(points: Array, weights: Array, a: Array, c: Array) -> Array:
    """The transform, a few probes at a time, so that memory is linear in the atoms."""
    return jax.lax.map(lambda probe: transform(points, weights, *probe), (a, c), batch_size=16)


class Recovered(NamedTuple):
    """A `measure`, whose transform misses the given values by a root-mean-square `residual`."""

    measure: Measure
    residual: float


def recover(
    a: ArrayLike,
    c: ArrayLike,
    values: ArrayLike,
    atoms: int,
    *,
    tries: int = 100,
    seed: int | PRNGKeyArray = 0,
) -> Recovered:
    """Find a measure from its transform, by least squares on its points and weights.

    A residual above the rounding of `values` means that the measure has more atoms, or that every
    try ended in a local minimum.

    Args:
        a: The probes' directions, (count, d).
        c: Their numbers, (count,).
        values: L(μ)(a, c), (count,).
        atoms: How many atoms to look for.
        tries: The most starts. The search ends once the residual is down to rounding.
        seed: An integer or a key, which decides the starts.

    >>> a, c = mtt.theory.random_probes(jax.random.key(0), dim=1)
    >>> values = mtt.theory.laplace(mtt.Measure([[-0.5], [0.25]], [1, 3]), a, c)
    >>> mu, residual = mtt.theory.recover(a, c, values, atoms=2)
    >>> print(np.array(mu.points[:, 0]).round(3), np.array(mu.weights).round(3))
    [ 0.25 -0.5 ] [0.75 0.25]
    """
    from scipy.optimize import least_squares  # here, because it is slow to import

    check_counts(atoms=atoms, tries=tries)
    problem = _Problem.of(a, c, values, atoms)
    rng = _generator(seed)
    settings: dict[str, Any] = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    settings |= {"jac": problem.jacobian, "max_nfev": 300}
    best, least = np.empty(0), np.inf
    for attempt in range(tries):
        start = np.c_[rng.normal(size=(atoms, problem.a.shape[1])), np.zeros(atoms)]
        if attempt % 4:  # a local minimum has most atoms right, so draw just one again
            start[1:] = rng.permutation(best)[1:]
            start[1:, -1] = (start[1:, -1] - best[:, -1].max()).clip(-4)
            start[0, :-1] = start[0, :-1] / 4 + best[rng.integers(atoms), :-1]
        fit = least_squares(problem.residuals, start.ravel(), **settings)
        if (residual := np.sqrt(np.mean(fit.fun**2))) < least:
            best, least = fit.x.reshape(atoms, -1), residual
        if least <= problem.noise:
            break
    best = best[np.argsort(-best[:, -1])]
    points = problem.centre + problem.scale * best[:, :-1]
    mu = Measure(points, np.exp(best[:, -1] - best[0, -1]))
    return Recovered(mu, float(least * problem.scale))


class _Problem(NamedTuple):
    """The least squares for (point, log weight) of each atom, in units of the measure's spread."""

    a: Float[np.ndarray, "count d"]
    c: Float[np.ndarray, " count"]
    values: Float[np.ndarray, " count"]
    centre: Float[np.ndarray, " d"]
    scale: float
    noise: float

    @staticmethod
    def of(a: ArrayLike, c: ArrayLike, values: ArrayLike, atoms: int) -> "_Problem":
        given = real_array(a, "a"), real_array(c, "c"), real_array(values, "values")
        if is_traced(given):
            raise ValueError("recover runs on the host, so call it outside jit, vmap and grad.")
        a, c, y = (np.asarray(array, float) for array in given)
        if a.ndim != 2 or not c.shape == y.shape == a.shape[:1]:
            raise ValueError(
                "a must have shape (count, d), and c and values (count,), "
                f"got {a.shape}, {c.shape} and {y.shape}."
            )
        check_finite(a=a, c=c, values=y)
        if len(a) < (unknowns := atoms * (a.shape[1] + 1) - 1):
            raise ValueError(f"{atoms} atoms need at least {unknowns} probes, got {len(a)}.")
        centre, _, rank, _ = np.linalg.lstsq(a, y)
        if rank < a.shape[1]:
            raise ValueError(f"The rows of a must span all {a.shape[1]} dimensions, got {rank}.")
        eps = jnp.finfo(given[2].dtype if jnp.issubdtype(given[2].dtype, jnp.floating) else "d").eps
        noise = float(eps) * (np.abs(y).max() or 1)
        scale = max(np.linalg.norm(y - a @ centre) / np.linalg.norm(a), noise)
        return _Problem(a, c * scale, (y - a @ centre) / scale, centre, scale, 2 * noise / scale)

    def _attend(self, unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        atoms = unknowns.reshape(-1, self.a.shape[1] + 1)
        z = self.a @ atoms[:, :-1].T
        logits = self.c[:, None] * z + atoms[:, -1]
        p = np.exp(logits - logits.max(1, keepdims=True))
        p /= p.sum(1, keepdims=True)
        return z, p, (p * z).sum(1)

    def residuals(self, unknowns: np.ndarray) -> np.ndarray:
        return self._attend(unknowns)[2] - self.values

    def jacobian(self, unknowns: np.ndarray) -> np.ndarray:
        z, p, mean = self._attend(unknowns)
        by_logit = p * (z - mean[:, None])
        by_point = (p + self.c[:, None] * by_logit)[..., None] * self.a[:, None]
        return np.concatenate([by_point, by_logit[..., None]], -1).reshape(len(z), -1)
