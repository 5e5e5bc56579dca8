"""κ(x, y) ≈ Σᵣ aᵣ(x) bᵣ(y), with polynomials aᵣ and bᵣ, and as few terms as a tolerance allows.

The kernel is interpolated at Chebyshev nodes, and the SVD of those values gives the terms. The
search here raises the degree of each coordinate and the number of terms until a check passes.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.polynomial.chebyshev import chebpts1, chebvander

from mtt.theory._sampling import Peaks, Points, Sampled, covering, grid, lengths, peaks

Nodes = tuple[int, ...]  # how many in each coordinate, which is the degree plus 1

_MOST_NODES = 256  # in one coordinate
_MOST_VALUES = 6_000_000  # of the kernel at the nodes; their SVD takes seconds
_CHECKED_VALUES = 2**26
_MOST_CHECKS = 6
_AIM = 0.8  # of the tolerance on the few trial points, as the full check will find more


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
        """The largest terms alone."""
        return Expansion(self.a[:, :terms], self.b[:, :terms], self.nodes)

    def left(self, xs: Points) -> Float[np.ndarray, "d_out xs terms"]:
        """aᵣ(x)."""
        return self._basis(xs) @ self.a.swapaxes(1, 2)

    def right(self, ys: Points) -> Float[np.ndarray, "d_out terms ys"]:
        """bᵣ(y)."""
        return self.b @ self._basis(ys).T

    def _basis(self, points: Points) -> Float[np.ndarray, "points degrees"]:
        basis = np.ones((len(points), 1))
        for z, n in zip(points.T, self.nodes, strict=True):
            basis = (basis[:, :, None] * chebvander(z, n - 1)[:, None]).reshape(len(points), -1)
        return basis


def _interpolate(kernel: Sampled, nodes: Nodes, most_terms: int) -> Expansion:
    points = grid([chebpts1(n) for n in nodes])
    left, sizes, right = np.linalg.svd(kernel(points, points))
    # Both sides get the root of a term's size, as an MLP multiplies like numbers most accurately.
    roots = np.sqrt(sizes[:, :most_terms, None])

    def coefficients(vectors: np.ndarray) -> np.ndarray:
        values = roots * vectors[:, :most_terms]
        for n in nodes:  # each step takes the slowest coordinate, and makes it the fastest
            lines = values.reshape(*roots.shape[:2], n, -1)
            values = np.tensordot(lines, np.linalg.inv(chebvander(chebpts1(n), n - 1)), (2, 1))
        return values.reshape(*roots.shape[:2], -1)

    return Expansion(coefficients(left.swapaxes(1, 2)), coefficients(right), nodes)


def _finer(expansion: Expansion, error: float) -> Nodes:
    """More nodes in the coordinates whose last coefficients are the largest."""
    a, b, nodes = expansion

    def tail(axis: int) -> float:
        shape = *a.shape[:2], math.prod(nodes[:axis]), nodes[axis], -1
        # The last two, as every other one may vanish.
        ends = [(part.reshape(shape)[..., -2:, :] ** 2).sum((2, 3, 4)) for part in (a, b)]
        return float(lengths((np.sqrt(ends) * np.linalg.norm([b, a], axis=-1)).ravel()))

    tails = np.array([tail(axis) for axis in range(len(nodes))])
    # If no tail explains the error, the nodes have missed something, and it could lie anywhere.
    blind = tails.max() < error / 100
    grows = blind | (tails >= tails.max() / 4)
    return tuple(n + max(n // 3, 1) * int(grow) for n, grow in zip(nodes, grows, strict=True))


def expansions(
    kernel: Sampled, tolerance: float, precision: float, most_terms: Callable[[Nodes], int]
) -> Iterator[tuple[Expansion, Peaks]]:
    """Ever better expansions that seem to meet the tolerance, each with its checked errors.

    When the limits on size and time end the search, the last one is the best that it found. No
    term is added for an error below `precision` times the size of the kernel.
    """
    rng, d, d_out = np.random.default_rng(0), kernel.dim, kernel.out_dim
    trial = covering(rng, 500, d)
    checked = covering(rng, max(math.isqrt(_CHECKED_VALUES // d_out), 1024), d)
    interpolate = functools.lru_cache(1)(lambda n: _interpolate(kernel, n, max(most_terms(n), 1)))
    nodes, aim, checks = (1,) * d, _AIM * tolerance, 0
    best, least = interpolate(nodes), math.inf

    while checks < _MOST_CHECKS:
        whole, truth = interpolate(nodes), kernel(trial, trial)
        left, right = whole.left(trial), whole.right(trial)
        errors, aim = [], max(aim, precision * np.abs(truth).max())
        for r in range(whole.terms):
            truth -= left[..., r, None] * right[:, None, r]
            errors.append(float(lengths(truth).max()))
            if errors[-1] <= aim:
                break
        if min(errors) < least:
            best, least = whole.first(int(np.argmin(errors)) + 1), min(errors)

        if errors[-1] <= aim:
            found = peaks(kernel, best := whole.first(len(errors)), checked, rng)
            yield best, found
            # It was not good enough. So its worst points join the trial, and the aim drops.
            trial = np.concatenate([trial, found.xs, found.ys])
            least, aim, checks = found.errors[0], _AIM * aim, checks + 1
            continue
        nodes = _finer(whole, min(errors))
        too_many = max(nodes) > _MOST_NODES or d_out * math.prod(nodes) ** 2 > _MOST_VALUES
        if too_many or most_terms(nodes) < 1:
            break
    yield best, peaks(kernel, best, checked, rng)
