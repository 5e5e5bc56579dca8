"""`check_map`: tries the laws of in-context maps, and any symmetry, on random inputs."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from mtt._jax import highest_precision
from mtt._util import check_counts, check_positive, describe, written_in_jax
from mtt.maps import Flow, InContextMap, condition, is_causal, query_width
from mtt.measure import Geometry, Measure
from mtt.testing._symmetry import Name, Symmetry

_ATOMS = 7  # the last is a spare one, so that most cases share one compiled program
_WAVES = 16
_JITTER = 2e-6  # a relative change of the input that stands for the rounding in a map
_MEASURE = "law 1 (the output depends on the measure alone)"
_QUERIES = "law 2 (queries do not see each other)"
_PUSHFORWARD = "law 3 (𝒯(μ) has the atoms Γ(μ, y) and the weights of μ)"
_CAUSALITY = "law 6 (the output at time t depends only on atoms with time ≤ t)"
_PROBABILITY = "the rule that 𝒯(μ) is a probability measure"
_FINITENESS = "the rule that outputs are finite"


@final
class LawError(AssertionError, ValueError):
    """A map breaks a law. The message says which, under what change, and on what input.

    Attributes:
        mu: The measure on which the law fails.
        x: The queries.

    >>> import mtt
    >>> class Unweighted(mtt.Mixer):
    ...     def summarize(self, mu):
    ...         return mu.points.mean(0)
    ...     def answer(self, mean, x, times=None):
    ...         return x - mean
    >>> mtt.testing.check_map(Unweighted(), dim=2)
    Traceback (most recent call last):
    mtt.testing.LawError: Unweighted breaks law 1 (the output depends on the measure alone): ...
    """

    __module__ = "mtt.testing"  # as a traceback shows it

    mu: Measure
    x: Float[np.ndarray, "m d"]


class _Input(NamedTuple):
    """A context and its queries, as arrays on the host."""

    points: np.ndarray
    weights: np.ndarray
    times: np.ndarray | None
    x: np.ndarray
    query_times: np.ndarray | None

    def atoms(self, index: np.ndarray) -> "_Input":
        """Select some of the atoms."""
        times = None if self.times is None else self.times[index]
        return self._replace(points=self.points[index], weights=self.weights[index], times=times)

    def queries(self, index: np.ndarray) -> "_Input":
        """Select some of the queries."""
        times = None if self.query_times is None else self.query_times[index]
        return self._replace(x=self.x[index], query_times=times)


class _Case(NamedTuple):
    """Two arrays that a law says are equal, and the input that gave the first."""

    law: str
    change: str
    input: _Input
    found: ArrayLike
    expected: ArrayLike
    rounding: float = 0.0  # a difference this small counts as none, however small the arrays are


@highest_precision  # or an accelerator's rounding would pass for a broken law
def check_map(
    gamma: InContextMap,
    dim: int,
    *,
    causal: bool | None = None,
    symmetry: Name | None = None,
    moves: bool | None = None,
    vectors: int | None = None,
    geometry: Geometry | None = None,
    domain: tuple[ArrayLike, ArrayLike] = (-1.0, 1.0),
    trials: int = 8,
    tolerance: float = 1e-4,
    seed: int = 0,
) -> None:
    """Try the laws of in-context maps on random inputs, and raise a `LawError` if one fails.

    The output must not change when atoms are permuted or split, or when dead ones are added. Each
    query must be answered on its own. 𝒯(μ) must be the pushforward by Γ(μ, ·). A causal map must
    not see the future. Parameters that are all zero get small random values first, in a copy, as
    a map that starts as the identity would hide its faults.

    If `gamma.is_pushforward()` is false, 𝒯(μ) may have other weights or more atoms. It must then
    be a probability measure that depends on μ alone. With noise the laws hold only in
    distribution, so a flow is tried without its noise.

    Args:
        gamma: The map. It runs under `jax.jit`.
        dim: The dimension of its points.
        causal: Whether to give it times, and to try causality. The default is whether any of its
            parts has a true attribute `causal`.
        symmetry: A symmetry to try too, by moving the places of all atoms and queries together:
            "translation", "orthogonal" for rotations and reflections about the origin, or
            "euclidean" for both. The default is the one that a network of mtt was built with.
        moves: Whether a row of the output begins with a place, which must move along. The default
            is true for a flow and for a residual network.
        vectors: How many vectors come next in that row, which must turn and ignore shifts. All
            else must stay as it is. The default is the map's attribute `vectors`, or 0.
        geometry: Which coordinates are the place, by default as in `gamma.input_geometry()`. If
            it has a period, moving any point by whole periods must change nothing.
        domain: The corners (low, high) of the box from which the points come.
        trials: The number of random inputs.
        tolerance: The largest change, as a share of the largest output, that counts as rounding.
            So does any change that jittering the input's last digits would cause.
        seed: Decides the inputs.

    >>> from flax import nnx
    >>> import mtt
    >>> mtt.testing.check_map(mtt.mixers.Pool(2, rngs=nnx.Rngs(0)), dim=2)
    """
    if not isinstance(gamma, InContextMap):
        raise ValueError(
            f"gamma must be an in-context map, got {describe(gamma)}. Of a head, pass its .body."
        )
    check_counts(dim=dim, trials=trials)
    check_counts(least=0, seed=seed)
    check_positive(tolerance=tolerance)
    if causal is None:
        causal = is_causal(gamma)
    wanted = Symmetry.of(gamma, symmetry, geometry, moves, vectors)
    width = query_width(gamma, dim)
    rng = np.random.default_rng(seed)
    gamma = _without_zeros(_without_noise(gamma), rng)
    for _ in range(trials):
        given = _random_input(dim, causal, domain, rng)
        given = given._replace(x=given.x[:, :width])
        for case in itertools.chain(_cases(gamma, given, rng), _moved(gamma, wanted, given, rng)):
            _judge(gamma, case, tolerance)


def _without_noise(gamma: InContextMap) -> InContextMap:
    def is_noisy(part: object) -> bool:
        return isinstance(part, Flow) and part.noise is not None

    return jax.tree.map(lambda x: x.without_noise() if is_noisy(x) else x, gamma, is_leaf=is_noisy)


def _without_zeros(gamma: InContextMap, rng: np.random.Generator) -> InContextMap:
    """Copy the map, with small random values in place of each parameter that is all zeros."""

    def nonzero(array: Array) -> Array:
        if np.any(array):
            return array
        return jnp.asarray(0.1 * rng.normal(size=jnp.shape(array)), jnp.result_type(array))

    graph, parameters, rest = nnx.split(gamma, nnx.Param, ...)
    return nnx.merge(graph, jax.tree.map(nonzero, parameters), rest)


def _random_input(
    dim: int, causal: bool, domain: tuple[ArrayLike, ArrayLike], rng: np.random.Generator
) -> _Input:
    """Draw a context whose last atom is dead, and queries."""
    low, high = (np.asarray(corner, float) for corner in domain)
    points, x = _short(rng.uniform(low, high, (2, _ATOMS, dim)), high - low)
    weights = rng.integers(1, 10, _ATOMS).astype(float)
    weights[-1] = 0
    if not causal:
        return _Input(points, weights, None, x, None)
    times = rng.permutation(_ATOMS) // 2
    times[0] = 0  # so that every query sees some mass
    return _Input(points, weights, times, x, rng.permutation(_ATOMS) // 2)


def _short(points: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Round points to four digits of their box's shortest side, so that they print well."""
    shortest = np.min(sides, where=sides > 0, initial=1)
    return points.round(4 - int(np.floor(np.log10(shortest))))


def _rounding(gamma: InContextMap, given: _Input, rng: np.random.Generator) -> float:
    """Estimate the map's rounding error, in the units of its output, by jittering its input."""

    def jittered(values: np.ndarray) -> np.ndarray:
        return values * (1 + _JITTER * rng.uniform(-1, 1, values.shape))

    def output() -> Array:
        points, weights, x = map(jittered, (given.points, given.weights, given.x))
        return _apply(gamma, given._replace(points=points, weights=weights, x=x))[0]

    return 2 * float(np.ptp([output() for _ in range(8)], axis=0).max())


@jax.jit
def _apply(gamma: InContextMap, given: _Input) -> tuple[Array, Measure]:
    """Return the map's answers to the queries, and its pushforward."""
    mu = Measure(given.points, given.weights, times=given.times)
    with written_in_jax("A map runs", "fit and evaluate need that too."):
        f, nu = condition(gamma, mu, None)
        return f(given.x, given.query_times), nu


def _cases(gamma: InContextMap, spare: _Input, rng: np.random.Generator) -> Iterator[_Case]:
    """Yield the cases of each law. They compare changes of `spare` with it, less its dead atom."""
    live = np.arange(_ATOMS - 1)
    plain = spare.atoms(live)
    y, nu = _apply(gamma, plain)
    yield _Case(_FINITENESS, "is not finite", plain, np.where(np.isfinite(y), 0, np.nan), 0)
    rounding = _rounding(gamma, plain, rng)

    for change, changed in _same_measures(plain, spare):
        answers, other_nu = _apply(gamma, changed)
        yield _Case(_MEASURE, change, changed, answers, y, rounding)
        if not gamma.is_pushforward():  # or else law 3 ties 𝒯(μ) to the answers
            found, expected = _waves(other_nu, like=nu), _waves(nu, like=nu)
            yield _Case(_MEASURE, f"of push {change}", changed, found, expected)

    for i in range(_ATOMS):
        alone = plain.queries(np.array([i]))
        change = "changes when a query is asked without the others"
        yield _Case(_QUERIES, change, alone, _apply(gamma, alone)[0][0], y[i], rounding)

    yield from _of_the_next_measure(gamma, plain, nu, rounding)
    if plain.times is None or plain.query_times is None:
        return

    now = rng.integers(2)
    later = plain.times > now
    past = plain.query_times <= now
    moved = plain._replace(
        points=np.where(later[:, None], spare.points[-1], plain.points),
        weights=np.where(later, 3 * plain.weights, plain.weights),
    )
    change = f"at times up to {now} changes when later atoms move and gain weight"
    yield _Case(_CAUSALITY, change, moved, _apply(gamma, moved)[0][past], y[past], rounding)


def _same_measures(plain: _Input, spare: _Input) -> Iterator[tuple[str, _Input]]:
    """Yield other ways to write the measure of `plain`, each with the words for its failure."""
    live = np.arange(_ATOMS - 1)
    yield "changes when the atoms are permuted", plain.atoms(np.roll(live, 1)[::-1])
    twins = spare.atoms(np.append(live, 0))
    twins.weights[[0, -1]] *= 0.25, 0.75
    yield "changes when the first atom is split in two", twins
    yield "changes when a dead atom, of weight zero, is added", spare
    for junk in (100 * np.abs(spare.points).max(), np.nan):
        points = np.vstack([plain.points, np.full_like(plain.points[0], junk)])
        change = f"changes when a dead atom, of weight zero, is added at {junk:.3g}"
        yield change, spare._replace(points=points)


def _waves(nu: Measure, like: Measure) -> Float[np.ndarray, " waves"]:
    """Integrate some waves, about as long as `like` is wide. Other measures give other values."""
    points, weights = (np.asarray(x, float) for x in (nu.points, nu.weights))
    reference = np.asarray(like.points, float)[np.asarray(like.weights) > 0]
    widths = np.ptp(reference, axis=0) + 0.01 * np.abs(reference).max(0)
    z = (points[weights != 0] - reference.mean(0)) / np.where(widths > 0, widths, 1)
    rng = np.random.default_rng(0)
    phases = 2 * z @ rng.normal(size=(nu.dim, _WAVES)) / nu.dim**0.5 + rng.uniform(0, 7, _WAVES)
    return weights[weights != 0] @ (2 + np.cos(phases))


def _of_the_next_measure(
    gamma: InContextMap, plain: _Input, nu: Measure, rounding: float
) -> Iterator[_Case]:
    """Yield the cases of law 3. A map that is no pushforward keeps only a part of it."""
    if gamma.is_pushforward() or nu.size == len(plain.points):
        at_atoms = plain._replace(x=plain.points[:, : plain.x.shape[1]], query_times=plain.times)
        images, _ = _apply(gamma, at_atoms)
        points = nu.points if gamma.is_pushforward() else nu.points[:, : images.shape[1]]
        change = "of push is not Γ(μ, ·) at the atoms"
        yield _Case(_PUSHFORWARD, change, at_atoms, points, images, rounding)
        if plain.times is not None:
            kept_times = np.empty(0) if nu.times is None else nu.times
            yield _Case(_PUSHFORWARD, "of push has other times", plain, kept_times, plain.times)
    if gamma.is_pushforward():
        shares = plain.weights / plain.weights.sum()
        yield _Case(_PUSHFORWARD, "of push has other weights", plain, nu.weights, shares)
    else:
        sums = np.array([nu.weights.sum(), np.abs(nu.weights).sum()])
        yield _Case(_PROBABILITY, "of push has weights that are no probabilities", plain, sums, 1)


def _moved(
    gamma: InContextMap, symmetry: Symmetry, given: _Input, rng: np.random.Generator
) -> Iterator[_Case]:
    """Yield a case for each kind of motion that the symmetry has."""
    for motion in symmetry.motions(given.points, rng):
        moved = given._replace(points=motion(given.points), x=motion(given.x))
        before, after = (np.asarray(_apply(gamma, z)[0], float) for z in (given, moved))
        expected = symmetry.on_output(motion, before, after)
        change = f"does not follow when the places are {motion.words} to these"
        yield _Case("its symmetry", change, moved, after, expected, _rounding(gamma, moved, rng))


def _judge(gamma: InContextMap, case: _Case, tolerance: float) -> None:
    """Raise a `LawError` if the two arrays of a case differ by more than rounding."""
    found = np.asarray(case.found, float)
    expected = np.asarray(case.expected, float)
    if expected.ndim and found.shape != expected.shape:
        gap = f"It has the shape {found.shape} in place of {expected.shape}."
    else:
        difference = np.abs(found - expected).max()
        if difference <= max(tolerance * np.abs(expected).max(), case.rounding):
            return
        gap = f"It is off by {difference:.3g}."
    points, weights, times, x, query_times = case.input
    timed = "" if times is None else f", times={times.tolist()}"
    lines = [
        f"{type(gamma).__name__} breaks {case.law}: its output {case.change}. {gap} The input:",
        f"mu = mtt.Measure({points.tolist()}, {weights.tolist()}{timed})",
        f"x = {x.tolist()}",
    ]
    if query_times is not None:
        lines.append(f"times = {query_times.tolist()}")
    error = LawError("\n    ".join(lines))
    error.mu = Measure(points, weights, times=times)
    error.x = x
    raise error
