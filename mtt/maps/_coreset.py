"""Applies a trained map to every atom of a huge measure, with a small context in its place."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._util import as_key, check_counts, is_traced, to_jax
from mtt.maps._base import InContextMap, condition, query_width, require_map
from mtt.measure import (
    Measure,
    Points,
    Ragged,
    Strata,
    Weights,
    check_measure,
    sanitised,
    unchecked,
    with_size,
)

Answer = Callable[[Measure, Points], Float[Array | np.ndarray, "m d_out"]]  # (μ, x) ↦ Λ(μ, x)

LARGER = 4  # the context that judges a coreset is so many times its size
_PROBES = 256  # atoms, at which they are compared
_BLOCK = 8192  # queries


class Approximation(NamedTuple):
    """An approximate pushforward, and its atoms' estimated mean distance from the true ones."""

    measure: Measure
    error: float


def push_by_coreset(
    model: InContextMap, mu: Measure, size: int = 1024, *, key: PRNGKeyArray | int | None = None
) -> Approximation:
    """Approximate `model.push(mu)` for a trained model, in time and memory linear in the atoms.

    A coreset μ̃ of `size` weighted atoms stands in for the context, and every atom y of μ moves to
    Λ(μ̃, y). It returns (measure, error), where the error estimates ∫ |Λ(μ̃, y) − Λ(μ, y)| dμ(y).

    μ is cut into cells. The coreset is a random atom of each, or such an atom with its mirror image
    in the cell's mean, or a plain subsample. It is whichever best matches a context of 4 × `size`
    cells, at 256 atoms, and the error is that mismatch. So a rare atom that decides an answer, such
    as a maximum, can be missed by both. If μ itself is no larger than that context, the result is
    exact. It runs on the host, so not under `jit` or `grad`.

    Args:
        model: An in-context map, such as a network, `network.given(c)` or a head's `body`.
        mu: A measure without times.
        size: The number of atoms in the coreset. Time is about proportional to it.
        key: A key or an integer, which decides the draws. The default is 0.

    >>> import numpy as np
    >>> import mtt
    >>> zero, one = np.zeros((1, 1, 1)), np.ones((1, 1, 1))
    >>> add_the_mean = mtt.Attention.from_weights(zero, zero, one, one)
    >>> mu = mtt.Measure(np.linspace(0, 2, 100_000)[:, None])
    >>> nu, error = mtt.push_by_coreset(add_the_mean, mu, 64)
    >>> nu, error < 1e-3
    (Measure(100000 atoms in ℝ¹, mean [2.]), True)
    """
    if isinstance(getattr(model, "body", None), InContextMap) and not isinstance(
        model, InContextMap
    ):
        raise ValueError(
            f"model must be an in-context map, got a {type(model).__name__}. Pass its .body."
        )
    require_map(model, "model")
    if not model.is_pushforward():
        raise ValueError(
            f"push_by_coreset moves each atom as a query, and this {type(model).__name__} also "
            "changes weights, divides atoms or has noise. Pass its .body, or for a flow, use "
            "flow.carry with a sample of μ as the context."
        )
    check_measure(mu)
    check_counts(least=2, size=size)
    key = as_key(0 if key is None else key, "key")
    if is_traced(model, mu, key):
        raise ValueError(
            "push_by_coreset runs on the host, so it cannot be used under jit, vmap or grad. "
            "There, use mtt.compress, or a model with inducing atoms."
        )
    if mu.times is not None:
        raise ValueError(
            f"A coreset has no times, and got {mu}. If the model does not read them, pass "
            "mtt.Measure(mu.points, mu.weights)."
        )
    if mu.size <= LARGER * size:
        return Approximation(model.push(mu), 0.0)

    width = query_width(model, mu.dim)

    def answer(context: Measure, x: Points) -> Array:
        return model(jax.tree.map(to_jax, context), x[:, :width])

    points, weights = np.asarray(sanitised(mu).points), np.asarray(mu.weights)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    context, error = best_coreset(answer, points, weights, size, rng)
    f, _ = condition(model, jax.tree.map(to_jax, context), None)
    images = np.concatenate([_in_one_block(f, x) for x in _blocks(points[:, :width])])
    return Approximation(mu.with_points(images), error)


def _blocks(points: Points) -> list[Points]:
    """Cut the points into blocks of queries."""
    return np.split(points, np.arange(_BLOCK, len(points), _BLOCK))


def _in_one_block(f: Callable[[Points], Array], x: Points) -> Points:
    """Answer a block of queries. A short block is padded, so that one program serves all."""
    return np.asarray(f(np.pad(x, [(0, _BLOCK - len(x)), (0, 0)], "edge")))[: len(x)]


def best_coreset(
    answer: Answer, points: Points, weights: Weights, size: int, rng: np.random.Generator
) -> tuple[Measure, float]:
    """Choose, on the host, the context of `size` atoms with the best answers. Add their error."""
    weights = weights / weights.sum(dtype=float)
    whole = Ragged(np.array([0, len(points)]), points, weights)
    strata = Strata(points, weights)
    candidates = [
        strata.cells(size // 2).mirrored(rng),
        strata.cells(size).members(rng),
        whole.batch(whole.sample(np.array([0]), size, rng))[0],
    ]
    judge = strata.cells(LARGER * size).members(rng)
    probes = points[rng.choice(len(points), _PROBES, p=weights / weights.sum())]

    def like_mu(context: Measure, size: int) -> Measure:
        context = with_size(context, size)
        return unchecked(context.points.astype(points.dtype), context.weights, None)

    candidates = [like_mu(candidate, size) for candidate in candidates]
    expected = np.asarray(answer(like_mu(judge, LARGER * size), probes), float)

    def error_of(candidate: Measure) -> float:
        try:
            misses = np.asarray(answer(candidate, probes), float) - expected
        except ValueError:  # a mirror image may be outside the map's domain
            return np.nan
        return np.linalg.norm(misses, axis=-1).mean()

    errors = [error_of(candidate) for candidate in candidates]
    best = np.argmin(np.nan_to_num(errors, nan=np.inf))
    return candidates[best], float(errors[best])
