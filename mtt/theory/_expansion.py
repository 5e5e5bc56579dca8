"""Finds a low-rank expansion κ(x, y) ≈ Σᵣ aᵣ(x) bᵣ(y), in which aᵣ and bᵣ are polynomials.

The kernel is interpolated at Chebyshev nodes, and the SVD of those values gives the terms. The
degree in each coordinate and the number of terms are raised until the error meets a tolerance.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.polynomial.chebyshev import chebpts1, chebvander

from mtt.theory._sampling import (
    BLOCK,
    Points,
    SampledKernel,
    Table,
    blocks_of,
    covering,
    grid,
    norms,
)

Nodes = tuple[int, ...]  # how many in each coordinate, which is the degree plus 1

_MOST_NODES = 256  # in one coordinate
_MOST_VALUES = 6_000_000  # of the kernel at the nodes; their SVD takes seconds
_CHECKED_VALUES = 2**26
_MOST_CHECKS = 6
_AIM = 0.8  # times the tolerance, on the few trial points, as the full check will find more
_WORST_PAIRS = 8  # the worst pairs, around which a check looks more closely


class Expansion(NamedTuple):
    """The Chebyshev coefficients of aᵣ and bᵣ, for each output."""

    a: Float[np.ndarray, "d_out terms degrees"]  # the last coordinate's degree changes fastest
    b: Float[np.ndarray, "d_out terms degrees"]
    nodes: Nodes

    @property
    def terms(self) -> int:
        """The number of products."""
        return self.a.shape[1]

    def first(self, terms: int) -> "Expansion":
        """Keep only so many of the largest terms."""
        return Expansion(self.a[:, :terms], self.b[:, :terms], self.nodes)

    def left(self, xs: Points) -> Float[np.ndarray, "d_out xs terms"]:
        """Evaluate each aᵣ at the points."""
        return self._basis(xs) @ self.a.swapaxes(1, 2)

    def right(self, ys: Points) -> Float[np.ndarray, "d_out terms ys"]:
        """Evaluate each bᵣ at the points."""
        return self.b @ self._basis(ys).T

    def _basis(self, points: Points) -> Float[np.ndarray, "points degrees"]:
        """Evaluate the products Πₖ Tₙₖ(zₖ), for every choice of the degrees nₖ."""
        basis = np.ones((len(points), 1))
        for z, n in zip(points.T, self.nodes, strict=True):
            products = basis[:, :, None] * chebvander(z, n - 1)[:, None]
            basis = products.reshape(len(points), -1)
        return basis


class WorstPairs(NamedTuple):
    """The pairs (x, y) at which an expansion errs most, worst first."""

    errors: Float[np.ndarray, " pairs"]
    xs: Points
    ys: Points


def _interpolate(kernel: SampledKernel, nodes: Nodes, most_terms: int) -> Expansion:
    """Take aᵣ = √σᵣ uᵣ and bᵣ = √σᵣ vᵣ, from the SVD κ = Σᵣ σᵣ uᵣ vᵣᵀ at the nodes."""
    points = grid([chebpts1(n) for n in nodes])
    u, sigma, vt = np.linalg.svd(kernel(points, points))
    # Both sides get the root of a term's size, as an MLP multiplies like numbers most accurately.
    roots = np.sqrt(sigma[:, :most_terms, None])
    a = roots * u.swapaxes(1, 2)[:, :most_terms]
    b = roots * vt[:, :most_terms]
    return Expansion(_chebyshev_coefficients(a, nodes), _chebyshev_coefficients(b, nodes), nodes)


def _chebyshev_coefficients(
    values: Float[np.ndarray, "d_out terms nodes"], nodes: Nodes
) -> Float[np.ndarray, "d_out terms degrees"]:
    """Return the coefficients of the polynomials that take these values at the nodes."""
    d_out, terms, _ = values.shape
    for n in nodes:  # each step takes the slowest coordinate, and makes it the fastest
        lines = values.reshape(d_out, terms, n, -1)
        vandermonde = chebvander(chebpts1(n), n - 1)
        values = np.tensordot(lines, np.linalg.inv(vandermonde), (2, 1))
    return values.reshape(d_out, terms, -1)


def _tail(expansion: Expansion, axis: int) -> float:
    """Measure a coordinate's two highest degrees. One alone could vanish by symmetry."""
    a, b, nodes = expansion
    d_out, terms, _ = a.shape
    shape = (d_out, terms, math.prod(nodes[:axis]), nodes[axis], -1)
    squares = [(part.reshape(shape)[..., -2:, :] ** 2).sum((2, 3, 4)) for part in (a, b)]
    partners = np.linalg.norm([b, a], axis=-1)
    return float(norms((np.sqrt(squares) * partners).ravel()))


def _finer(expansion: Expansion, error: float) -> Nodes:
    """Add nodes in the coordinates whose highest coefficients are the largest."""
    nodes = list(expansion.nodes)
    tails = np.array([_tail(expansion, axis) for axis in range(len(nodes))])
    # If no tail explains the error, the nodes have missed something, and it could lie anywhere.
    unexplained = tails.max() < error / 100
    for axis, tail in enumerate(tails):
        if unexplained or tail >= tails.max() / 4:
            nodes[axis] += max(nodes[axis] // 3, 1)
    return tuple(nodes)


def _truncation_errors(
    expansion: Expansion, points: Points, truth: Table, aim: float
) -> list[float]:
    """Return max |κ − Σᵣ aᵣ bᵣ| with 1, 2, … terms, up to the first error that meets the aim."""
    a = expansion.left(points)
    b = expansion.right(points)
    residual = truth.copy()
    errors = []
    for r in range(expansion.terms):
        residual -= a[..., r, None] * b[:, None, r]
        errors.append(float(norms(residual).max()))
        if errors[-1] <= aim:
            break
    return errors


def expansions(
    kernel: SampledKernel, tolerance: float, precision: float, most_terms: Callable[[Nodes], int]
) -> Iterator[tuple[Expansion, WorstPairs]]:
    """Yield ever better expansions that seem to meet the tolerance, each with its worst pairs.

    When the limits on size and time end the search, it yields the best that it found. No term is
    added for an error below `precision` times the size of the kernel.
    """
    d = kernel.dim
    d_out = kernel.out_dim
    rng = np.random.default_rng(0)
    trial = covering(rng, 500, d)
    checked = covering(rng, max(math.isqrt(_CHECKED_VALUES // d_out), 1024), d)

    @functools.lru_cache(1)
    def interpolate(nodes: Nodes) -> Expansion:
        return _interpolate(kernel, nodes, max(most_terms(nodes), 1))

    nodes = (1,) * d
    aim = _AIM * tolerance
    best = interpolate(nodes)
    best_error = math.inf
    checks = 0
    while checks < _MOST_CHECKS:
        whole = interpolate(nodes)
        truth = kernel(trial, trial)
        aim = max(aim, precision * np.abs(truth).max())
        errors = _truncation_errors(whole, trial, truth, aim)
        if min(errors) < best_error:
            best = whole.first(int(np.argmin(errors)) + 1)
            best_error = min(errors)

        if errors[-1] <= aim:
            best = whole.first(len(errors))
            found = _largest_errors(kernel, best, checked, rng)
            yield best, found
            # It was not good enough. So its worst points join the trial, and the aim drops.
            trial = np.concatenate([trial, found.xs, found.ys])
            best_error = found.errors[0]
            aim = _AIM * aim
            checks += 1
            continue

        nodes = _finer(whole, min(errors))
        too_many = max(nodes) > _MOST_NODES or d_out * math.prod(nodes) ** 2 > _MOST_VALUES
        if too_many or most_terms(nodes) < 1:
            break
    yield best, _largest_errors(kernel, best, checked, rng)


def _largest_errors(
    kernel: SampledKernel, expansion: Expansion, points: Points, rng: np.random.Generator
) -> WorstPairs:
    """Find the worst pairs among the points, and refine them by a shrinking random search."""

    def worst_pairs(xs: Points, ys: Points) -> WorstPairs:
        """Return the worst of the xs, each with its worst partner among the ys."""
        right = expansion.right(ys)
        errors = []
        partners = []
        for rows in blocks_of(len(xs)):
            misses = norms(kernel(xs[rows], ys) - expansion.left(xs[rows]) @ right)
            errors.append(misses.max(1))
            partners.append(misses.argmax(1))
        errors = np.concatenate(errors)
        partners = np.concatenate(partners)
        worst = np.argsort(-errors)[:_WORST_PAIRS]
        return WorstPairs(errors[worst], xs[worst], ys[partners[worst]])

    def around(centres: Points, radius: float) -> Points:
        moves = radius * rng.uniform(-1, 1, (BLOCK // _WORST_PAIRS, *centres.shape))
        moves[0] = 0
        return (centres + moves).clip(-1, 1).reshape(-1, kernel.dim)

    found = worst_pairs(points, points)
    for radius in np.geomspace(0.5, 1e-4, 24):
        found = worst_pairs(around(found.xs, radius), around(found.ys, radius))
    return found
