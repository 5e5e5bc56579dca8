"""Lemma 2 as two algorithms: tell measures apart by their transforms, and invert a transform.

Both run on the host and in float64, because the transform is badly conditioned.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._util import (
    as_key,
    check_counts,
    check_finite,
    check_positive,
    is_traced,
    real_array,
)
from mtt.maps import as_context
from mtt.measure import Measure
from mtt.tasks import generator_for
from mtt.theory._laplace import transform

_Atoms = Float[np.ndarray, "atoms d+1"]  # each one's point, and then its log weight
_Unknowns = Float[np.ndarray, " unknowns"]  # the same, flat
_Directions = Float[np.ndarray, "count d"]
_PerProbe = Float[np.ndarray, " count"]

_PROBES = 256  # in each round of `separate`
_RADII = [10.0] * 4 + [0.7**i for i in range(20)]  # the first rounds explore, and the rest close in


class Probe(NamedTuple):
    """The probe that `separate` found: a unit vector `a`, a number `c`, and the `gap` there.

    >>> import mtt
    >>> probe = mtt.theory.separate(mtt.Measure([[0]]), mtt.Measure([[2]]))
    >>> round(probe.gap, 3)
    2.0
    """

    a: Float[Array, " d"]
    c: float
    gap: float


def separate(mu: Measure, nu: Measure, *, seed: int | PRNGKeyArray = 0) -> Probe:
    """Find a probe at which the transforms of two measures differ.

    By Lemma 2, two different measures always have such a probe, so one attention head can tell them
    apart. A random search maximises the gap |L(μ)(a, c) − L(ν)(a, c)|, where L is `laplace`.

    Args:
        mu: A measure.
        nu: A measure on the same space.
        seed: An integer or a key, for the search.

    Returns:
        A named tuple `(a, c, gap)`.

    Raises:
        ValueError: If the measures are equal up to rounding.

    >>> import mtt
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
    diameter = float(np.linalg.norm(np.ptp(support, axis=0))) or 1.0

    def gaps(a: _Directions, c: _PerProbe) -> _PerProbe:
        """Return |L(μ)(a, c) − L(ν)(a, c)| at each probe."""
        with jax.enable_x64():
            first, second = (np.asarray(_in_batches(y - support[0], w, a, c)) for y, w in atoms)
        return np.abs(first - second)

    probe = _random_search(gaps, mu.dim, diameter, generator_for(as_key(seed)))

    # Rounding the weights by a factor of 1 ± ε moves the transform by up to ε × the diameter.
    rounding = max(8 * jnp.finfo(m.weights.dtype).eps for m in pair)
    gap = probe.gap
    if gap <= max(float(rounding), 1e-13) * diameter:
        raise ValueError(
            f"No probe separates {mu} from {nu}. The largest gap is {gap:.1e}, so they are equal "
            f"as far as the search can tell from rounding, at their diameter of {diameter:.1e}."
        )
    return probe


def _random_search(
    gaps: Callable[[_Directions, _PerProbe], _PerProbe],
    dim: int,
    diameter: float,
    rng: np.random.Generator,
) -> Probe:
    """Maximise the gap over a and t, where c = sinh(t) / diameter covers every scale."""
    reach = np.arcsinh(1e4)
    a = np.zeros(dim)
    t = 0.0
    gap = -1.0
    for radius in _RADII:
        directions = a + radius * rng.normal(size=(_PROBES, dim))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        ts = np.clip(t + radius * rng.uniform(-1, 1, _PROBES), -reach, reach)
        found = gaps(directions, np.sinh(ts) / diameter)
        best = found.argmax()
        if found[best] > gap:
            a = directions[best]
            t = ts[best]
            gap = found[best]
    return Probe(jnp.asarray(a), float(np.sinh(t) / diameter), float(gap))


@jax.jit
def _in_batches(
    points: Float[Array, "n d"],
    weights: Float[Array, " n"],
    a: Float[Array, "count d"],
    c: Float[Array, " count"],
) -> Float[Array, " count"]:
    """Evaluate the transform a few probes at a time, so that memory is linear in the atoms."""

    def at(probe: tuple[Float[Array, " d"], Float[Array, ""]]) -> Float[Array, ""]:
        a, c = probe
        return transform(points, weights, a, c)

    return jax.lax.map(at, (a, c), batch_size=16)


class Recovered(NamedTuple):
    """The `measure` that `recover` found, and the root-mean-square `residual` of its transform.

    >>> import mtt
    >>> a, c = mtt.theory.random_probes(0, dim=1)
    >>> values = mtt.theory.laplace(mtt.Measure([[0.5]]), a, c)
    >>> found = mtt.theory.recover(a, c, values, atoms=1)
    >>> print(f"{found.measure.mean().item():.3f} {found.residual:.3f}")
    0.500 0.000
    """

    measure: Measure
    residual: float


def recover(
    a: ArrayLike,
    c: ArrayLike,
    values: ArrayLike,
    atoms: int,
    *,
    tolerance: float | None = None,
    tries: int = 100,
    seed: int | PRNGKeyArray = 0,
) -> Recovered:
    """Recover a measure from values of its transform `laplace`.

    It fits the points and the weights by least squares, from several starts. This shows in practice
    what Lemma 2 says: the outputs of scalar attention heads determine the measure.

    Args:
        a: The probes' directions, (count, d).
        c: The probes' sharpnesses, (count,).
        values: L(μ)(a, c), (count,).
        atoms: The number of atoms to look for.
        tolerance: The largest root-mean-square residual to accept, such as the noise in `values`.
            The default allows for their rounding. With `math.inf`, the best fit is returned.
        tries: The largest number of starts. The search ends once the residual is only rounding.
        seed: An integer or a key, which draws the starts.

    Returns:
        A named tuple `(measure, residual)`. The measure's heaviest atom comes first.

    Raises:
        ValueError: If no measure that it finds is within the tolerance.

    >>> import jax
    >>> import numpy as np
    >>> import mtt
    >>> a, c = mtt.theory.random_probes(jax.random.key(0), dim=1)
    >>> values = mtt.theory.laplace(mtt.Measure([[-0.5], [0.25]], [1, 3]), a, c)
    >>> mu, residual = mtt.theory.recover(a, c, values, atoms=2)
    >>> print(np.array(mu.points[:, 0]).round(3), np.array(mu.weights).round(3))
    [ 0.25 -0.5 ] [0.75 0.25]
    """
    from scipy.optimize import least_squares  # here, because it is slow to import

    check_counts(atoms=atoms, tries=tries)
    if tolerance not in (None, math.inf):
        check_positive(tolerance=tolerance)
    problem = _Problem.of(a, c, values, atoms)
    tolerance = problem.tolerance if tolerance is None else tolerance
    rng = generator_for(as_key(seed))
    best = np.empty(0)
    best_residual = np.inf
    for attempt in range(tries):
        start = _random_atoms(rng, atoms, problem.dim)
        if attempt % 4:
            start = _redraw_one(rng, best, start)
        fit = least_squares(
            problem.residuals,
            start.ravel(),
            jac=problem.jacobian,  # pyright: ignore[reportArgumentType]
            ftol=1e-15,
            xtol=1e-15,
            gtol=1e-15,
            max_nfev=300,
        )
        residual = np.sqrt(np.mean(fit.fun**2))
        if residual < best_residual:
            best = fit.x.reshape(atoms, -1)
            best_residual = residual
        if best_residual <= problem.noise:
            break
    residual = float(best_residual * problem.scale)
    if residual > tolerance:
        raise ValueError(
            f"With atoms={atoms}, the best fit misses the values by {residual:.2g}, and the "
            f"tolerance is {tolerance:.2g}. Raise atoms or tries. If the values are noisy, pass "
            "their error as tolerance=."
        )
    return Recovered(problem.measure(best), residual)


def _random_atoms(rng: np.random.Generator, atoms: int, dim: int) -> _Atoms:
    """Draw Gaussian points of equal weight."""
    return np.c_[rng.normal(size=(atoms, dim)), np.zeros(atoms)]


def _redraw_one(rng: np.random.Generator, best: _Atoms, fresh: _Atoms) -> _Atoms:
    """Replace one atom by a fresh one near another, as a local minimum has most atoms right."""
    start = fresh.copy()
    start[1:] = rng.permutation(best)[1:]
    start[1:, -1] = (start[1:, -1] - best[:, -1].max()).clip(-4)
    neighbour = best[rng.integers(len(best)), :-1]
    start[0, :-1] = start[0, :-1] / 4 + neighbour
    return start


class _Tilted(NamedTuple):
    """For each probe: the features z = ⟨a, y⟩, the weights p ∝ exp(cz) w, and L = Σ p z."""

    z: Float[np.ndarray, "count atoms"]
    p: Float[np.ndarray, "count atoms"]
    mean: _PerProbe


class _Problem(NamedTuple):
    """The least squares for each atom's point and log weight, in units of the measure's spread."""

    a: Float[np.ndarray, "count d"]
    c: Float[np.ndarray, " count"]
    values: Float[np.ndarray, " count"]
    centre: Float[np.ndarray, " d"]
    scale: float
    noise: float
    tolerance: float  # the default, in the user's units

    @staticmethod
    def of(a: ArrayLike, c: ArrayLike, values: ArrayLike, atoms: int) -> "_Problem":
        """Check the arguments of `recover`, and centre and rescale them."""
        a = real_array(a, "a")
        c = real_array(c, "c")
        values = real_array(values, "values")
        if is_traced(a, c, values):
            raise ValueError("recover runs on the host, so call it outside jit, vmap and grad.")
        a, c, y = (np.asarray(array, float) for array in (a, c, values))
        if a.ndim != 2 or not c.shape == y.shape == a.shape[:1]:
            raise ValueError(
                "a must have shape (count, d), and c and values (count,), "
                f"got {a.shape}, {c.shape} and {y.shape}."
            )
        check_finite(a=a, c=c, values=y)
        count, dim = a.shape
        unknowns = atoms * (dim + 1) - 1
        if count < unknowns:
            raise ValueError(f"{atoms} atoms need at least {unknowns} probes, got {count}.")
        centre, _, rank, _ = np.linalg.lstsq(a, y)
        if rank < dim:
            raise ValueError(f"The rows of a must span all {dim} dimensions, got {rank}.")

        dtype = values.dtype if jnp.issubdtype(values.dtype, jnp.floating) else np.float64
        eps = float(jnp.finfo(dtype).eps)
        noise = eps * (np.abs(y).max() or 1)
        centred = y - a @ centre
        scale = max(np.linalg.norm(centred) / np.linalg.norm(a), noise)
        return _Problem(
            a=a,
            c=c * scale,
            values=centred / scale,
            centre=centre,
            scale=scale,
            noise=2 * noise / scale,
            tolerance=max(32 * noise, eps ** (2 / 3) * scale),
        )

    @property
    def dim(self) -> int:
        return self.a.shape[1]

    def measure(self, atoms: _Atoms) -> Measure:
        """Return the measure in the user's units, with its heaviest atom first."""
        atoms = atoms[np.argsort(-atoms[:, -1])]
        points = self.centre + self.scale * atoms[:, :-1]
        log_weights = atoms[:, -1]
        return Measure(points, np.exp(log_weights - log_weights[0]))

    def _tilt(self, unknowns: _Unknowns) -> _Tilted:
        atoms = unknowns.reshape(-1, self.dim + 1)
        z = self.a @ atoms[:, :-1].T
        logits = self.c[:, None] * z + atoms[:, -1]
        p = np.exp(logits - logits.max(1, keepdims=True))
        p /= p.sum(1, keepdims=True)
        return _Tilted(z, p, mean=(p * z).sum(1))

    def residuals(self, unknowns: _Unknowns) -> _PerProbe:
        """Return L(μ)(a, c) − values."""
        return self._tilt(unknowns).mean - self.values

    def jacobian(self, unknowns: _Unknowns) -> Float[np.ndarray, "count unknowns"]:
        """Return ∂L/∂ log wⱼ = pⱼ (zⱼ − L), and ∂L/∂yⱼ = (pⱼ + c ∂L/∂ log wⱼ) a."""
        z, p, mean = self._tilt(unknowns)
        by_logit = p * (z - mean[:, None])
        by_point = (p + self.c[:, None] * by_logit)[..., None] * self.a[:, None]
        return np.concatenate([by_point, by_logit[..., None]], -1).reshape(len(z), -1)
